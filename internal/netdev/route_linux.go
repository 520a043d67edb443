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
	// Through has the interfaces that the route may leave by, the preferred first.
	// The routes of each of their VRFs count, in that order.
	Through []Exit
	// Shielded has interfaces, such as tunnels, that must not be gone around: if
	// the host's own choice is one of them, there is no route.
	Shielded []int
}

// Exit is an interface for a route to leave by.
type Exit struct {
	// Index is 0 for any.
	Index int
	// VRF is the index of the VRF whose routes apply to it, or 0.
	VRF int
}

// Route is the kernel's answer to a [Query].
type Route struct {
	// Found says that packets can leave, and Local that Dst is the host's own.
	Found, Local bool
	// Encapsulated says that the route is not Found because the kernel would add headers, as for SRv6 or MPLS.
	Encapsulated bool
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
	asked := map[int]bool{}
	for _, exit := range q.Through {
		if asked[exit.VRF] {
			continue
		}
		asked[exit.VRF] = true
		if r, err := q.findIn(h, exit.VRF); err != nil || r != (Route{}) {
			return r, err
		}
	}
	return Route{}, nil
}

func (q Query) findIn(h *netlink.Handle, vrf int) (Route, error) {
	allowed := func(r Route) bool {
		return r.Found && r.Interface != vrf && (slices.Contains(q.Through, Exit{r.Interface, vrf}) || slices.Contains(q.Through, Exit{0, vrf}))
	}
	r, err := q.ask(h, vrf, false)
	switch {
	case err != nil || !r.Found || allowed(r):
		return r, err
	case r.Interface != vrf && slices.Contains(q.Shielded, r.Interface):
		return Route{Interface: r.Interface}, nil
	}
	for _, exit := range q.Through {
		if exit.VRF != vrf || exit.Index == 0 {
			continue
		}
		// Told an interface, IPv4 makes a route up, unless it is asked for the entry in its table.
		if r, err = q.ask(h, exit.Index, true); r.Found {
			r, err = q.ask(h, exit.Index, false)
		}
		if err != nil || allowed(r) {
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
	if found.Encap != nil {
		return Route{Encapsulated: true}, nil
	}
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
