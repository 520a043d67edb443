package cm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/internal/loopback"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

const hopLimit = 64

// Bind gives the ID a local address and port. An address of a device ties the ID
// to that device; a wildcard or loopback address does not. The zero Addr is the
// IPv6 wildcard, which covers IPv4 too, and port 0 picks a free one.
func (id *ID) Bind(addr netip.AddrPort) error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if err := id.expect("Bind needs a new ID", idIdle); err != nil {
		return err
	}
	return id.bind(addr)
}

func (id *ID) bind(addr netip.AddrPort) error {
	ip := addr.Addr().Unmap()
	if !ip.IsValid() {
		ip = netip.IPv6Unspecified()
	}
	var dev *device
	var source *gidtable.Ref
	if !cmports.IsAny(ip) {
		if dev, source = id.m.hold(ip); dev == nil {
			return fmt.Errorf("%w: no device has the address %v%s", ErrAddrNotAvailable, ip, id.m.whyNoGID(ip))
		}
		ip = withZone(ip, source.Interface().Name)
	}
	id.local = netip.AddrPortFrom(ip, addr.Port())
	if err := id.m.ports.claim(id, dev); err != nil {
		id.local = netip.AddrPort{}
		source.Release()
		return err
	}
	if id.state = idBound; dev != nil {
		id.attach(dev, source)
	}
	return nil
}

// hold finds the first device that has an address, and holds its GID.
func (m *Manager) hold(addr netip.Addr) (*device, *gidtable.Ref) {
	for _, d := range m.devices {
		if source := d.hold(addr); source != nil {
			return d, source
		}
	}
	return nil, nil
}

// whyNoGID returns a clause on why an address of the host is no device's, or "".
func (m *Manager) whyNoGID(addr netip.Addr) string {
	for _, d := range m.devices {
		for _, missing := range d.MissingGIDs() {
			if missing.Addr == addr.WithZone("") {
				return "; " + missing.String()
			}
		}
	}
	return ""
}

// attach ties the ID to a device and a GID, whose reference it takes over.
func (id *ID) attach(d *device, source *gidtable.Ref) {
	id.path.GIDRef.Release()
	id.path.GIDRef, id.path.GIDIndex, id.path.HopLimit = source, source.Index(), hopLimit
	if id.dev == d {
		return
	}
	if id.tracer != d.Tracer() {
		id.emit(trace.Event{Name: trace.ObjectDestroy, State: id.stateName()})
		id.traceWith(d.Tracer())
	}
	id.dev = d
	id.trace(trace.CMIDAttach)
}

// ResolveAddr finds the device, the source address and the next hop for dst.
// An ID that is not bound is first bound to src, which may be zero. The wildcard
// as dst means this host.
//
// [EventAddrResolved] or [EventAddrError] follows, at the latest after timeout
// if that is positive. Until then the search has a goroutine.
func (id *ID) ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	s, err := id.startResolving(context.Background(), src, dst)
	if err == nil {
		s.timeout = timeout
		id.m.workers.Go(s.run)
	}
	return err
}

// search is an address resolution, which runs outside the manager's lock.
type search struct {
	id       *ID
	ctx      context.Context
	timeout  time.Duration
	src, dst netip.Addr
	devices  []*device
	linux    bool // the ID follows it
}

func (id *ID) startResolving(ctx context.Context, src, dst netip.AddrPort) (*search, error) {
	if err := id.expect("ResolveAddr needs an ID that is new or only bound", idIdle, idBound); err != nil {
		return nil, err
	}
	if err := id.checkUnread("ResolveAddr"); err != nil {
		return nil, err
	}
	own := id.local.Addr()
	if id.state == idIdle {
		own = src.Addr().Unmap()
	}
	own, peer, err := endpoints(own, dst.Addr().Unmap())
	if err != nil {
		return nil, err
	}
	if id.state == idIdle {
		id.ephemeral = src.Port() == 0
		if err := id.bind(netip.AddrPortFrom(own, src.Port())); err != nil {
			id.ephemeral = false
			return nil, err
		}
	}
	s := &search{id: id, dst: peer, devices: id.candidates(peer), linux: id.options.linux}
	if id.dev != nil {
		s.src = id.local.Addr()
	}
	s.ctx, id.stopResolving = context.WithCancel(ctx)
	id.state, id.remote = idResolving, netip.AddrPortFrom(peer, dst.Port())
	return s, nil
}

