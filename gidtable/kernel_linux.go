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

	"github.com/gorxe/gorxe/internal/netdev"
	"github.com/gorxe/gorxe/roce"
)

// kernelState is what netlink has said about a namespace. It has every interface,
// since any may become an upper later.
type kernelState struct {
	links map[int]*kernelLink
}

type kernelLink struct {
	netlink.Link
	addrs addrList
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
	l := &kernelLink{Link: link}
	if old := k.links[a.Index]; old != nil {
		l.addrs = old.addrs
	}
	k.links[a.Index] = l
}

// state returns what the interface says of itself alone.
func (l *kernelLink) state() Interface {
	a := l.Attrs()
	iface := Interface{
		Index: a.Index, Name: a.Name, MTU: a.MTU,
		Up: a.RawFlags&unix.IFF_UP != 0, Carrier: a.RawFlags&unix.IFF_LOWER_UP != 0,
	}
	copy(iface.MAC[:], a.HardwareAddr)
	return iface
}

func (k *kernelState) findBase(name string, anyKind bool) (int, error) {
	var others []string
	for index, l := range k.links {
		switch {
		case l.Attrs().Name == name && (anyKind || netdev.Ethernet(l)):
			return index, nil
		case l.Attrs().Name == name:
			return 0, fmt.Errorf("%w; RoCE needs one", ErrNotEthernet)
		case netdev.Ethernet(l):
			others = append(others, l.Attrs().Name)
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

// stack returns the base and, by index, the uppers that a device on it serves.
// It also returns the others. A mac that is not zero stands for the base's.
func (k *kernelState) stack(base int, mac roce.MAC) (m *Model, excluded []Exclusion) {
	m = &Model{}
	if k.links[base] == nil {
		return m, nil
	}
	all := netdev.Links{}
	for index, l := range k.links {
		all[index] = l.Link
	}
	tags := map[int]uint16{}
	for _, u := range all.Above(base) {
		index := u.Attrs().Index
		if u.Barrier != nil {
			l := k.links[index]
			excluded = append(excluded, Exclusion{index, l.Attrs().Name, netdev.WithoutIPv6LinkLocal(l.addrs.prefixes()), whyExcluded(u, all[base].Attrs().Name)})
		} else if vlan, ok := u.Link.(*netlink.Vlan); ok {
			tags[index] = cmp.Or(uint16(vlan.VlanId), tags[u.On])
		} else {
			tags[index] = tags[u.On]
		}
	}
	for _, index := range append([]int{base}, slices.Sorted(maps.Keys(tags))...) {
		l := k.links[index]
		iface := l.state()
		iface.Upper, iface.VLAN, iface.VRF = index != base, tags[index], all.VRF(l.Link)
		if _, served := tags[l.Attrs().MasterIndex]; served {
			iface.Master = l.Attrs().MasterIndex
		}
		standIn := index == base && mac != roce.MAC{}
		if standIn {
			iface.MAC = mac
		}
		if standIn || netdev.Ethernet(l) {
			m.links = append(m.links, &modelLink{Interface: iface, addrs: slices.Clone(l.addrs)})
		}
	}
	return m, excluded
}

func whyExcluded(u netdev.Upper, base string) string {
	name, barrier := u.Attrs().Name, u.Barrier.Attrs().Name
	why := fmt.Sprintf("%s is of type %s, which a device on %s does not serve", barrier, u.Barrier.Type(), base)
	if name != barrier {
		why = fmt.Sprintf("%s lies on %s, and %s", name, barrier, why)
	}
	if u.Type() == "vrf" {
		return why + "; use an address of an Ethernet interface"
	}
	return fmt.Sprintf("%s; open a device on %s itself, as with `-i %[2]s`", why, name)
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
