package link

import (
	"context"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/private"
)

// core is what the base links have in common: interface state and its events,
// multicast memberships, the loop and the drop counters.
type core struct {
	refusalMethods
	view   atomic.Pointer[view]
	closed atomic.Bool
	done   chan struct{} // closed by Close
	groups groups
	loop   queue
	batch  []Packet // what ReceiveRuns last returned
	single []Packet // and Receive

	onRoute atomic.Pointer[func(RouteChange)]

	malformed, foreign, receiveFull, sendFull atomic.Uint64
	refusals                                  refusals

	hasEvents atomic.Bool // changed under eventsMu
	eventsMu  sync.Mutex
	events    []gidtable.Event
}

func (c *core) init(simulated bool) {
	c.view.Store(&view{simulated: simulated})
	c.done = make(chan struct{})
	private.Set(c, c.refusalSource())
}

// report applies interface changes and queues them for Events.
func (c *core) report(events []gidtable.Event) {
	c.eventsMu.Lock()
	defer c.eventsMu.Unlock()
	c.view.Store(c.view.Load().with(events))
	if !c.closed.Load() {
		c.events = append(c.events, events...)
		c.hasEvents.Store(len(c.events) > 0)
	}
}

// Events implements [Link].
func (c *core) Events() []gidtable.Event {
	if !c.hasEvents.Load() {
		return nil
	}
	c.eventsMu.Lock()
	defer c.eventsMu.Unlock()
	events := c.events
	c.events = nil
	c.hasEvents.Store(false)
	return events
}

// pending reports whether there are events, or packets that were looped or held back.
func (c *core) pending() bool {
	return c.hasEvents.Load() || c.loop.size.Load() > 0 || c.refusals.behind.Load()
}

// loopBack queues the packets of a run if this link is among their receivers.
// It reports whether it did, and whether they must go on the wire.
func (c *core) loopBack(v *view, via *netif, run []Packet) (looped, onWire bool) {
	dst := run[0].Header.Dst
	to := v.loopTarget(via, dst)
	local := to != nil
	onWire = !local && !run[0].LoopOnly
	if !local && (!dst.IsMulticast() || !c.groups.has(dst, via.Index)) {
		return false, onWire
	}
	c.loop.mu.Lock()
	defer c.loop.mu.Unlock()
	for i := range run {
		if !c.loop.hasRoom(&run[i]) {
			c.receiveFull.Add(uint64(run[i].Run().Len()))
			continue
		}
		p := c.loop.putLocked(&run[i], time.Time{})
		p.Header.VLAN, p.Interface, p.Looped = via.tag(&p.Header), via.Index, true
		if local && to != via {
			p.Header.VLAN, p.Interface = to.VLAN, to.Index
		}
	}
	return true, onWire
}

// admit returns how many of the packets Send would take now.
func (c *core) admit(packets []Packet) int {
	v, taken := c.view.Load(), 0
	for taken < len(packets) && !c.closed.Load() {
		n, _, err := v.nextRun(packets[taken:])
		if err != nil {
			break
		}
		taken += n
	}
	return taken
}

func (c *core) join(group netip.Addr, iface int, announce func(membership) (io.Closer, error)) error {
	v := c.view.Load()
	m, err := v.membership(group, iface)
	if err == nil && (v.removed || v.find(iface) == nil) {
		_, err = v.usable(iface)
	}
	if err != nil {
		return err
	}
	return c.groups.join(m, announce)
}

// Leave implements [Multicaster].
func (c *core) Leave(group netip.Addr, iface int) error {
	m, err := c.view.Load().membership(group, iface)
	if err != nil {
		return err
	}
	return c.groups.leave(m)
}

// Drops implements [DropCounter].
func (c *core) Drops() Drops {
	return Drops{
		Malformed:   c.malformed.Load(),
		Foreign:     c.foreign.Load(),
		ReceiveFull: c.receiveFull.Load(),
		SendFull:    c.sendFull.Load(),
	}
}

// awaitNeighbour sleeps for d on behalf of a Resolve, unless ctx ends or the link is closed.
func (c *core) awaitNeighbour(ctx context.Context, d time.Duration, r Route, q query) error {
	select {
	case <-time.After(d):
		return nil
	case <-c.done:
		return net.ErrClosed
	case <-ctx.Done():
		return c.silentNeighbour(r, q, ctx.Err())
	}
}

// silentNeighbour explains why the next hop of r has not answered.
func (c *core) silentNeighbour(r Route, q query, cause error) error {
	n, err := c.view.Load().usable(r.Interface)
	if err != nil {
		return err
	}
	return noNeighbourError(n, r.NextHop, q.dst, cause)
}

// shut marks the link closed. It may be called twice.
func (c *core) shut() {
	if !c.closed.Swap(true) {
		close(c.done)
		c.groups.close()
	}
}
