package gidtable

import (
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/roce"
)

// PhysicalState is a port's physical state, with the values that verbs uses.
type PhysicalState uint8

// The physical states of a RoCE port.
const (
	PhysPolling  PhysicalState = 2 // set up, but not active
	PhysDisabled PhysicalState = 3 // set down
	PhysLinkUp   PhysicalState = 5
)

// String returns the name that sysfs shows, such as "LinkUp".
func (s PhysicalState) String() string {
	switch s {
	case PhysPolling:
		return "Polling"
	case PhysDisabled:
		return "Disabled"
	case PhysLinkUp:
		return "LinkUp"
	}
	return fmt.Sprintf("PhysicalState(%d)", uint8(s))
}

// Port is the state of a device's port.
type Port struct {
	Active   bool
	Physical PhysicalState
	// MTU is the active MTU: the largest that fits the interface's.
	MTU roce.MTU
	// Interface is the device's own interface, as last known.
	Interface Interface
}

// HeaderRoom is how far an interface's MTU must exceed a path MTU: what the
// kernel allows for headers when it picks the active MTU.
const HeaderRoom = 80

// PathMTU returns the largest path MTU that fits the interface.
func (i Interface) PathMTU() roce.MTU { return roce.LargestMTU(i.MTU - HeaderRoom) }

// next returns the port after its interface has changed to iface.
func (p Port) next(iface Interface) Port {
	old := p.Interface
	switch {
	case old.Index != 0 && iface.Up && !old.Up:
		p.Active = true
	case old.Index == 0 || iface.Up != old.Up || iface.Carrier != old.Carrier:
		p.Active = iface.Up && iface.Carrier
	}
	switch {
	case p.Active:
		p.Physical = PhysLinkUp
	case iface.Up:
		p.Physical = PhysPolling
	default:
		p.Physical = PhysDisabled
	}
	p.MTU = iface.PathMTU()
	p.Interface = iface
	return p
}

// DefaultGID returns the GID that slot 0 holds for an interface with that MAC:
// fe80::/64 and the modified EUI-64. It is also the interface's usual IPv6
// link-local address.
func DefaultGID(mac roce.MAC) netip.Addr {
	return netip.AddrFrom16([16]byte{
		0: 0xfe, 1: 0x80,
		8: mac[0] ^ 2, 9: mac[1], 10: mac[2], 11: 0xff, 12: 0xfe, 13: mac[3], 14: mac[4], 15: mac[5],
	})
}
