package netdev

import (
	"maps"
	"slices"

	"github.com/vishvananda/netlink"
)

// Links is the interfaces of a network namespace, by index.
type Links map[int]netlink.Link

// Index returns the interfaces of a listing.
func Index(all []netlink.Link) Links {
	links := Links{}
	for _, l := range all {
		links[l.Attrs().Index] = l
	}
	return links
}

// Upper is an interface that lies on another, directly or not.
type Upper struct {
	netlink.Link
	// On is the index of the interface directly below.
	On int
	// Barrier is nil if a device on the lowest interface serves this one too.
	// Otherwise it is the interface that prevents it, which may be this one.
	Barrier netlink.Link
}

// Ethernet reports whether l carries Ethernet frames.
func Ethernet(l netlink.Link) bool { return l.Attrs().EncapType == "ether" }

// transparent reports whether an upper passes frames to and from the interface
// below it unchanged but for a VLAN tag. Any other kind, such as a tunnel or
// MACsec, is a network of its own.
func transparent(l netlink.Link) bool {
	switch l := l.(type) {
	case *netlink.IPVlan:
		return l.Mode == netlink.IPVLAN_MODE_L2
	case *netlink.IPVtap:
		return l.Mode == netlink.IPVLAN_MODE_L2
	}
	return slices.Contains([]string{"vlan", "macvlan", "macvtap", "bridge", "bond", "team"}, l.Type())
}

// parent returns the index of the interface that l was made on, or 0.
func (ls Links) parent(l netlink.Link) int {
	attrs := l.Attrs()
	index := attrs.ParentIndex
	if vxlan, ok := l.(*netlink.Vxlan); ok {
		index = vxlan.VtepDevIndex
	}
	parent := ls[index]
	// The two ends of a pair, such as a veth, name each other.
	if parent == nil || attrs.NetNsID >= 0 || l.Type() == "veth" || parent.Attrs().ParentIndex == attrs.Index && parent.Attrs().NetNsID < 0 {
		return 0
	}
	return index
}

// Below returns the interfaces that l lies on directly: its parent, or its ports.
func (ls Links) Below(l netlink.Link) (below []netlink.Link) {
	parent := ls.parent(l)
	for _, index := range slices.Sorted(maps.Keys(ls)) {
		if index == parent || ls[index].Attrs().MasterIndex == l.Attrs().Index {
			below = append(below, ls[index])
		}
	}
	return below
}

// Above returns everything that lies on the interface with that index, each
// after the one that it lies on.
func (ls Links) Above(base int) []Upper {
	direct := map[int][]int{}
	for index, l := range ls {
		if parent := ls.parent(l); parent != 0 {
			direct[parent] = append(direct[parent], index)
		}
		if master := l.Attrs().MasterIndex; ls[master] != nil {
			direct[index] = append(direct[index], master)
		}
	}
	if ls[base] == nil {
		return nil
	}
	// The served ones are found first, as a bridge may also lie on a tunnel on the base.
	found, seen := []Upper{{Link: ls[base]}}, map[int]bool{base: true}
	for _, servedOnly := range []bool{true, false} {
		for i := 0; i < len(found); i++ {
			on := found[i].Attrs().Index
			slices.Sort(direct[on])
			for _, index := range direct[on] {
				u := Upper{Link: ls[index], On: on, Barrier: found[i].Barrier}
				if u.Barrier == nil && !transparent(u.Link) {
					u.Barrier = u.Link
				}
				if !seen[index] && (u.Barrier == nil || !servedOnly) {
					found, seen[index] = append(found, u), true
				}
			}
		}
	}
	return found[1:]
}

// Served returns base and the indexes of the uppers that a device on it serves.
func (ls Links) Served(base int) []int {
	served := []int{base}
	for _, u := range ls.Above(base) {
		if u.Barrier == nil {
			served = append(served, u.Attrs().Index)
		}
	}
	return served
}

// Servers returns l and the interfaces whose devices would serve l too, each
// before those that it lies on.
func (ls Links) Servers(l netlink.Link) []netlink.Link {
	servers := []netlink.Link{l}
	for i := 0; i < len(servers); i++ {
		if !transparent(servers[i]) {
			continue
		}
		for _, below := range ls.Below(servers[i]) {
			if !slices.Contains(servers, below) {
				servers = append(servers, below)
			}
		}
	}
	return servers
}

// VRF returns the index of the VRF whose routes apply to l, or 0.
func (ls Links) VRF(l netlink.Link) int {
	for range len(ls) { // a bound, in case the listing was inconsistent
		if l == nil {
			break
		}
		if l.Type() == "vrf" {
			return l.Attrs().Index
		}
		l = ls[l.Attrs().MasterIndex]
	}
	return 0
}
