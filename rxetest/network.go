package rxetest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/shaping"
	"github.com/gorxe/gorxe/internal/timeline"
)

const timelineSize = 4096

// Network is an Ethernet switch with hosts plugged into it. It belongs to one test,
// and closes when that ends. Only [NewNetwork] and [Explore] make one; the zero value
// is not usable. AddHost, AddFault and Connect are for the test's own goroutine, and
// the other methods may be called from any.
//
//	net := rxetest.NewNetwork(t)
//	a, b := net.AddHost("a"), net.AddHost("b")
//	net.Partition(a)
type Network struct {
	t                     T
	strict, strictDevices bool
	plan                  *explore.Plan // nil unless under Explore
	hangsAt               time.Time     // zero unless under Explore
	ctx                   context.Context
	cancel                context.CancelFunc
	checker               check.Checker
	fabric                *fabric.Fabric
	timeline              *timeline.Timeline

	// These are used on the packet path, where mu must not be taken.
	byMAC     sync.Map // of *Host
	disrupted atomic.Bool
	excused   sync.Map // has a key for each leak of a program

	// mu guards every change to the network and its hosts. Devices are called under
	// it, but never a call that waits for a timer.
	mu       sync.Mutex
	closed   bool
	hosts    []*Host
	rules    []*Rule
	ends     []*End
	workers  []worker
	programs []*Program
}

// NewNetwork returns a network without hosts, delay or loss, and has t close it.
// Inside a testing/synctest bubble, pass the bubble's T.
func NewNetwork(t T, opts ...Option) *Network {
	t.Helper()
	var s settings
	if err := s.take(opts); err != nil {
		t.Fatalf("rxetest: %v", err)
	}
	return newNetwork(t, &s, nil, timeline.New(timelineSize))
}

func newNetwork(t T, s *settings, p *explore.Plan, record *timeline.Timeline) *Network {
	t.Helper()
	kind := fabric.Memory
	if s.veth {
		kind = fabric.Veth
		requireSandbox(t)
	}
	f, err := fabric.New(kind)
	if err != nil {
		skip(t, err)
	}
	n := &Network{t: t, strict: s.strict, strictDevices: s.strictDevices, plan: p, fabric: f, timeline: record}
	n.ctx, n.cancel = context.WithCancel(t.Context())
	t.Cleanup(n.cleanup)
	return n
}

// AddHost plugs in a host, and starts its device and connection manager. The name,
// which its interface and device get too, is up to 15 letters, digits, - and _, other
// than lo, all and default. The first host has the addresses 10.0.0.1/16 and
// fd00::1/64, and so on upwards.
//
// In [cm.Manager.Dial] and Listen, the name stands for the host's IPv4 addresses, as in
// "server:7174". The machine's resolver is never asked.
func (n *Network) AddHost(name string, opts ...HostOption) *Host {
	n.t.Helper()
	var h *Host
	n.must("AddHost", func() (err error) {
		count := 1
		for _, o := range opts {
			if o.interfaces != nil {
				count = *o.interfaces
			}
		}
		var names []string
		for i := range min(count, fabric.MaxInterfaces+1) {
			names = append(names, interfaceName(name, i))
		}
		h = &Host{net: n, name: name, opts: opts}
		subnets := fabric.Subnets{IPv4: netip.MustParsePrefix("10.0.0.0/16"), IPv6: netip.MustParsePrefix("fd00::/64")}
		if h.machine, err = n.fabric.AddMachine(name, subnets, names...); err != nil {
			return err
		}
		for i, p := range h.machine.Ports {
			h.interfaces = append(h.interfaces, &Interface{h, i, p})
		}
		if err = h.startLocked(); h.life.Latest() != nil { // every host of the network has an incarnation
			n.hosts = append(n.hosts, h)
			for _, p := range h.machine.Ports {
				n.byMAC.Store(p.MAC, h)
			}
		}
		return err
	})
	return h
}

// addressesOf returns the IPv4 address of each interface of a host, or that of one interface.
func (n *Network) addressesOf(name string) (addrs []netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, h := range n.hosts {
		for _, i := range h.interfaces {
			if strings.EqualFold(name, h.name) || strings.EqualFold(name, i.port.Name) {
				addrs = append(addrs, i.Addr())
			}
		}
	}
	return addrs
}

