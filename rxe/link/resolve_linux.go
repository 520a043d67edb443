package link

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/netdev"
	"github.com/gorxe/gorxe/roce"
)

const (
	// The neighbour table is read at intervals that double between these two.
	firstNeighbourPoll = 100 * time.Microsecond
	lastNeighbourPoll  = 20 * time.Millisecond

	neighbourFixed = unix.NUD_PERMANENT | unix.NUD_NOARP
	neighbourKnown = neighbourFixed | unix.NUD_REACHABLE | unix.NUD_STALE | unix.NUD_DELAY | unix.NUD_PROBE
)

// Resolve implements [Link], from the kernel's routes and neighbours.
// A silent neighbour fails it after 3 s, and an IPsec policy with [ErrIPsec].
func (s *Socket) Resolve(ctx context.Context, src, dst netip.Addr) (Route, error) {
	// The kernel's routes must be read against addresses that are as new.
	if err := s.Sync(ctx); err != nil {
		return Route{}, err
	}
	v := s.view.Load()
	q, err := v.newQuery(src, dst)
	if err != nil {
		return Route{}, s.explainExclusion(err, q.src)
	}
	r, err := s.findRoute(v, q)
	if err == nil {
		err = s.checkRoute(v, r, q)
	}
	if err != nil {
		return Route{}, err
	}
	if r.MAC != (roce.MAC{}) {
		return r, nil
	}
	return s.findNeighbour(ctx, r, q)
}

// LookupRoute implements [RouteWatcher].
func (s *Socket) LookupRoute(src, dst netip.Addr, iface int, inUse bool) (Route, error) {
	v := s.view.Load()
	q, err := v.newLookUp(src, dst, iface)
	if err != nil {
		return Route{}, err
	}
	r, err := s.findRoute(v, q)
	if err == nil && s.sys.udp != nil {
		err = s.checkRoute(v, r, q)
	} else if err == nil && !s.sys.ipsec.none.Load() {
		err = s.ipsecError(flow{q.dst, r.Src, q.via.Index}, maxAnswers)
	}
	if err != nil || r.MAC != (roce.MAC{}) {
		return r, err
	}
	if r.MAC, err = s.neighbourMAC(r, inUse); err == nil && r.MAC == (roce.MAC{}) {
		err = s.silentNeighbour(r, q, errNotYet)
	}
	return r, err
}

// findRoute answers a query. The route lacks its MAC if that is a neighbour's.
func (s *Socket) findRoute(v *view, q query) (Route, error) {
	switch r, done, err := v.resolveDirect(q); {
	case errors.Is(err, ErrNoAddress) && len(s.Excluded()) > 0:
		// The host may reach the destination from an address of an excluded upper.
		if _, why := s.route(v, q); errors.Is(why, errExcluded) {
			err = why
		}
		return Route{}, err
	case done:
		return r, err
	case q.onLink():
		return q.routeBy(q.via, q.dst)
	}
	return s.route(v, q)
}

// route asks the kernel for the way to the destination through one of the link's interfaces.
func (s *Socket) route(v *view, q query) (Route, error) {
	excluded := s.Excluded()
	found, err := s.sys.tables.route(q.forKernel(v, excluded))
	switch {
	case err != nil:
		return Route{}, err
	case found.Local:
		return s.routeToSibling(q)
	case found.Encapsulated:
		return Route{}, fmt.Errorf("%w to %v through %s: the host's route has an `encap`, which gorxe cannot apply; use an Ethernet tunnel such as VXLAN",
			ErrNoRoute, q.dst, q.via.Name)
	case found.Found:
		via := v.find(found.Interface)
		if !q.src.IsValid() && slices.ContainsFunc(v.holders[found.Src], via.sameNetwork) && !found.Src.IsLinkLocalUnicast() {
			q.src = found.Src
		}
		return q.routeBy(via, found.NextHop)
	}
	if i := slices.IndexFunc(excluded, func(x gidtable.Exclusion) bool { return x.Index == found.Interface }); i >= 0 {
		return Route{}, fmt.Errorf("%w to %v through %s: %w %s, but %s", ErrNoRoute, q.dst, q.via.Name, errExcluded, excluded[i].Name, excluded[i].Reason)
	}
	return Route{}, noRouteError(q.via.Name, q.dst)
}

