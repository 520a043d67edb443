package link

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/ifstate"
	"github.com/gorxe/gorxe/internal/loopback"
	"github.com/gorxe/gorxe/roce"
)

// vlanIDMask selects the VLAN ID from a tag control field.
const vlanIDMask = 0x0fff

// netif is an interface with its addresses.
type netif struct {
	gidtable.Interface
	addrs     []netip.Prefix
	simulated bool // the system does not know it
}

// view is a link's interfaces at one moment. It never changes, so the data path
// reads it without a lock.
type view struct {
	model     gidtable.Model // which the rest is made from
	netifs    []netif        // the link's own first, even after its removal
	removed   bool
	simulated bool
	// holders has the interfaces with each address, the link's own first.
	holders map[netip.Addr][]*netif
}

// with returns the view that follows from v after the events.
func (v *view) with(events []gidtable.Event) *view {
	next := &view{model: *v.model.Clone(), removed: v.removed, simulated: v.simulated, holders: map[netip.Addr][]*netif{}}
	for _, e := range events {
		if base, _ := next.model.Base(); e.Kind == gidtable.LinkRemoved && e.Interface.Index == base.Index {
			next.removed = true
		} else {
			next.model.Apply(e)
		}
	}
	for _, iface := range next.model.Interfaces() {
		n := netif{iface, next.model.Addrs(iface.Index), v.simulated}
		if old := v.find(iface.Index); old != nil { // a new address does not displace the source in use
			age := map[netip.Prefix]int{}
			for i, p := range old.addrs {
				age[p] = len(old.addrs) - i
			}
			slices.SortStableFunc(n.addrs, func(a, b netip.Prefix) int { return age[b] - age[a] })
		}
		next.netifs = append(next.netifs, n)
	}
	if len(next.netifs) == 0 || next.removed {
		return next
	}
	next.holders[gidtable.DefaultGID(next.base().MAC)] = []*netif{next.base()}
	for i := range next.netifs {
		n := &next.netifs[i]
		for _, p := range n.addrs {
			if held := next.holders[p.Addr()]; !slices.Contains(held, n) {
				next.holders[p.Addr()] = append(held, n)
			}
		}
	}
	return next
}

// holder returns the first interface that has the address, or nil.
func (v *view) holder(addr netip.Addr) *netif {
	if held := v.holders[addr]; len(held) > 0 {
		return held[0]
	}
	return nil
}

func (v *view) base() *netif { return &v.netifs[0] }

// find returns the interface with that index, or nil. Index 0 is the link's own.
func (v *view) find(index int) *netif {
	for i := range v.netifs {
		if v.netifs[i].Index == index || index == 0 {
			return &v.netifs[i]
		}
	}
	return nil
}

// usable returns the interface with that index, and an error unless packets can leave by it.
func (v *view) usable(index int) (*netif, error) {
	n := v.find(index)
	switch {
	case v.removed:
		return nil, removedError(v.base().Name)
	case n == nil:
		return nil, removedError(fmt.Sprintf("interface %d on %s", index, v.base().Name))
	}
	return n, ifstate.Check(&v.base().Interface, &n.Interface, 0, v.simulated)
}

// isLocal reports whether addr is the link's own, in any VRF.
func (v *view) isLocal(addr netip.Addr) bool { return loopback.Is(addr) || v.holder(addr) != nil }

// loopTarget returns the interface that gets a packet for dst which leaves by via, or nil if
// it is not looped. An address in another VRF is another host's.
func (v *view) loopTarget(via *netif, dst netip.Addr) *netif {
	holders := v.holders[dst]
	if loopback.Is(dst) || slices.Contains(holders, via) {
		return via
	}
	for _, n := range holders {
		if n.VRF == via.VRF {
			return n
		}
	}
	return nil
}

// nextRun returns how many packets or runs at the front can leave and share their
// interface, addresses and LoopOnly. If none, the error says why.
func (v *view) nextRun(packets []Packet) (count int, via *netif, err error) {
	first := &packets[0]
	if via, err = v.usable(first.Interface); err != nil {
		return 0, nil, err
	}
	ipLen := first.Header.IPLen()
	room := min(via.MTU, ifstate.MaxIPLen) - ipLen
	for count < len(packets) {
		p := &packets[count]
		if len(p.Run().First()) > room || p.Interface != first.Interface || p.LoopOnly != first.LoopOnly ||
			p.Header.Dst != first.Header.Dst || p.Header.Src != first.Header.Src {
			break
		}
		count++
	}
	if count == 0 {
		return 0, nil, ifstate.Check(&v.base().Interface, &via.Interface, ipLen+len(first.Run().First()), v.simulated)
	}
	return count, via, nil
}

// arrival returns the interface that a frame from the wire is for, or nil.
func (v *view) arrival(h *roce.Header, groups *groups) *netif {
	if len(v.netifs) > 1 {
		// A bridge or bond may have the MAC of its port, so the address decides.
		if n := v.holder(h.Dst); n != nil && n.Up && n.VLAN == h.VLAN&vlanIDMask && n.MAC == h.DstMAC {
			return n
		}
	}
	for i := range v.netifs {
		n := &v.netifs[i]
		if !n.Up || n.VLAN != h.VLAN&vlanIDMask {
			continue
		}
		if n.MAC == h.DstMAC || h.Dst.IsMulticast() && groups.has(h.Dst, n.Index) {
			return n
		}
	}
	return nil
}

// sameNetwork reports whether a next hop on one of the interfaces is also one on the other.
func (n *netif) sameNetwork(other *netif) bool { return n.VLAN == other.VLAN && n.VRF == other.VRF }

// tag returns the tag control field of a packet that leaves by n.
func (n *netif) tag(h *roce.Header) uint16 {
	if h.VLAN&vlanIDMask == 0 {
		return h.VLAN | n.VLAN
	}
	return h.VLAN
}

// source picks the address of n that suits dst best, or the zero Addr.
func (n *netif) source(dst netip.Addr) netip.Addr {
	var best netip.Addr
	linkScope := dst.Is6() && (dst.IsLinkLocalUnicast() || dst.IsLinkLocalMulticast())
	for _, p := range n.addrs {
		switch a := p.Addr(); {
		case p.Contains(dst):
			return a
		case !best.IsValid() && a.Is4() == dst.Is4() && (a.Is6() && a.IsLinkLocalUnicast()) == linkScope:
			best = a
		}
	}
	if !best.IsValid() && dst.Is6() && (linkScope || dst.IsMulticast()) {
		return gidtable.DefaultGID(n.MAC)
	}
	return best
}
