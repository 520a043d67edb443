package link

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/gorxe/gorxe/internal/ifstate"
	"github.com/gorxe/gorxe/internal/loopback"
	"github.com/gorxe/gorxe/roce"
)

// query is a Resolve in progress.
type query struct {
	src, dst netip.Addr // without zones; src may be zero
	// via is the interface of dst's zone, or else of src, or else the link's own.
	via *netif
	// sources has the interfaces that src or a zone may stand for. It is empty if there is neither.
	sources []*netif
}

// newQuery checks the arguments of a Resolve.
func (v *view) newQuery(src, dst netip.Addr) (query, error) {
	q := query{src: src.Unmap().WithZone(""), dst: dst.Unmap().WithZone("")}
	var err error
	if q.via, err = v.usable(0); err != nil {
		return q, err
	}
	if !q.dst.IsValid() || q.dst.IsUnspecified() {
		return q, errNoDestination
	}
	if q.src.IsUnspecified() {
		q.src = netip.Addr{}
	}
	if err := v.checkSource(q); err != nil {
		return q, err
	}
	if n := v.holder(q.src); n != nil {
		q.via, q.sources = n, v.holders[q.src]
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
		q.sources = []*netif{q.via}
	}
	_, err = v.usable(q.via.Index)
	return q, err
}

// newLookUp checks the arguments of a LookupRoute.
func (v *view) newLookUp(src, dst netip.Addr, iface int) (query, error) {
	via, err := v.usable(iface)
	if err != nil {
		return query{}, err
	}
	return v.newQuery(netip.AddrFrom16(src.As16()).WithZone(via.Name), dst)
}

// mayLeaveBy reports whether a route through n suits the query's source. A packet
// leaves by the interface of its source, so its next hop must be on that network.
func (q query) mayLeaveBy(n *netif) bool {
	return len(q.sources) == 0 || slices.ContainsFunc(q.sources, n.sameNetwork)
}

func (v *view) checkSource(q query) error {
	switch {
	case !q.src.IsValid():
		return nil
	case q.src.Is4() != q.dst.Is4():
		return fmt.Errorf("%w: %v cannot reach %v; use two addresses of one IP version", ErrNoAddress, q.src, q.dst)
	case !v.isLocal(q.src):
		return fmt.Errorf("%w: %v is not an address of %s; add it, or use one of the interface's",
			ErrNoAddress, q.src, v.base().Name)
	case loopback.Is(q.src) && !v.isLocal(q.dst):
		return fmt.Errorf("%w from %v to %v; a loopback address reaches only this host", ErrNoRoute, q.src, q.dst)
	}
	return nil
}

// resolveDirect answers a query that needs neither a route nor a neighbour.
// If done is false, the query needs them, and there is an address to send from.
func (v *view) resolveDirect(q query) (r Route, done bool, err error) {
	switch {
	case v.loopTarget(q.via, q.dst) != nil, len(q.sources) == 0 && v.isLocal(q.dst):
		r = Route{Src: q.src, Interface: q.via.Index, NextHop: q.dst, MAC: v.base().MAC}
		if !q.src.IsValid() {
			r.Src = q.dst
			if n := v.holder(q.dst); n != nil && !q.dst.IsLinkLocalUnicast() {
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
	return r, true, noAddressError(q.via, q.dst)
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
		return Route{}, ifstate.DownError(n.Name, n.simulated)
	case !r.Src.IsValid():
		return Route{}, noAddressError(n, q.dst)
	}
	return r, nil
}
