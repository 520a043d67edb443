package gidtable

import (
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/roce"
)

// Interface is the state of a network interface: the one that a device runs
// on, or an upper such as a VLAN or macvlan that is stacked on it.
type Interface struct {
	Index   int
	Name    string
	MAC     roce.MAC
	MTU     int
	Up      bool // set up by the administrator
	Carrier bool
	// Upper is false for the device's own interface.
	Upper bool
	// VLAN is the tag that frames through this interface carry on the device's
	// own interface. It is 0 for that interface itself, even if it is a VLAN.
	// Of stacked tags it is the innermost.
	VLAN uint16
	// Master is the index of the bridge or bond that the interface is a port of, or 0.
	Master int
	// VRF is the index of the VRF whose routes apply to the interface, or 0.
	VRF int
}

// EventKind says what an [Event] reports.
type EventKind uint8

// The kinds of event.
const (
	LinkChanged EventKind = iota + 1 // an interface appeared or its state changed
	LinkRemoved
	AddrAdded
	AddrRemoved
)

// String returns a name such as "address added".
func (k EventKind) String() string {
	switch k {
	case LinkChanged:
		return "link changed"
	case LinkRemoved:
		return "link removed"
	case AddrAdded:
		return "address added"
	case AddrRemoved:
		return "address removed"
	}
	return fmt.Sprintf("EventKind(%d)", uint8(k))
}

// Event is one change to a device's interface or to an upper of it.
// Applying an event twice does no harm.
type Event struct {
	Kind EventKind
	// Interface is the state after the change. Address events need only its Index.
	Interface Interface
	// Addr is the address that was added or removed, with its prefix length.
	Addr netip.Prefix
	// Peer is the far end of a point-to-point IPv4 address, and otherwise zero.
	// Like the kernel, a [Table] makes the GID from it.
	Peer netip.Addr
	// Listed marks an address that was found rather than seen arriving. Such
	// events come in the order of the kernel's list, which for IPv6 is newest first.
	Listed bool
}
