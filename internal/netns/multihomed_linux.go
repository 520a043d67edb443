package netns

import (
	"errors"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
)

// SeparateInterfaces prepares the namespace for several interfaces in one subnet. Each
// answers ARP only for its own addresses, and routes avoid one that has no carrier.
func (n *Namespace) SeparateInterfaces() (err error) {
	for _, s := range [][2]string{
		{"all/arp_ignore", "1"}, {"all/arp_announce", "2"}, {"all/ignore_routes_with_linkdown", "1"},
		{"all/rp_filter", "0"}, {"default/rp_filter", "0"},
	} {
		err = errors.Join(err, n.Sysctl("ipv4/conf/"+s[0], s[1]))
	}
	return err
}

// RouteFrom makes packets from addr leave by its interface, whichever other has a route
// to the subnet. Repeat it after the interface has been down.
func (n *Namespace) RouteFrom(name string, addr netip.Prefix) error {
	const firstTable = 1000
	return n.change("route from "+addr.String()+" through", name, func(l netlink.Link) error {
		rule := netlink.NewRule()
		rule.Table = firstTable + l.Attrs().Index
		rule.Priority, rule.Src = rule.Table, ipNet(netip.PrefixFrom(addr.Addr(), addr.Addr().BitLen()))
		if err := n.handle.RuleAdd(rule); err != nil && !errors.Is(err, os.ErrExist) {
			return err
		}
		return n.handle.RouteReplace(&netlink.Route{LinkIndex: l.Attrs().Index, Dst: ipNet(addr.Masked()), Table: rule.Table})
	})
}
