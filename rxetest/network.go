package rxetest

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/roce"
)

const (
	maxHosts   = 1<<16 - 2
	defaultMTU = 1500
	// An interface of less than minMTU would lose IPv6.
	minMTU, maxMTU = 1280, 9216
)

// Network is an Ethernet switch with hosts plugged into it. It belongs to one test,
// and closes when that ends. Only [NewNetwork] and [Explore] make one; the zero value
// is not usable. AddHost, AddFault and Connect are for the test's own goroutine, and
// the other methods may be called from any.
type Network struct {
	t       T
	strict  bool
	plan    *plan // nil unless under Explore
	ctx     context.Context
	cancel  context.CancelFunc
	checker check.Checker
	history history

	// These are used on the packet path, where mu must not be taken.
	byMAC     sync.Map // of *Host
	disrupted atomic.Bool
	excused   sync.Map // has a key for each leak of a program

	// mu guards every change to the network and its hosts. Devices are called under
	// it, but never a call that waits for a timer.
	mu       sync.Mutex
	closed   bool
	fabric   fabric
	hosts    []*Host
	names    map[string]bool
	mtu      int
	shape    shape
	sides    int // how many partitions were made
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
	if s.veth {
		return newNetwork(t, &s, newVethFabric(t), nil)
	}
	return newNetwork(t, &s, newMemoryFabric(), nil)
}

func newNetwork(t T, s *settings, f fabric, p *plan) *Network {
	t.Helper()
	n := &Network{t: t, strict: s.strict, plan: p, fabric: f, names: map[string]bool{}, mtu: defaultMTU}
	n.ctx, n.cancel = context.WithCancel(t.Context())
	t.Cleanup(n.cleanup)
	return n
}

// hostName keeps names fit for interfaces, and for the names of cases.
var hostName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,14}$`)

// AddHost plugs in a host, and starts its device and connection manager. The name,
// which its interface and device get too, is up to 15 letters, digits, - and _, other
// than lo, all and default. The first host has the addresses 10.0.0.1/16 and
// fd00::1/64, and so on upwards.
func (n *Network) AddHost(name string, opts ...HostOption) *Host {
	n.t.Helper()
	var h *Host
	n.must("AddHost", func() error {
		switch {
		case !hostName.MatchString(name):
			return fmt.Errorf("%q is no host name: use 1 to 15 letters, digits, - and _, starting with a letter or digit", name)
		case name == "lo" || name == "all" || name == "default":
			return fmt.Errorf("%q is no host name: Linux does not let a new interface have it", name)
		case n.names[name]:
			return fmt.Errorf("there is already a host %q", name)
		case len(n.hosts) == maxHosts:
			return fmt.Errorf("a network has at most %d hosts", maxHosts)
		}
		h = newHost(n, name, len(n.hosts)+1, opts)
		n.hosts = append(n.hosts, h)
		err := h.startLocked()
		if h.life.Load() == nil { // every host of the network has a life
			n.hosts = n.hosts[:len(n.hosts)-1]
			return err
		}
		n.names[name] = true
		n.byMAC.Store(h.mac(), h)
		return err
	})
	return h
}

// SetLatency sets the one-way delay between any two hosts.
func (n *Network) SetLatency(d time.Duration) {
	n.t.Helper()
	n.reshape(fmt.Sprint("latency ", d), d < 0, func(s *shape) { s.latency = d })
}

// SetBandwidth sets the rate of each host's cable, Ethernet's overhead included.
// Zero means no limit. With [Veth], it limits only what each host receives.
func (n *Network) SetBandwidth(bitsPerSecond int64) {
	n.t.Helper()
	n.reshape(fmt.Sprintf("bandwidth %d bit/s", bitsPerSecond), bitsPerSecond < 0, func(s *shape) { s.bandwidth = bitsPerSecond })
}

// SetSwitchMTU makes the switch lose IP packets of more than mtu bytes without a
// word, as one does that was not set up for jumbo frames. Zero means no limit.
func (n *Network) SetSwitchMTU(mtu int) {
	n.t.Helper()
	n.reshape(fmt.Sprint("switch MTU ", mtu), mtu < 0, func(s *shape) { s.mtu = mtu })
}

func (n *Network) reshape(what string, negative bool, set func(*shape)) {
	n.t.Helper()
	n.change(nil, what, func() error {
		if negative {
			return errors.New("it must not be negative")
		}
		set(&n.shape)
		n.fabric.reshape(n.shape)
		return nil
	})
}

// SetMTU sets the MTU of every host's interface, and of later ones, to between 1280
// and 9216. The default, 1500, gives a path MTU of 1024.
func (n *Network) SetMTU(mtu int) {
	n.t.Helper()
	n.change(nil, fmt.Sprint("MTU ", mtu), func() error {
		if err := checkMTU(mtu); err != nil {
			return err
		}
		n.mtu = mtu
		var errs []error
		for _, h := range n.hosts {
			if h.mtu = mtu; h.port != nil {
				errs = append(errs, h.port.setMTU(mtu), h.syncLocked())
			}
		}
		return errors.Join(errs...)
	})
}

func checkMTU(mtu int) error {
	if mtu < minMTU || mtu > maxMTU {
		return fmt.Errorf("an MTU is from %d to %d", minMTU, maxMTU)
	}
	return nil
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
		n.sides++
		for _, h := range side {
			h.side = n.sides
		}
		return n.isolateLocked(n.sides)
	})
}

// isolateLocked puts the hosts of one side on a switch of their own.
func (n *Network) isolateLocked(side int) error {
	var ports []port
	for _, h := range n.hosts {
		if h.side == side && h.port != nil {
			ports = append(ports, h.port)
		}
	}
	return n.fabric.isolate(ports)
}

// Heal undoes every Partition.
func (n *Network) Heal() {
	n.t.Helper()
	n.change(nil, "heal", func() error {
		for _, h := range n.hosts {
			h.side = 0
		}
		return n.isolateLocked(0)
	})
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

// hostAt returns the host with a MAC, or nil.
func (n *Network) hostAt(mac roce.MAC) *Host {
	v, _ := n.byMAC.Load(mac)
	h, _ := v.(*Host)
	return h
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
		n.history.note(h, what)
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
