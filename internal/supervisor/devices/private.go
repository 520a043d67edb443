package devices

import (
	"net"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// privateLink returns a link that sends nothing out of the process, and answers
// for loopback and for the addresses that the host has now. It bears the name of
// the host's first Ethernet interface with an IPv4 address, and that address is
// GID 1, because scripts get from a device to an address by way of its interface.
// Without one GID 1 is 127.0.0.1. Another address in the host's subnets times out like
// an absent neighbour, and the rest have no route.
func privateLink() (link.Link, []netip.Prefix) {
	const loopbackMTU = 65536
	own := gidtable.Interface{Index: 1, Name: "lo", MTU: loopbackMTU}
	var addrs []netip.Prefix
	interfaces, _ := net.Interfaces() // without them there is still loopback
	chosen := false
	for _, i := range interfaces {
		found := addressesOf(i)
		if !chosen && len(i.HardwareAddr) == len(own.MAC) && slices.ContainsFunc(found, func(p netip.Prefix) bool { return p.Addr().Is4() }) {
			own.Index, own.Name, own.MAC, chosen = i.Index, i.Name, roce.MAC(i.HardwareAddr), true
			addrs = append(found, addrs...)
			continue
		}
		addrs = append(addrs, slices.DeleteFunc(found, func(p netip.Prefix) bool { return p.Addr().IsLinkLocalUnicast() })...)
	}
	return link.NewLoopback(own, addrs...), addrs
}

func addressesOf(i net.Interface) (prefixes []netip.Prefix) {
	if i.Flags&net.FlagUp == 0 {
		return nil
	}
	addrs, _ := i.Addrs()
	for _, a := range addrs {
		if p, err := netip.ParsePrefix(a.String()); err == nil && !p.Addr().IsLoopback() {
			prefixes = append(prefixes, p)
		}
	}
	return prefixes
}
