package link

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/roce"
)

const (
	// The neighbour table is read at intervals that double between these two.
	firstNeighbourPoll = 100 * time.Microsecond
	lastNeighbourPoll  = 20 * time.Millisecond

	neighbourFixed = unix.NUD_PERMANENT | unix.NUD_NOARP
	neighbourKnown = neighbourFixed | unix.NUD_REACHABLE | unix.NUD_STALE | unix.NUD_DELAY | unix.NUD_PROBE
)

func (s *Socket) resolve(ctx context.Context, src, dst netip.Addr) (Route, error) {
	// The kernel's routes must be read against addresses that are as new.
	if err := s.sync(ctx); err != nil {
		return Route{}, err
	}
	v := s.core.view.Load()
	q, err := v.newQuery(src, dst)
	if err != nil {
		return Route{}, err
	}
	r, done, err := v.resolveDirect(q)
	if done {
		return r, err
	}
	if q.onLink() {
		r, err = q.routeBy(q.via, q.dst)
	} else {
		r, err = s.route(v, q)
	}
	if err != nil || r.MAC != (roce.MAC{}) {
		return r, err
	}
	return s.findNeighbour(ctx, r, q)
}

// route asks the kernel for the way to the destination through one of the link's interfaces.
func (s *Socket) route(v *view, q query) (Route, error) {
	var options netlink.RouteGetOptions
	if q.src.IsValid() {
		options.SrcAddr = q.src.AsSlice()
	}
	found, ok, err := s.sys.tables.route(q.dst, options)
	switch {
	case ok && found.Type == unix.RTN_LOCAL:
		return s.routeToSibling(q)
	case ok && v.find(found.LinkIndex) == nil:
		// The best route leaves by another interface. Ask for one through ours, and first
		// for its table entry: told an interface, IPv4 would otherwise make one up.
		options.OifIndex, options.FIBMatch = q.via.Index, true
		if _, ok, err = s.sys.tables.route(q.dst, options); ok {
			options.FIBMatch = false
			found, ok, err = s.sys.tables.route(q.dst, options)
		}
	}
	via := v.find(found.LinkIndex)
	switch {
	case err != nil:
		return Route{}, err
	case !ok || via == nil || found.Type != unix.RTN_UNICAST:
		return Route{}, noRouteError(q.via.Name, q.dst)
	}
	if chosen := addrOf(found.Src); !q.src.IsValid() && v.owners[chosen] != nil && !chosen.IsLinkLocalUnicast() {
		q.src = chosen
	}
	nextHop := q.dst
	if gateway, ok := found.Via.(*netlink.Via); ok {
		nextHop = addrOf(gateway.Addr)
	} else if found.Gw != nil {
		nextHop = addrOf(found.Gw)
	}
	return q.routeBy(via, nextHop)
}

// routeToSibling returns the route to another interface of this host, such as the
// other end of a veth pair. The kernel does not answer its own ARP requests.
func (s *Socket) routeToSibling(q query) (Route, error) {
	sibling, err := s.sys.tables.holder(q.dst)
	if err != nil {
		return Route{}, err
	}
	if sibling == nil || !carriesEthernet(sibling) {
		return Route{}, noRouteError(q.via.Name, q.dst)
	}
	r, err := q.routeBy(q.via, q.dst)
	copy(r.MAC[:], sibling.Attrs().HardwareAddr)
	return r, err
}

// findNeighbour completes r with the next hop's MAC.
func (s *Socket) findNeighbour(ctx context.Context, r Route, q query) (Route, error) {
	deadline := time.Now().Add(neighbourTimeout)
	for pause := firstNeighbourPoll; ; pause = min(2*pause, lastNeighbourPoll) {
		// The last look comes after the deadline, however long the process was held up.
		last := !time.Now().Before(deadline)
		entry, err := s.sys.tables.neighbour(r.Interface, r.NextHop)
		if err != nil {
			return Route{}, err
		}
		// Packet sockets do not keep entries fresh. Using one that is fixed, or that
		// another program maintains, would make it an ordinary one.
		idle := entry.State&^(unix.NUD_STALE|unix.NUD_FAILED) == 0
		if idle && entry.Flags&unix.NTF_EXT_LEARNED == 0 && entry.FlagsExt == 0 {
			s.solicit(r)
		}
		if entry.State&neighbourKnown != 0 && len(entry.HardwareAddr) == len(r.MAC) {
			r.MAC = roce.MAC(entry.HardwareAddr)
			return r, nil
		}
		if _, err := s.core.view.Load().usable(r.Interface); err != nil {
			return Route{}, err
		}
		if last {
			return Route{}, s.core.silentNeighbour(r, q, nil)
		}
		if err := s.core.awaitNeighbour(ctx, pause, r, q); err != nil {
			return Route{}, err
		}
	}
}

// solicit has the kernel ask for the next hop. A failure shows as a silent neighbour.
func (s *Socket) solicit(r Route) {
	err := s.sys.tables.useNeighbour(r.Interface, r.NextHop)
	if errors.Is(err, unix.EPERM) {
		err = s.sys.ns.do(func() error { return prod(r.Interface, r.NextHop) })
	}
	if err != nil && !errors.Is(err, net.ErrClosed) {
		s.sys.log.Debug("cannot ask for a neighbour", "address", r.NextHop, "error", err)
	}
}
