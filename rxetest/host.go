package rxetest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// Host is a machine on a [Network], with one interface, an RDMA device on that, and
// a connection manager. When a call that changes the interface returns, the device
// has seen the change.
//
// Only [Network.AddHost] makes one; the zero value is not usable. AddFault and Start
// are for the test's own goroutine, and the other methods may be called from any.
type Host struct {
	net    *Network
	name   string
	number int
	opts   []HostOption
	life   atomic.Pointer[life] // the latest; changed under net.mu

	// Guarded by net.mu.
	port  port // nil once the device is removed
	addrs []netip.Prefix
	mtu   int
	side  int
}

func newHost(n *Network, name string, number int, opts []HostOption) *Host {
	h := &Host{net: n, name: name, number: number, opts: opts, mtu: n.mtu}
	h.addrs = []netip.Prefix{netip.PrefixFrom(h.Addr(), 16), netip.PrefixFrom(h.Addr6(), 64)}
	return h
}

// Name returns the host's name.
func (h *Host) Name() string { return h.name }

// String returns the host's name.
func (h *Host) String() string { return h.name }

// Addr returns the IPv4 address that the host started with.
func (h *Host) Addr() netip.Addr {
	return netip.AddrFrom4([4]byte{10, 0, byte(h.number >> 8), byte(h.number)})
}

// Addr6 returns the IPv6 address that the host started with.
func (h *Host) Addr6() netip.Addr {
	return netip.AddrFrom16([16]byte{0: 0xfd, 14: byte(h.number >> 8), 15: byte(h.number)})
}

// HostPort returns Addr with a port, such as "10.0.0.2:7174", for [cm.Manager.Dial].
func (h *Host) HostPort(port uint16) string { return netip.AddrPortFrom(h.Addr(), port).String() }

func (h *Host) mac() roce.MAC { return roce.MAC{2, 0, 0, 0, byte(h.number >> 8), byte(h.number)} }

// Device returns the host's device, which the network closes. Restart makes a new one.
func (h *Host) Device() *rxe.Device { return h.life.Load().dev }

// CM returns the host's connection manager, which the network closes. Restart makes
// a new one.
func (h *Host) CM() *cm.Manager { return h.life.Load().mgr }

// LinkDown sets the interface down, as "ip link set down" does. Sends fail at once,
// and the IPv6 addresses go.
func (h *Host) LinkDown() {
	h.net.t.Helper()
	h.disrupt("link down", func(p port) error { return p.setUp(false) })
}

// IfDown removes every address and then sets the interface down, as ifdown does.
func (h *Host) IfDown() {
	h.net.t.Helper()
	h.disrupt("ifdown", ifDown)
}

func ifDown(p port) error { return errors.Join(p.flush(), p.setUp(false)) }

// LinkUp undoes LinkDown or IfDown. It sets the interface up and gives it back the
// addresses that those took, as a network manager would.
func (h *Host) LinkUp() {
	h.net.t.Helper()
	h.change("link up", h.raiseLocked)
}

func (h *Host) raiseLocked(p port) error {
	errs := []error{p.setUp(true)}
	for _, addr := range h.addrs {
		errs = append(errs, p.addAddr(addr))
	}
	return errors.Join(errs...)
}

// SetCarrier pulls the host's cable, or plugs it in again. Without carrier, packets
// vanish and sends do not fail until their retries run out.
func (h *Host) SetCarrier(carrier bool) {
	h.net.t.Helper()
	if carrier {
		h.change("carrier on", func(p port) error { return p.setCarrier(true) })
	} else {
		h.disrupt("carrier off", func(p port) error { return p.setCarrier(false) })
	}
}

// AddAddr gives the interface another address. Hosts reach each other within a prefix.
func (h *Host) AddAddr(addr netip.Prefix) {
	h.net.t.Helper()
	h.change(fmt.Sprint("add address ", addr), func(p port) error {
		if ip := addr.Addr(); !addr.IsValid() || ip.Is4In6() || !ip.IsGlobalUnicast() && !ip.IsLinkLocalUnicast() {
			return errors.New("it must be a unicast address with the length of its prefix, such as 10.1.0.1/24")
		}
		if h.findLocked(addr.Addr()) >= 0 {
			return errors.New("the host has that address already")
		}
		h.addrs = append(h.addrs, addr)
		return p.addAddr(addr)
	})
}

// RemoveAddr takes an address from the interface.
func (h *Host) RemoveAddr(addr netip.Addr) {
	h.net.t.Helper()
	h.disrupt(fmt.Sprint("remove address ", addr), func(p port) error {
		i := h.findLocked(addr)
		if i < 0 {
			return fmt.Errorf("the host has only %v", h.addrs)
		}
		prefix := h.addrs[i]
		h.addrs = slices.Delete(h.addrs, i, i+1)
		return p.removeAddr(prefix)
	})
}

func (h *Host) findLocked(addr netip.Addr) int {
	return slices.IndexFunc(h.addrs, func(p netip.Prefix) bool { return p.Addr() == addr })
}

// SetMTU sets the MTU of this host's interface alone. See [Network.SetMTU].
func (h *Host) SetMTU(mtu int) {
	h.net.t.Helper()
	h.change(fmt.Sprint("MTU ", mtu), func(p port) error {
		if err := checkMTU(mtu); err != nil {
			return err
		}
		h.mtu = mtu
		return p.setMTU(mtu)
	})
}

// RemoveDevice deletes the interface, as unplugging an adapter does. Every QP fails,
// and every ID gets DEVICE_REMOVAL; the program must still close them. Other changes
// to the interface do nothing until Restart brings it back.
func (h *Host) RemoveDevice() {
	h.net.t.Helper()
	h.disrupt("remove device", func(p port) error {
		h.port = nil
		return p.remove()
	})
}

// Crash ends the host's RDMA without a word to any peer, while its interface stays
// as it is. Its device and manager close, so calls on their objects fail with
// [rxe.ErrClosed]. The contexts of [Host.Go] end, and the programs of [Host.Start]
// are killed. What was open is no leak.
func (h *Host) Crash() {
	h.net.t.Helper()
	h.net.change(h, "crash", func() error { return h.life.Load().crashLocked() })
}

// Restart gives the host a new device and manager, with the same addresses and GUID,
// other QP numbers and no memory of its connections. A host that is running crashes first.
func (h *Host) Restart() {
	h.net.t.Helper()
	h.net.change(h, "restart", func() error {
		if err := h.life.Load().crashLocked(); err != nil {
			return err
		}
		return h.startLocked()
	})
}

// Go runs f in a goroutine, as a program on the host, and returns a channel that is
// closed when f has returned. The context ends with the test, or when the host
// crashes. The network waits for f before it looks for leaks, and fails the test if
// f does not return.
func (h *Host) Go(f func(ctx context.Context)) (done <-chan struct{}) {
	return h.net.spawn(h.life.Load().ctx, f)
}

func (h *Host) disrupt(what string, f func(port) error) {
	h.net.t.Helper()
	h.change(what, func(p port) error {
		h.net.disrupted.Store(true)
		return f(p)
	})
}

func (h *Host) change(what string, f func(port) error) {
	h.net.t.Helper()
	h.net.change(h, what, func() error {
		if h.port == nil {
			return nil
		}
		return errors.Join(f(h.port), h.syncLocked())
	})
}

// syncLocked returns once the device has seen the state of the interface.
func (h *Host) syncLocked() error {
	l := h.life.Load()
	if err := l.dev.Sync(context.Background()); !l.dead.Load() && !errors.Is(err, rxe.ErrClosed) {
		return err
	}
	return nil
}
