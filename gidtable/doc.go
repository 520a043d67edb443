// Package gidtable is the GID table of a RoCEv2 port, kept by the rules of
// Linux 6.12 so that an address gets the index that the kernel would give it.
//
// A [Table] is fed with [Event] values. A [Watcher] reads them from netlink for
// a real interface, and a [Model] makes them for a simulated one.
//
// The rules:
//
//   - Slot 0 is for the default GID, which follows the MAC. An IPv6 address
//     equal to it gets no second slot.
//   - Every other address of the interface, or of an upper such as a VLAN,
//     takes the lowest empty slot. A full table ignores the address.
//   - Link state, carrier, MTU and name change no entry by themselves. IPv6
//     entries go when a link is set down only because their addresses do.
//   - A new MAC deletes the interface's entries and adds them again.
//   - A deleted entry keeps its slot until its last [Ref] is released, and never
//     becomes valid again. If its address returns meanwhile, it gets another slot.
//   - Setting the interface up makes the port active, even without carrier.
//
// Indexes can differ from the kernel's where netlink does not tell enough: when
// several uppers come up at once, for which the kernel's own order varies; after
// lost notifications; when a MAC is set to the value that it has; and for uppers in
// other namespaces, which a Watcher does not see. A port of a bond is treated like
// a port of a bridge, whether or not it is the active one.
package gidtable
