package rxe

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/ring"
	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/link"
)

// The paths of QPs and address handles follow the host's routes and neighbours. Paths
// to one destination share a nextHop, which costs a packet one atomic load. It is
// kept up to date in three ways:
//
//   - A neighbour's new MAC goes straight to the next hops that use it.
//   - After a change to the routes, every next hop is looked up again.
//   - One that carries packets is looked up once in each refreshInterval, which has
//     the host confirm its neighbour. An idle one costs nothing.
//
// Look-ups run on one goroutine, which exists while some are due.
const (
	refreshInterval = time.Second
	// After lookUpBatch look-ups, the goroutine pauses for lookUpPause times as long as they took.
	lookUpBatch    = 64
	lookUpPause    = 4
	maxLookUpPause = 100 * time.Millisecond
	// resolvePatience bounds a look-up on a link that has only Resolve.
	resolvePatience = 50 * time.Millisecond
)

// hopKey is what the paths that share a next hop have in common.
type hopKey struct {
	src, dst netip.Addr
	iface    int
	mac      roce.MAC // that they started with
	learned  bool     // and not chosen by the program
}

// neighbourKey names a neighbour. The same address on another VLAN may be another one.
type neighbourKey struct {
	addr  netip.Addr
	iface int
}

// nextHop is where the packets for one destination go. nextHops.mu guards its fields.
type nextHop struct {
	transport.Hop
	key   hopKey
	users int
	onUse func() // bound once, so as not to allocate

	// follows says that the host's tables decide. For a MAC that the program chose, they
	// do once they have agreed with it, or once a connection to it has timed out.
	follows   bool
	neighbour neighbourKey // zero until a look-up has found a route
	err       error        // of the last look-up

	queued bool
	inUse  bool // since the last look-up
}

// nextHops is a device's next hops.
type nextHops struct {
	dev     *Device
	watcher link.RouteWatcher // nil if the link is none

	mu          sync.Mutex
	all         map[*transport.Hop]*nextHop
	byKey       map[hopKey]*nextHop
	byNeighbour map[neighbourKey]map[*nextHop]struct{}

	queue    ring.Ring[*nextHop]
	sweep    bool // all are to be queued
	working  bool
	closed   bool
	overtook map[neighbourKey]roce.MAC // the changes during a look-up; nil outside one

	used  map[*nextHop]struct{} // whose use is not reported until the timer fires
	timer *time.Timer
}

func (t *nextHops) init(d *Device) {
	t.dev = d
	t.all, t.byKey = map[*transport.Hop]*nextHop{}, map[hopKey]*nextHop{}
	t.byNeighbour, t.used = map[neighbourKey]map[*nextHop]struct{}{}, map[*nextHop]struct{}{}
	if t.watcher, _ = link.Find[link.RouteWatcher](d.link); t.watcher != nil {
		t.watcher.WatchRoutes(t.changed)
	}
}

// close lets no new goroutine or timer start.
func (t *nextHops) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed = true; t.timer != nil {
		t.timer.Stop()
	}
}

// acquire returns the hop for a new path, or nil if its MAC cannot change.
func (t *nextHops) acquire(path *transport.Path, learned bool) *transport.Hop {
	header := &path.Header
	if header.Dst.IsMulticast() || header.Dst == header.Src {
		return nil
	}
	key := hopKey{header.Src, header.Dst, path.Interface, header.DstMAC, learned}
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.byKey[key]
	moved := h != nil && h.Load().MAC != key.mac
	// The path's own MAC gives way only to one that the host has now.
	if h == nil || moved && (!learned || h.err != nil) {
		h = &nextHop{key: key, follows: learned}
		h.onUse = func() { t.noteUse(h) }
		h.Store(&transport.HopState{MAC: key.mac, OnUse: h.onUse})
		t.byKey[key], t.all[&h.Hop] = h, h
	}
	if h.users++; h.users == 1 || moved {
		t.enqueueLocked(h)
	}
	return &h.Hop
}

// release undoes one acquire. Packets that are still to be sent keep the last MAC.
func (t *nextHops) release(hop *transport.Hop) {
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.all[hop]
	if h == nil {
		return
	}
	if h.users--; h.users > 0 {
		return
	}
	h.Store(&transport.HopState{MAC: h.Load().MAC, Unroutable: h.Load().Unroutable})
	t.setNeighbourLocked(h, neighbourKey{})
	delete(t.used, h)
	if delete(t.all, hop); t.byKey[h.key] == h {
		delete(t.byKey, h.key)
	}
}

// timedOut has the hop looked up again, as the peer may have moved.
func (t *nextHops) timedOut(hop *transport.Hop) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if h := t.all[hop]; h != nil {
		h.follows, h.inUse = true, true
		t.enqueueLocked(h)
	}
}

// timeoutHint returns a clause on why the hop cannot be reached, or "".
func (t *nextHops) timeoutHint(hop *transport.Hop) string {
	active := t.dev.Port().Active
	t.mu.Lock()
	defer t.mu.Unlock()
	if h := t.all[hop]; h != nil && h.err != nil && active {
		return "; " + h.err.Error()
	}
	return ""
}

// noteUse runs for the first packet of a hop in each refreshInterval.
func (t *nextHops) noteUse(h *nextHop) {
	t.mu.Lock()
	defer t.mu.Unlock()
	state := *h.Load()
	if state.OnUse == nil || t.closed {
		return
	}
	state.OnUse, h.inUse = nil, true
	h.Store(&state)
	t.enqueueLocked(h)
	if t.used[h] = struct{}{}; t.timer == nil {
		t.timer = time.AfterFunc(refreshInterval, t.awaitUse)
	}
}

