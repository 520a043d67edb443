// Package loopback says which addresses mean "this host" to an RDMA device.
//
// The hosts of a lab in memory have addresses in 127.0.0.0/8, so that their programs can
// also meet over TCP. To a device those are ordinary addresses of other hosts.
package loopback

import "net/netip"

// The networks of labs are 127.firstLab.0.0/16 and those that follow it.
const firstLab = 224

// Labs is how many networks there are for labs.
const Labs = 255 - firstLab

// Is reports whether addr is a loopback address that no lab can have.
func Is(addr netip.Addr) bool {
	if !addr.IsLoopback() {
		return false
	}
	second := addr.As16()[13] // of an IPv4 address; 0 in ::1
	return second < firstLab || second >= firstLab+Labs
}

// Lab returns network n of [Labs].
func Lab(n int) netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{127, byte(firstLab + n)}), 16)
}
