package link

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
)

// vlanIDMask selects the VLAN ID from a tag control field.
const vlanIDMask = 0x0fff

// netif is an interface with its addresses.
type netif struct {
	gidtable.Interface
	addrs []netip.Prefix
}

// view is a link's interfaces at one moment. It never changes, so the data path
// reads it without a lock.
type view struct {
	netifs  []netif // the link's own first, even after its removal
	removed bool
	owners  map[netip.Addr]*netif
}

// with returns the view that follows from v after the events.
func (v *view) with(events []gidtable.Event) *view {
	next := &view{netifs: slices.Clone(v.netifs), removed: v.removed, owners: map[netip.Addr]*netif{}}
	for i := range next.netifs {
		next.netifs[i].addrs = slices.Clone(next.netifs[i].addrs)
	}
	for _, e := range events {
		next.apply(e)
	}
	if len(next.netifs) == 0 || next.removed {
		return next
	}
	for i := range slices.Backward(next.netifs) {
		for _, p := range next.netifs[i].addrs {
			next.owners[p.Addr()] = &next.netifs[i]
		}
	}
	next.owners[gidtable.DefaultGID(next.base().MAC)] = next.base()
	return next
}

func (v *view) apply(e gidtable.Event) {
	i := slices.IndexFunc(v.netifs, func(n netif) bool { return n.Index == e.Interface.Index })
	switch {
	case i < 0:
		if e.Kind == gidtable.LinkChanged {
			v.netifs = append(v.netifs, netif{Interface: e.Interface})
		}
	case e.Kind == gidtable.LinkChanged:
		v.netifs[i].Interface = e.Interface
	case e.Kind == gidtable.LinkRemoved && i == 0:
		v.removed = true
	case e.Kind == gidtable.LinkRemoved:
		v.netifs = slices.Delete(v.netifs, i, i+1)
	case e.Kind == gidtable.AddrAdded && !slices.Contains(v.netifs[i].addrs, e.Addr):
		v.netifs[i].addrs = append(v.netifs[i].addrs, e.Addr)
	case e.Kind == gidtable.AddrRemoved:
		v.netifs[i].addrs = slices.DeleteFunc(v.netifs[i].addrs, func(p netip.Prefix) bool { return p == e.Addr })
	}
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

// usable returns the interface with that index if packets can leave by it.
func (v *view) usable(index int) (*netif, error) {
	n := v.find(index)
	switch {
	case v.removed:
		return nil, removedError(v.base().Name)
	case n == nil:
		return nil, removedError(fmt.Sprintf("interface %d on %s", index, v.base().Name))
	case !v.base().Up:
		return nil, downError(v.base().Name)
	case !n.Up:
		return nil, downError(n.Name)
	}
	return n, nil
}

// isLocal reports whether packets for addr are looped instead of sent.
func (v *view) isLocal(addr netip.Addr) bool { return addr.IsLoopback() || v.owners[addr] != nil }

// nextRun returns how many packets at the front can leave and share their
// interface, destination and LoopOnly. If none, the error says why.
func (v *view) nextRun(packets []Packet) (count int, via *netif, err error) {
	first := &packets[0]
	if via, err = v.usable(first.Interface); err != nil {
		return 0, nil, err
	}
	ipLen := first.Header.IPLen()
	room := min(via.MTU, maxIPLen) - ipLen
	for count < len(packets) {
		p := &packets[count]
		if len(p.Data) > room || p.Interface != first.Interface || p.Header.Dst != first.Header.Dst || p.LoopOnly != first.LoopOnly {
			break
		}
		count++
	}
	if count == 0 {
		return 0, nil, tooBigError(via, ipLen+len(first.Data))
	}
	return count, via, nil
}

// arrival returns the interface that a frame with this header is for, or nil.
func (v *view) arrival(h *roce.Header, groups *groups) *netif {
	if len(v.netifs) > 1 {
		// A bridge or bond may have the MAC of its port, so the address decides.
		if n := v.owners[h.Dst]; n != nil && n.Up && n.VLAN == h.VLAN&vlanIDMask && n.MAC == h.DstMAC {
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

// query is a Resolve in progress.
type query struct {
	src, dst netip.Addr // without zones; src may be zero
	// via is the interface of dst's zone, or else of src, or else the link's own.
	via *netif
}

// newQuery checks the arguments of a Resolve.
func (v *view) newQuery(src, dst netip.Addr) (query, error) {
	q := query{src: src.Unmap().WithZone(""), dst: dst.Unmap().WithZone("")}
	var err error
	if q.via, err = v.usable(0); err != nil {
		return q, err
	}
	if !q.dst.IsValid() || q.dst.IsUnspecified() {
		return q, fmt.Errorf("%w: the destination address is empty; name a host", ErrNoRoute)
	}
	if q.src.IsUnspecified() {
		q.src = netip.Addr{}
	}
	if err := v.checkSource(q); err != nil {
		return q, err
	}
	if n := v.owners[q.src]; n != nil {
		q.via = n
	}
	for _, zone := range [...]string{src.Zone(), dst.Zone()} {
		if zone == "" {
			continue
		}
		i := slices.IndexFunc(v.netifs, func(n netif) bool { return n.Name == zone || strconv.Itoa(n.Index) == zone })
		if i < 0 {
			return q, fmt.Errorf("%w to %v: zone %q is neither %s nor stacked on it; use that interface or correct the zone",
				ErrNoRoute, q.dst, zone, v.base().Name)
		}
		q.via = &v.netifs[i]
	}
	_, err = v.usable(q.via.Index)
	return q, err
}

func (v *view) checkSource(q query) error {
	switch {
	case !q.src.IsValid():
		return nil
	case q.src.Is4() != q.dst.Is4():
		return fmt.Errorf("%w: %v cannot reach %v; use two addresses of one IP version", ErrNoAddress, q.src, q.dst)
	case !v.isLocal(q.src):
		return fmt.Errorf("%w: %v is not an address of %s; add it or use one that `ip addr show %[3]s` lists",
			ErrNoAddress, q.src, v.base().Name)
	case q.src.IsLoopback() && !v.isLocal(q.dst):
		return fmt.Errorf("%w from %v to %v; a loopback address reaches only this host", ErrNoRoute, q.src, q.dst)
	}
	return nil
}

// resolveDirect answers a query that needs neither a route nor a neighbour.
// If done is false, the query needs them, and there is an address to send from.
func (v *view) resolveDirect(q query) (r Route, done bool, err error) {
	switch {
	case v.isLocal(q.dst):
		r = Route{Src: q.src, Interface: q.via.Index, NextHop: q.dst, MAC: v.base().MAC}
		if !q.src.IsValid() {
			r.Src = q.dst
			if n := v.owners[q.dst]; n != nil && !q.dst.IsLinkLocalUnicast() {
				r.Interface = n.Index
			}
		}
		return r, true, nil
	case q.dst.IsMulticast():
		r, err = q.routeBy(q.via, q.dst)
		r.MAC = roce.MulticastMAC(q.dst)
		return r, true, err
	case q.src.IsValid() || slices.ContainsFunc(v.netifs, func(n netif) bool { return n.source(q.dst).IsValid() }):
		return r, false, nil
	}
	return r, true, noAddressError(q.via.Name, q.dst)
}

// onLink reports whether the destination is a neighbour whatever the routes say.
func (q query) onLink() bool { return q.dst.Is6() && q.dst.IsLinkLocalUnicast() }

// routeBy returns the route through n, still without its MAC.
func (q query) routeBy(n *netif, nextHop netip.Addr) (Route, error) {
	r := Route{Src: q.src, Interface: n.Index, NextHop: nextHop}
	if !r.Src.IsValid() {
		r.Src = n.source(q.dst)
	}
	switch {
	case !n.Up:
		return Route{}, downError(n.Name)
	case !r.Src.IsValid():
		return Route{}, noAddressError(n.Name, q.dst)
	}
	return r, nil
}
