package rxetest

import (
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/rxe"
)

// Interface is one of a [Host]'s interfaces, with its RDMA device. Its methods do to it
// alone what the host's methods of the same names do. Only [Host.Interface] gives one;
// the zero value is not usable.
type Interface struct {
	host  *Host
	index int
	port  *fabric.Port
}

// Interfaces gives a host n interfaces, from 1 to 8, for multipath. All are on the one
// switch, and each has a device. Where the first has the addresses 10.0.0.1 and fd00::1,
// the second has 10.0.16.1 and fd00::1001.
func Interfaces(n int) HostOption { return HostOption{interfaces: &n} }

// interfaceName returns what a host's interface or device is called, given the name of the first.
func interfaceName(first string, index int) string {
	const room = 15 - len("-1")
	if index == 0 {
		return first
	}
	return fmt.Sprint(first[:min(len(first), room)], "-", index)
}

// Interface returns one of the host's interfaces, counted from 0. It ends the test if there is none.
func (h *Host) Interface(index int) *Interface {
	if h.net.t.Helper(); index < 0 || index >= len(h.interfaces) {
		h.net.t.Fatalf("rxetest: %v has no interface %d; give AddHost the option Interfaces, and count from 0", h, index)
	}
	return h.interfaces[index]
}

// String returns the interface's name.
func (i *Interface) String() string { return i.port.Name }

// Addr returns the IPv4 address that the interface started with.
func (i *Interface) Addr() netip.Addr { return i.port.Addr }

// Addr6 returns the IPv6 address that the interface started with.
func (i *Interface) Addr6() netip.Addr {
	v4 := i.Addr().As4()
	return netip.AddrFrom16([16]byte{0: 0xfd, 14: v4[2], 15: v4[3]})
}

// HostPort returns Addr with a port.
func (i *Interface) HostPort(port uint16) string { return netip.AddrPortFrom(i.Addr(), port).String() }

// Device returns the interface's device.
func (i *Interface) Device() *rxe.Device { return i.host.life.Latest().devices[i.index].Device }

// LinkDown is [Host.LinkDown].
func (i *Interface) LinkDown() {
	i.host.net.t.Helper()
	i.host.disrupt(i.step("link down"), i.port.LinkDown)
}

// IfDown is [Host.IfDown].
func (i *Interface) IfDown() {
	i.host.net.t.Helper()
	i.host.disrupt(i.step("ifdown"), i.port.IfDown)
}

// LinkUp is [Host.LinkUp].
func (i *Interface) LinkUp() {
	i.host.net.t.Helper()
	i.host.change(i.step("link up"), i.port.LinkUp)
}

// SetCarrier is [Host.SetCarrier].
func (i *Interface) SetCarrier(carrier bool) {
	i.host.net.t.Helper()
	if set := func() error { return i.port.SetCarrier(carrier) }; carrier {
		i.host.change(i.step("carrier on"), set)
	} else {
		i.host.disrupt(i.step("carrier off"), set)
	}
}

// AddAddr is [Host.AddAddr].
func (i *Interface) AddAddr(addr netip.Prefix) {
	i.host.net.t.Helper()
	i.host.change(i.step(fmt.Sprint("add address ", addr)), func() error { return i.port.AddAddr(addr) })
}

// RemoveAddr is [Host.RemoveAddr].
func (i *Interface) RemoveAddr(addr netip.Addr) {
	i.host.net.t.Helper()
	i.host.disrupt(i.step(fmt.Sprint("remove address ", addr)), func() error { return i.port.RemoveAddr(addr) })
}

// SetMTU is [Host.SetMTU].
func (i *Interface) SetMTU(mtu int) {
	i.host.net.t.Helper()
	i.host.change(i.step(fmt.Sprint("MTU ", mtu)), func() error { return i.port.SetMTU(mtu) })
}

// RemoveDevice is [Host.RemoveDevice].
func (i *Interface) RemoveDevice() {
	i.host.net.t.Helper()
	i.host.disrupt(i.step("remove device"), i.port.Remove)
}

// AddFault is [Host.AddFault].
func (i *Interface) AddFault(rule string) *Rule {
	i.host.net.t.Helper()
	return i.host.net.addFault(i.host, i, rule)
}

// step returns the words for a change, which name the interface if the host has others.
func (i *Interface) step(what string) string {
	if len(i.host.interfaces) == 1 {
		return what
	}
	return fmt.Sprint(what, " on interface ", i.index)
}