// endpoints checks that two addresses can talk, and fills in what is left open.
func endpoints(own, peer netip.Addr) (_, _ netip.Addr, err error) {
	self := netip.IPv6Loopback()
	if peer.Is4() {
		self = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	if !own.IsValid() || own.IsUnspecified() {
		own = wildcardLike(peer)
	} else if peer.IsUnspecified() {
		peer = own
	}
	if peer.IsUnspecified() {
		peer = self
	}
	switch {
	case !peer.IsValid():
		err = invalid("the destination has no address")
	case own.Is4() != peer.Is4():
		err = invalid("%v and %v are of different IP versions", own, peer)
	case loopback.Is(own) && !loopback.Is(peer):
		err = invalid("%v cannot be reached from the loopback address %v", peer, own)
	}
	return own, peer, err
}

// candidates returns the devices to try for a peer, the likeliest first.
func (id *ID) candidates(peer netip.Addr) []*device {
	if id.dev != nil {
		return []*device{id.dev}
	}
	all := slices.Clone(id.m.devices)
	if i := slices.IndexFunc(all, func(d *device) bool { return d.owns(peer) }); i >= 0 {
		return all[i : i+1]
	}
	return all
}

// restrict leaves only dev to try.
func (s *search) restrict(dev *rxe.Device) {
	s.devices = slices.DeleteFunc(s.devices, func(d *device) bool { return d.Device != dev })
}

func (s *search) run() {
	ctx := s.ctx
	if s.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, s.timeout)
		defer cancel()
	}
	d, path, err := s.find(ctx)

	id := s.id
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	id.stopResolving()
	id.stopResolving = nil
	if id.state != idResolving {
		return
	}
	if err == nil {
		err = id.resolved(d, path)
	}
	if err == nil {
		id.state = idAddrResolved
		id.deliver(Event{Type: EventAddrResolved})
		return
	}
	err = fmt.Errorf("cannot reach %v: %w", s.dst, err)
	id.state, id.remote = idBound, netip.AddrPort{}
	id.deliver(Event{Type: EventAddrError, Status: s.status(err), Err: err})
}

// find tries the devices in turn. A device that had a route has the error that matters.
func (s *search) find(ctx context.Context) (*device, rxe.AHAttr, error) {
	best := fmt.Errorf("%w: the connection manager has none to use", ErrNoDevice)
	for i, d := range s.devices {
		path, err := d.Resolve(ctx, s.src, s.dst)
		if err == nil {
			return d, path, nil
		}
		if errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, link.ErrNoNeighbor) {
			err = fmt.Errorf("%w: %w", link.ErrNoNeighbor, err)
		}
		if trouble := d.trouble(); trouble != "" && errors.Is(err, link.ErrNoNeighbor) {
			err = fmt.Errorf("%w; %s", err, trouble)
		}
		if i == 0 || errors.Is(best, link.ErrNoRoute) {
			best = err
		}
	}
	return nil, rxe.AHAttr{}, best
}

func (id *ID) resolved(d *device, path rxe.AHAttr) error {
	if d.removed {
		return d.removedError()
	}
	source, err := d.HoldGID(path.GIDIndex)
	if err != nil {
		return err
	}
	if err := id.checkSource(source); err != nil {
		source.Release()
		return err
	}
	zone, own, peer := source.Interface().Name, id.local.Addr(), id.remote.Addr()
	if own.IsUnspecified() {
		if own = withZone(source.GID(), zone); loopback.Is(peer) {
			own = peer
		}
	}
	id.local = netip.AddrPortFrom(own, id.local.Port())
	id.remote = netip.AddrPortFrom(withZone(peer, zone), id.remote.Port())
	id.path.Dest, id.path.DestMAC, id.path.LearnedMAC = path.Dest.WithZone(""), path.DestMAC, path.LearnedMAC
	id.attach(d, source)
	return nil
}

func (s *search) status(err error) int {
	switch {
	case errors.Is(err, link.ErrNoNeighbor), errors.Is(err, link.ErrNoRoute) && s.assumesOnLink():
		return statusTimedOut
	case errors.Is(err, link.ErrNoRoute) || errors.Is(err, link.ErrDown):
		return statusUnreachable
	}
	return statusNoDevice
}

// ResolveRoute settles the path MTU, traffic class and flow label. It sends
// nothing, and [EventRouteResolved] is queued when it returns.
func (id *ID) ResolveRoute() error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if err := id.expect("ResolveRoute needs the ADDR_RESOLVED event first", idAddrResolved); err != nil {
		return err
	}
	id.mtu, id.lifetime = id.path.GIDRef.Interface().PathMTU(), id.options.packetLifetime()
	id.path.TrafficClass = id.options.tos
	// Linux derives the same label, so both directions take one path through a fabric.
	id.path.FlowLabel = (uint32(id.local.Port())*31 + uint32(id.remote.Port())) & 0xfffff
	id.state = idRouteResolved
	id.deliver(Event{Type: EventRouteResolved})
	return nil
}

// Route is the path of an ID.
type Route struct {
	// AH leads to the peer. Until the address is resolved, only its GIDIndex is set.
	AH rxe.AHAttr
	// LocalGID is the source address of packets. It differs from the ID's own
	// address if that is a loopback address.
	LocalGID netip.Addr
	// MTU is 0 until the route is resolved.
	MTU roce.MTU
}

// Route returns as much of the path as is known, which is nothing while the ID has no device.
func (id *ID) Route() Route {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if id.dev == nil {
		return Route{}
	}
	return Route{AH: exported(id.path), LocalGID: id.path.GIDRef.GID(), MTU: id.mtu}
}

// exported returns a path without the ID's hold on the GID, which ends with the ID.
func exported(path rxe.AHAttr) rxe.AHAttr {
	path.GIDRef = nil
	return path
}
