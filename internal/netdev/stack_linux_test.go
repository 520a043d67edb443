package netdev

import (
	"fmt"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
)

func TestStack(t *testing.T) {
	attrs := func(index int, name string, parent, master int) netlink.LinkAttrs {
		return netlink.LinkAttrs{Index: index, Name: name, ParentIndex: parent, MasterIndex: master, NetNsID: -1}
	}
	generic := func(kind string, a netlink.LinkAttrs) netlink.Link {
		return &netlink.GenericLink{LinkAttrs: a, LinkType: kind}
	}
	abroad := attrs(13, "abroad", 1, 0)
	abroad.NetNsID = 0
	links := Index([]netlink.Link{
		&netlink.Veth{LinkAttrs: attrs(1, "eth0", 2, 0)},
		&netlink.Veth{LinkAttrs: attrs(2, "peer", 1, 0)},
		&netlink.Vxlan{LinkAttrs: attrs(3, "vx", 0, 5), VtepDevIndex: 1},
		&netlink.Vlan{LinkAttrs: attrs(4, "vlan", 1, 5)},
		&netlink.Bridge{LinkAttrs: attrs(5, "br", 0, 6)},
		&netlink.Vrf{LinkAttrs: attrs(6, "red", 0, 0)},
		generic("macsec", attrs(7, "sec", 1, 0)),
		&netlink.Vlan{LinkAttrs: attrs(8, "sec.5", 7, 0)},
		generic("not invented yet", attrs(9, "new", 1, 0)),
		&netlink.IPVlan{LinkAttrs: attrs(10, "l2", 1, 0), Mode: netlink.IPVLAN_MODE_L2},
		&netlink.IPVlan{LinkAttrs: attrs(11, "l3", 1, 0), Mode: netlink.IPVLAN_MODE_L3},
		&netlink.Device{LinkAttrs: attrs(12, "eth1", 0, 6)},
		&netlink.Macvlan{LinkAttrs: abroad},
	})
	var got []string
	for _, u := range links.Above(1) {
		if got = append(got, u.Attrs().Name); u.Barrier != nil {
			got[len(got)-1] += "!" + u.Barrier.Attrs().Name
		}
	}
	if want := "[vlan l2 br vx!vx sec!sec new!new l3!l3 red!red sec.5!sec]"; fmt.Sprint(got) != want {
		t.Errorf("above eth0 are %v, want %v", got, want)
	}
	for base := range links {
		for index, l := range links {
			if serves := slices.Contains(links.Served(base), index); serves != slices.Contains(links.Servers(l), links[base]) {
				t.Errorf("Served and Servers disagree on whether %d serves %d", base, index)
			}
		}
	}
	for index, want := range map[int]int{1: 0, 4: 6, 5: 6, 12: 6} {
		if got := links.VRF(links[index]); got != want {
			t.Errorf("interface %d is in VRF %d, want %d", index, got, want)
		}
	}
}
