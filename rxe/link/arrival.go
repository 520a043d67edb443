package link

import (
	"slices"

	"github.com/gorxe/gorxe/roce"
)

// A [Socket] takes each frame where the host's own stack does: on the upper that it
// is for, after VLANs, bridges and bonds have had their say. So it also gets what
// never crosses its own interface, such as a frame from another port of a bridge.
// But a frame from the wire is shown on each interface on its way up, and must be
// taken only once.

// disposition is what to do with a frame that the kernel shows on an interface.
type disposition uint8

const (
	take      disposition = iota
	elsewhere             // another of the link's interfaces gets it
	foreign               // it is not for this host
)

// classify judges a frame that is shown on n. h.VLAN is its tag there, if it has one.
func (v *view) classify(n *netif, h *roce.Header, groups *groups) disposition {
	switch id := h.VLAN & vlanIDMask; {
	case id != 0:
		return v.passesUp(n, func(other *netif) bool { return other.VLAN == id })
	case !n.Up:
		return foreign
	case h.Dst.IsMulticast():
		// Of the interfaces on one network that get a copy, the last takes it.
		joined := func(other *netif) bool { return other.Up && groups.has(h.Dst, other.Index) }
		for i := len(v.netifs) - 1; &v.netifs[i] != n; i-- {
			if other := &v.netifs[i]; other.VLAN == n.VLAN && joined(other) {
				return elsewhere
			}
		}
		if joined(n) {
			return take
		}
		if n.MAC != h.DstMAC {
			return v.passesUp(n, joined)
		}
	case n.MAC != h.DstMAC:
		return v.passesUp(n, func(other *netif) bool { return other.MAC == h.DstMAC && other.VLAN == n.VLAN })
	case len(v.netifs) > 1:
		// A bridge, bond or ipvlan may have the MAC of what it lies on, so the address decides.
		holders := v.holders[h.Dst]
		holds := slices.Contains(holders, n)
		for _, other := range holders {
			twin := other != n && other.Up && other.MAC == n.MAC && other.VLAN == n.VLAN
			if twin && (!holds || !n.Upper || n.Master == other.Index) {
				return elsewhere
			}
		}
		if !holds && n.Master != 0 {
			return elsewhere
		}
	}
	return take
}

// passesUp judges a frame that is not for n, by whether another interface is its receiver.
func (v *view) passesUp(n *netif, receives func(*netif) bool) disposition {
	for i := range v.netifs {
		if other := &v.netifs[i]; other != n && other.Up && (other.Index == n.Master || receives(other)) {
			return elsewhere
		}
	}
	return foreign
}
