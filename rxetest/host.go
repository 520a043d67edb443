package rxetest

import (
	"context"
	"errors"
	"net/netip"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/host"
	"github.com/gorxe/gorxe/rxe"
)

// Host is a machine on a [Network], with one interface, an RDMA device on that, and
// a connection manager. When a call that changes the interface returns, the device
// has seen the change.
//
// With the option [Interfaces] it has several. Addr, Addr6, HostPort, Device, AddAddr and
// RemoveAddr are then about the first, and the other methods about all. See [Host.Interface].
//
// Only [Network.AddHost] makes one; the zero value is not usable. AddFault and Start
// are for the test's own goroutine, and the other methods may be called from any.
//
//	client, server := net.AddHost("client"), net.AddHost("server")
//	...
//	conn, err := client.CM().Dial(t.Context(), "server:7", cm.ConnConfig{})
type Host struct {
	net        *Network
	name       string
	opts       []HostOption
	machine    *fabric.Machine
	interfaces []*Interface
	life       host.Lifecycle[*incarnation] // under net.mu
}

// Name returns the host's name.
func (h *Host) Name() string { return h.name }

// String returns the host's name.
func (h *Host) String() string { return h.name }

// Addr returns the IPv4 address that the host started with.
func (h *Host) Addr() netip.Addr { return h.interfaces[0].Addr() }

// Addr6 returns the IPv6 address that the host started with.
func (h *Host) Addr6() netip.Addr { return h.interfaces[0].Addr6() }

// HostPort returns Addr with a port, such as "10.0.0.2:7174", for [cm.Manager.Dial].
func (h *Host) HostPort(port uint16) string { return h.interfaces[0].HostPort(port) }

// Device returns the host's device, which the network closes. Restart makes a new one.
func (h *Host) Device() *rxe.Device { return h.interfaces[0].Device() }

// CM returns the host's connection manager, which the network closes. Restart makes
// a new one.
func (h *Host) CM() *cm.Manager { return h.life.Latest().CM }

// LinkDown sets the interface down, as "ip link set down" does. Sends fail at once,
// and the IPv6 addresses go.
func (h *Host) LinkDown() {
	h.net.t.Helper()
	for _, i := range h.interfaces {
		i.LinkDown()
	}
}

// IfDown removes every address and then sets the interface down, as ifdown does.
func (h *Host) IfDown() {
	h.net.t.Helper()
	for _, i := range h.interfaces {
		i.IfDown()
	}
}

// LinkUp undoes LinkDown or IfDown. It sets the interface up and gives it back the
// addresses that those took, as a network manager would.
func (h *Host) LinkUp() {
	h.net.t.Helper()
	for _, i := range h.interfaces {
		i.LinkUp()
	}
}

// SetCarrier pulls the host's cable, or plugs it in again. Without carrier, packets
// vanish and sends do not fail until their retries run out.
func (h *Host) SetCarrier(carrier bool) {
	h.net.t.Helper()
	for _, i := range h.interfaces {
		i.SetCarrier(carrier)
	}
}

// AddAddr gives the interface another address. Hosts reach each other within a prefix.
func (h *Host) AddAddr(addr netip.Prefix) {
	h.net.t.Helper()
	h.interfaces[0].AddAddr(addr)
}

// RemoveAddr takes an address from the interface.
func (h *Host) RemoveAddr(addr netip.Addr) {
	h.net.t.Helper()
	h.interfaces[0].RemoveAddr(addr)
}

// SetMTU sets the MTU of this host's interface alone. See [Network.SetMTU].
func (h *Host) SetMTU(mtu int) {
	h.net.t.Helper()
	for _, i := range h.interfaces {
		i.SetMTU(mtu)
	}
}

// RemoveDevice deletes the interface, as unplugging an adapter does. Every QP fails,
// and every ID gets DEVICE_REMOVAL; the program must still close them. Other changes
// to the interface do nothing until Restart brings it back.
func (h *Host) RemoveDevice() {
	h.net.t.Helper()
	for _, i := range h.interfaces {
		i.RemoveDevice()
	}
}

// Crash ends the host's RDMA without a word to any peer, while its interface stays
// as it is. Its device and manager close, so calls on their objects fail with
// [rxe.ErrClosed]. The contexts of [Host.Go] end, and the programs of [Host.Start]
// are killed. What was open is no leak.
func (h *Host) Crash() {
	h.net.t.Helper()
	h.disrupt("crash", h.life.Crash)
}

// Restart gives the host a new device and manager, with the same addresses and GUID,
// other QP numbers and no memory of its connections. A host that is running crashes first.
func (h *Host) Restart() {
	h.net.t.Helper()
	h.disrupt("restart", func() error { return h.life.Restart(h.startLocked) })
}

// Go runs f in a goroutine, as a program on the host, and returns a channel that is
// closed when f has returned. The context ends with the test, or when the host
// crashes. The network waits for f before it looks for leaks, and fails the test if
// f does not return.
func (h *Host) Go(f func(ctx context.Context)) (done <-chan struct{}) {
	return h.net.spawn(h.life.Latest().ctx, f)
}

func (h *Host) disrupt(what string, f func() error) {
	h.net.t.Helper()
	h.change(what, func() error {
		h.net.disrupted.Store(true)
		return f()
	})
}

func (h *Host) change(what string, f func() error) {
	h.net.t.Helper()
	h.net.change(h, what, func() error { return errors.Join(f(), h.syncLocked()) })
}

// syncLocked returns once the devices have seen the state of the interfaces.
func (h *Host) syncLocked() error {
	in := h.life.Latest()
	for _, dev := range in.devices {
		if err := dev.Sync(context.Background()); err != nil && !in.Crashed() && !errors.Is(err, rxe.ErrClosed) {
			return err
		}
	}
	return nil
}
