package netdev

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Query asks for the way to Dst.
type Query struct {
	// Src may be zero.
	Src, Dst netip.Addr
	// VRF is the index of the VRF whose routes count, or 0.
	VRF int
	// Through has the interfaces that the route may leave by, the preferred
	// first. If it is empty, any will do.
	Through []int
	// Shielded has interfaces, such as tunnels, that must not be gone around: if
	// the host's own choice is one of them, there is no route.
	Shielded []int
}

// Route is the kernel's answer to a [Query].
type Route struct {
	// Found says that packets can leave, and Local that Dst is the host's own.
	Found, Local bool
	// Interface is the one that packets leave by. Without Found, it is the
	// shielded one that the host would use, or 0.
	Interface int
	// Src is the source address that the kernel would choose.
	Src netip.Addr
	// NextHop is the gateway, or else Dst.
	NextHop netip.Addr
}

// FindRoute asks the kernel. Its own choice counts if the query allows it.
func FindRoute(h *netlink.Handle, q Query) (Route, error) {
	r, err := q.ask(h, q.VRF, false)
	switch {
	case err != nil || !r.Found || len(q.Through) == 0 || slices.Contains(q.Through, r.Interface):
		return r, err
	case r.Interface != q.VRF && slices.Contains(q.Shielded, r.Interface):
		return Route{Interface: r.Interface}, nil
	}
	for _, index := range q.Through {
		// Told an interface, IPv4 makes a route up, unless it is asked for the entry in its table.
		if r, err = q.ask(h, index, true); r.Found {
			r, err = q.ask(h, index, false)
		}
		if err != nil || r.Found && slices.Contains(q.Through, r.Interface) {
			return r, err
		}
	}
	return Route{}, nil
}

func (q Query) ask(h *netlink.Handle, out int, tableEntry bool) (Route, error) {
	routes, err := h.RouteGetWithOptions(q.Dst.AsSlice(), &netlink.RouteGetOptions{SrcAddr: q.Src.AsSlice(), OifIndex: out, FIBMatch: tableEntry})
	switch {
	case errors.Is(err, unix.ENETUNREACH), errors.Is(err, unix.EHOSTUNREACH),
		errors.Is(err, unix.EINVAL), errors.Is(err, unix.EACCES): // "blackhole" and "prohibit"
		return Route{}, nil
	case err != nil:
		return Route{}, fmt.Errorf("look up the route to %v: %w", q.Dst, err)
	case len(routes) == 0:
		return Route{}, nil
	case routes[0].Type != unix.RTN_UNICAST:
		return Route{Local: routes[0].Type == unix.RTN_LOCAL}, nil
	}
	found := routes[0]
	r := Route{Found: true, Interface: found.LinkIndex, Src: Addr(found.Src), NextHop: q.Dst}
	if gateway, ok := found.Via.(*netlink.Via); ok {
		r.NextHop = Addr(gateway.Addr)
	} else if found.Gw != nil {
		r.NextHop = Addr(found.Gw)
	}
	return r, nil
}

// Addr converts an address from netlink.
func Addr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}