var errExcluded = errors.New("the host reaches it through")

func (q query) forKernel(v *view, excluded []gidtable.Exclusion) netdev.Query {
	asked := netdev.Query{Src: q.src, Dst: q.dst, Through: []netdev.Exit{{Index: q.via.Index, VRF: q.via.VRF}}}
	for i := range v.netifs {
		if n := &v.netifs[i]; n != q.via && q.mayLeaveBy(n) {
			asked.Through = append(asked.Through, netdev.Exit{Index: n.Index, VRF: n.VRF})
		}
	}
	for _, x := range excluded {
		asked.Shielded = append(asked.Shielded, x.Index)
	}
	return asked
}

// explainExclusion adds to err why addr is not the link's, if an excluded upper has it.
func (s *Socket) explainExclusion(err error, addr netip.Addr) error {
	for _, x := range s.Excluded() {
		if !slices.Contains(x.Addrs, addr) {
			continue
		}
		for _, kind := range []error{ErrNoAddress, ErrNoRoute} {
			if errors.Is(err, kind) {
				return fmt.Errorf("%w: %v", kind, gidtable.Missing{Addr: addr, Interface: x.Name, Reason: x.Reason})
			}
		}
	}
	return err
}

// routeToSibling returns the route to another interface of this host, such as the
// other end of a veth pair. The kernel does not answer its own ARP requests.
func (s *Socket) routeToSibling(q query) (Route, error) {
	sibling, err := s.sys.tables.holder(q.dst)
	if err != nil {
		return Route{}, err
	}
	excluded := func(x gidtable.Exclusion) bool { return x.Index == sibling.Attrs().Index }
	if sibling == nil || !netdev.Ethernet(sibling) || slices.ContainsFunc(s.Excluded(), excluded) {
		return Route{}, s.explainExclusion(noRouteError(q.via.Name, q.dst), q.dst)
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
		var err error
		if r.MAC, err = s.neighbourMAC(r, true); err != nil {
			return Route{}, err
		}
		if r.MAC != (roce.MAC{}) {
			return r, nil
		}
		if _, err := s.view.Load().usable(r.Interface); err != nil {
			return Route{}, err
		}
		if last {
			return Route{}, s.silentNeighbour(r, q, nil)
		}
		if err := s.awaitNeighbour(ctx, pause, r, q); err != nil {
			return Route{}, err
		}
	}
}

// neighbourMAC returns what the kernel's table has for the next hop of r, which may be zero.
func (s *Socket) neighbourMAC(r Route, inUse bool) (roce.MAC, error) {
	if u := s.sys.udp; u != nil && u.ownMAC != (roce.MAC{}) {
		return hiddenMAC, nil
	}
	entry, err := s.sys.tables.neighbour(r.Interface, r.NextHop)
	if err != nil {
		return roce.MAC{}, err
	}
	// Packet sockets do not keep entries fresh. Using one that is fixed, or that
	// another program maintains, would make it an ordinary one.
	idle := entry.State&^(unix.NUD_STALE|unix.NUD_FAILED) == 0
	if inUse && idle && entry.Flags&unix.NTF_EXT_LEARNED == 0 && entry.FlagsExt == 0 {
		s.solicit(r)
	}
	return knownMAC(entry), nil
}

// knownMAC returns the address that the kernel would send to, or zero.
func knownMAC(entry *netlink.Neigh) (mac roce.MAC) {
	if entry.State&neighbourKnown != 0 && len(entry.HardwareAddr) == len(mac) {
		copy(mac[:], entry.HardwareAddr)
	}
	return mac
}

// solicit has the kernel ask for the next hop. A failure shows as a silent neighbour.
func (s *Socket) solicit(r Route) {
	err := s.sys.tables.useNeighbour(r.Interface, r.NextHop)
	if errors.Is(err, unix.EPERM) {
		err = s.sys.ns.do(func() error { return sendEmptyDatagram(r.Interface, r.NextHop) })
	}
	if err != nil && !errors.Is(err, net.ErrClosed) {
		s.sys.log.Debug("cannot ask for a neighbour", "address", r.NextHop, "error", err)
	}
}