// SetLatency sets the one-way delay between any two hosts.
func (n *Network) SetLatency(d time.Duration) {
	n.t.Helper()
	n.reshape(fmt.Sprint("latency ", d), func(s *shaping.Shape) { s.Latency = d })
}

// SetBandwidth sets the rate of each host's cable, Ethernet's overhead included.
// Zero means no limit.
func (n *Network) SetBandwidth(bitsPerSecond int64) {
	n.t.Helper()
	n.reshape(fmt.Sprintf("bandwidth %d bit/s", bitsPerSecond), func(s *shaping.Shape) { s.Bandwidth = bitsPerSecond })
}

// SetSwitchMTU makes the switch lose IP packets of more than mtu bytes without a
// word, as one does that was not set up for jumbo frames. Zero means no limit.
func (n *Network) SetSwitchMTU(mtu int) {
	n.t.Helper()
	n.reshape(fmt.Sprint("switch MTU ", mtu), func(s *shaping.Shape) { s.MTU = mtu })
}

func (n *Network) reshape(what string, set func(*shaping.Shape)) {
	n.t.Helper()
	n.change(nil, what, func() error { return n.fabric.Reshape(set) })
}

// SetMTU sets the MTU of every host's interface, and of later ones, to between 1280
// and 9216. The default, 1500, gives a path MTU of 1024.
func (n *Network) SetMTU(mtu int) {
	n.t.Helper()
	n.change(nil, fmt.Sprint("MTU ", mtu), func() error {
		err := n.fabric.SetMTU(mtu)
		for _, h := range n.hosts {
			err = errors.Join(err, h.syncLocked())
		}
		return err
	})
}

// Partition cuts the given hosts off from all others. They still reach each other,
// and nobody loses carrier.
func (n *Network) Partition(side ...*Host) {
	n.t.Helper()
	n.change(nil, fmt.Sprint("partition ", side), func() error {
		if err := n.checkOwn(side...); err != nil {
			return err
		}
		n.disrupted.Store(true)
		var ports []*fabric.Port
		for _, h := range side {
			ports = append(ports, h.machine.Ports...)
		}
		return n.fabric.Partition(ports)
	})
}

// Heal undoes every Partition.
func (n *Network) Heal() {
	n.t.Helper()
	n.change(nil, "heal", n.fabric.Heal)
}

// Disrupted reports whether anything worse than a lost, late or repeated packet has
// happened so far: a partition, or a host's crash or loss of its link, carrier,
// address or device. It lets a body under [Explore] tell an error that it must
// accept from one that it must not.
func (n *Network) Disrupted() bool { return n.disrupted.Load() }

func (n *Network) checkOwn(hosts ...*Host) error {
	if slices.ContainsFunc(hosts, func(h *Host) bool { return h == nil || h.net != n }) {
		return errors.New("a host is not of this network")
	}
	return nil
}

// note puts text on the timeline, about a host or about the network if h is nil.
func (n *Network) note(h *Host, kind timeline.Kind, text string) {
	e := timeline.Entry{Time: time.Now(), Kind: kind, Note: text}
	if h != nil {
		e.Host = h.name
	}
	n.timeline.Add(e)
}

var errClosed = errors.New("the network has closed")

// locked calls f under the lock, unless the network has closed.
func (n *Network) locked(f func() error) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return errClosed
	}
	return f()
}

// must makes something, or ends the test.
func (n *Network) must(call string, f func() error) {
	n.t.Helper()
	if err := n.locked(f); err != nil {
		n.t.Fatalf("rxetest: %s: %v", call, err)
	}
}

// change notes what is done to a host, or to the network if h is nil, and does it.
func (n *Network) change(h *Host, what string, f func() error) {
	n.t.Helper()
	err := n.locked(func() error {
		n.note(h, timeline.KindStep, what)
		return f()
	})
	if err == nil || errors.Is(err, errClosed) {
		return
	}
	if h != nil {
		what = h.name + ": " + what
	}
	n.t.Errorf("rxetest: %s: %v", what, err)
}
