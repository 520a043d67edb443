package gidtable

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// kernelState is what netlink has said about a namespace. It has every interface,
// since any may become an upper later.
type kernelState struct {
	links map[int]*kernelLink
}

type kernelLink struct {
	iface    Interface // VLAN is its own tag, and Upper is not set
	ethernet bool
	lower    int // the interface that it was stacked on, if any
	master   int // the bridge or bond that it is a port of, if any
	addrs    addrList
}

// setLink records an RTM_NEWLINK message.
func (k *kernelState) setLink(data []byte) {
	link, err := netlink.LinkDeserialize(nil, data)
	if err != nil {
		return
	}
	a := link.Attrs()
	if a.MTU == 0 {
		return // a wireless event, which has little but the name
	}
	l := &kernelLink{
		iface: Interface{
			Index: a.Index, Name: a.Name, MTU: a.MTU,
			Up: a.RawFlags&unix.IFF_UP != 0, Carrier: a.RawFlags&unix.IFF_LOWER_UP != 0,
		},
		ethernet: a.EncapType == "ether",
		master:   a.MasterIndex,
	}
	copy(l.iface.MAC[:], a.HardwareAddr)
	switch link := link.(type) {
	case *netlink.Vlan:
		l.lower, l.iface.VLAN = a.ParentIndex, uint16(link.VlanId)
	case *netlink.Vxlan:
		l.lower = link.VtepDevIndex
	default:
		// Others, such as a veth, name a parent that they are not stacked on.
		if slices.Contains([]string{"macvlan", "macvtap", "ipvlan", "ipvtap", "macsec"}, link.Type()) {
			l.lower = a.ParentIndex
		}
	}
	if a.NetNsID >= 0 {
		l.lower = 0 // an index of another namespace
	}
	if old := k.links[a.Index]; old != nil {
		l.addrs = old.addrs
	}
	k.links[a.Index] = l
}

func (k *kernelState) findBase(name string) (int, error) {
	var others []string
	for index, l := range k.links {
		switch {
		case l.iface.Name == name && l.ethernet:
			return index, nil
		case l.iface.Name == name:
			return 0, fmt.Errorf("%w; RoCE needs one", ErrNotEthernet)
		case l.ethernet:
			others = append(others, l.iface.Name)
		}
	}
	if len(others) == 0 {
		return 0, fmt.Errorf("%w; this network namespace has no Ethernet interface", ErrNoInterface)
	}
	const shown = 12
	if slices.Sort(others); len(others) > shown {
		others = append(others[:shown], "...")
	}
	return 0, fmt.Errorf("%w; choose one of %s", ErrNoInterface, strings.Join(others, ", "))
}

// stack returns the base and, by index, everything above it.
func (k *kernelState) stack(base int) *Model {
	m := &Model{}
	if k.links[base] == nil {
		return m
	}
	above := map[int][]int{}
	for index, l := range k.links {
		if l.lower != 0 {
			above[l.lower] = append(above[l.lower], index)
		}
		if k.links[l.master] != nil {
			above[index] = append(above[index], l.master)
		}
	}
	tags := map[int]uint16{base: 0}
	for queue := []int{base}; len(queue) > 0; queue = queue[1:] {
		slices.Sort(above[queue[0]])
		for _, index := range above[queue[0]] {
			if _, seen := tags[index]; !seen {
				tags[index] = cmp.Or(k.links[index].iface.VLAN, tags[queue[0]])
				queue = append(queue, index)
			}
		}
	}
	delete(tags, base)
	for _, index := range append([]int{base}, slices.Sorted(maps.Keys(tags))...) {
		if l := k.links[index]; l.ethernet {
			iface := l.iface
			iface.Upper, iface.VLAN = index != base, tags[index]
			m.links = append(m.links, &modelLink{Interface: iface, addrs: slices.Clone(l.addrs)})
		}
	}
	return m
}

// kernelAddr is the content of an address message.
type kernelAddr struct {
	address
	index int
	// automatic says that IPv6 seems to have made the address, and is still testing it.
	automatic bool
}

func parseAddr(data []byte) (kernelAddr, bool) {
	// The attribute parser panics if the last attribute lacks its padding.
	if len(data) < unix.SizeofIfAddrmsg || len(data)%unix.RTA_ALIGNTO != 0 {
		return kernelAddr{}, false
	}
	header := nl.DeserializeIfAddrmsg(data)
	attrs, err := nl.ParseRouteAttr(data[unix.SizeofIfAddrmsg:])
	if err != nil || header.Family != unix.AF_INET && header.Family != unix.AF_INET6 {
		return kernelAddr{}, false
	}
	var local, remote netip.Addr
	for _, attr := range attrs {
		switch attr.Attr.Type {
		case unix.IFA_LOCAL:
			local, _ = netip.AddrFromSlice(attr.Value)
		case unix.IFA_ADDRESS:
			remote, _ = netip.AddrFromSlice(attr.Value)
		}
	}
	local = cmp.Or(local, remote)
	a := kernelAddr{index: int(header.Index)}
	a.prefix = netip.PrefixFrom(local, int(header.Prefixlen))
	if local.Is4() && remote != local {
		a.peer = remote
	}
	a.automatic = header.Flags&unix.IFA_F_TENTATIVE != 0 &&
		(header.Flags&unix.IFA_F_PERMANENT == 0 || local.IsLinkLocalUnicast())
	return a, a.prefix.IsValid()
}
