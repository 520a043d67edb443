package link

import (
	"net/netip"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
)

// RouteWatcher is a [Link] that can keep a resolved route up to date. On any other link,
// a device calls Resolve once a second for each path that carries packets.
type RouteWatcher interface {
	Link
	// LookupRoute is Resolve from what the host knows now, for the address src of the
	// interface with index iface. It never waits for a neighbour: if that is unknown,
	// it returns the route without its MAC, and [ErrNoNeighbor]. With inUse it has the
	// host ask for the neighbour or confirm it, as a packet of the host's own would.
	LookupRoute(src, dst netip.Addr, iface int, inUse bool) (Route, error)
	// WatchRoutes has notify called after each change that may affect a route. It
	// replaces an earlier function. notify must neither block nor call the link.
	WatchRoutes(notify func(RouteChange))
}

// RouteChange says that the neighbour NextHop on an interface is at MAC, where it
// may have been before. The zero RouteChange says that any route may have changed.
type RouteChange struct {
	Interface int
	NextHop   netip.Addr
	MAC       roce.MAC
}

// Excluder is a [Link] that does not serve every upper of its interface.
type Excluder interface {
	Link
	// Excluded returns the uppers that it leaves out, and why.
	Excluded() []gidtable.Exclusion
}

// WatchRoutes implements [RouteWatcher].
func (c *core) WatchRoutes(notify func(RouteChange)) { c.onRoute.Store(&notify) }

func (c *core) tellRoute(change RouteChange) {
	if notify := c.onRoute.Load(); notify != nil && *notify != nil {
		(*notify)(change)
	}
}