func (t *nextHops) awaitUse() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for h := range t.used {
		state := *h.Load()
		state.OnUse = h.onUse
		h.Store(&state)
	}
	clear(t.used)
	t.timer = nil
}

// changed takes the link's notifications.
func (t *nextHops) changed(c link.RouteChange) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !c.NextHop.IsValid() {
		if len(t.all) > 0 {
			t.sweep = true
			t.startLocked()
		}
		return
	}
	key := neighbourKey{c.NextHop, c.Interface}
	if t.overtook != nil {
		t.overtook[key] = c.MAC
	}
	for h := range t.byNeighbour[key] {
		h.learnLocked(c.MAC, nil)
	}
}

// learnLocked records the host's MAC for the hop, or why it has none.
func (h *nextHop) learnLocked(mac roce.MAC, err error) {
	state := *h.Load()
	h.err, h.follows = err, h.follows || mac == h.key.mac
	if h.follows && err == nil {
		state.MAC = mac
	}
	if old := h.Load(); state.MAC != old.MAC {
		h.Store(&state)
	}
}

func (t *nextHops) setNeighbourLocked(h *nextHop, key neighbourKey) {
	if key == h.neighbour {
		return
	}
	if delete(t.byNeighbour[h.neighbour], h); len(t.byNeighbour[h.neighbour]) == 0 {
		delete(t.byNeighbour, h.neighbour)
	}
	if h.neighbour = key; !key.addr.IsValid() {
		return
	}
	if t.byNeighbour[key] == nil {
		t.byNeighbour[key] = map[*nextHop]struct{}{}
	}
	t.byNeighbour[key][h] = struct{}{}
}

func (t *nextHops) enqueueLocked(h *nextHop) {
	if !h.queued {
		h.queued, *t.queue.Push() = true, h
		t.startLocked()
	}
}

func (t *nextHops) startLocked() {
	if !t.working && !t.closed {
		t.working = true
		t.dev.workers.Go(t.work)
	}
}

func (t *nextHops) work() {
	for {
		start := time.Now()
		t.startSweep()
		for i := 0; i < lookUpBatch && t.lookUpNext(); i++ {
			continue
		}
		_ = chans.Sleep(t.dev.ctx, min(lookUpPause*time.Since(start), maxLookUpPause))
		t.mu.Lock()
		t.working = !t.closed && (t.sweep || t.queue.Len() > 0)
		working := t.working
		t.mu.Unlock()
		if !working {
			return
		}
	}
}

func (t *nextHops) startSweep() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.sweep {
		t.sweep = false
		for _, h := range t.all {
			t.enqueueLocked(h)
		}
	}
}

// lookUpNext does the look-up that is due first, and reports whether there was one.
func (t *nextHops) lookUpNext() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.dequeueLocked()
	if h == nil {
		return false
	}
	inUse := h.inUse
	h.inUse, t.overtook = false, map[neighbourKey]roce.MAC{}
	t.mu.Unlock()
	route, err := t.lookUp(h.key, inUse)
	t.mu.Lock()
	if mac, ok := t.overtook[neighbourKey{route.NextHop, route.Interface}]; ok {
		route.MAC, err = mac, nil
	}
	if t.overtook = nil; h.users > 0 {
		t.recordLocked(h, route, err)
	}
	return true
}

func (t *nextHops) dequeueLocked() *nextHop {
	for !t.closed && t.queue.Len() > 0 {
		slot := t.queue.Pop()
		h := *slot
		if *slot, h.queued = nil, false; h.users > 0 {
			return h
		}
	}
	return nil
}

func (t *nextHops) lookUp(key hopKey, inUse bool) (link.Route, error) {
	if t.watcher != nil {
		return t.watcher.LookupRoute(key.src, key.dst, key.iface, inUse)
	}
	ctx, cancel := context.WithTimeout(t.dev.ctx, resolvePatience)
	defer cancel()
	return t.dev.resolveFrom(ctx, key.src, key.iface, key.dst)
}

func (t *nextHops) recordLocked(h *nextHop, route link.Route, err error) {
	before := h.neighbour
	if route.NextHop.IsValid() {
		t.setNeighbourLocked(h, neighbourKey{route.NextHop, route.Interface})
		if err != nil && h.follows && before.addr.IsValid() && before != h.neighbour {
			h.inUse = true // a new gateway is asked for now, so that the next packet finds it
			t.enqueueLocked(h)
		}
	}
	h.learnLocked(route.MAC, err)
	// A path that never had a route may still be one that the program knows better.
	unroutable := h.follows && h.neighbour.addr.IsValid() && errors.Is(err, link.ErrNoRoute)
	if state := *h.Load(); state.Unroutable != unroutable {
		state.Unroutable = unroutable
		h.Store(&state)
	}
}

// dropUnroutable discards a batch whose route is gone, and reports whether it did.
// That is loss and no error, so a connection outlives the replacement of a route. An
// interface that is down has no routes either, but there the link refuses the packets.
func (d *Device) dropUnroutable(out *transport.Batch, destQP uint32, now transport.Time) bool {
	hop := out.Path.Hop
	if hop == nil || !hop.Load().Unroutable || !sourceOf(out.Path).Interface().Up {
		return false
	}
	d.drop(drop.NoRoute, out.Len, &out.Path.Header, destQP, now)
	return true
}
