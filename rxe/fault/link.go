package fault

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/inject"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe/link"
)

// ID names a rule on one link. IDs count from 1 and are not reused.
type ID int

// Status is a rule on a link, at one moment.
type Status struct {
	ID   ID   `json:"id"`
	Rule Rule `json:"rule"`
	// Hits counts the packets, calls or QPs that the rule acted on, or the outages that it started.
	Hits int `json:"hits"`
	// InForce says that the rule's outage is under way.
	InForce bool `json:"in_force"`
	// Done says that the rule has used up its count or its time.
	Done bool `json:"done"`
}

// maxRules bounds the work per packet.
const maxRules = 4096

// Link is a [link.Link] that applies rules to another. Without rules it costs one
// atomic load per call. It keeps no goroutine while it is idle, and works in a testing/synctest bubble.
//
// Every rule sees every packet, whatever other rules do to it, and their effects
// add up. No rule sees a duplicate that a rule made, a packet that an outage stops,
// or a looped packet coming back.
//
// A Link comes from [Wrap]. It may be used concurrently as [link.Link] says, and rules
// may be added, listed and removed from any goroutine. It copies the packets that it
// holds back or damages.
//
//	faults := fault.Wrap(host) // give this link to the device
//	id, err := faults.Add(fault.Rule{Action: fault.LinkDown})
//	...
//	faults.Remove(id)
type Link struct {
	inner
	linkMethods
	runs link.RunCarrier // of inner

	busy          atomic.Bool              // packets need more than passing on; changed under mu
	busyReceiving atomic.Bool              // and so do those that arrive
	hasEvents     atomic.Bool              // changed under mu
	watched       atomic.Pointer[[]string] // the calls that may fail; changed under mu
	// batch is what was last received, and single the same before the rules.
	batch, single []link.Packet

	// mu is never held during a call of the inner link, other than Wake, or of a hook.
	mu      sync.Mutex
	closed  bool
	lastID  ID
	rules   []*installed
	flows   *flows     // nil unless a rule needs them
	ports   *portTable // likewise
	engines engines
	queues  [2]queue
	// sending says that a goroutine is sending delayed packets, which keeps their order.
	sending bool
	alarm   chans.Alarm
	outage  outage
	// real is the inner link's state, and shown what the device was told of it;
	// shown is nil while they are the same.
	real   gidtable.Model
	shown  *gidtable.Model
	events []gidtable.Event
	// changed is raised when the outage changes or the link closes.
	changed chans.Broadcast
}

// inner lets a [Link] embed the one that it wraps without exporting the field.
type inner = link.Link

type linkMethods = private.Methods[inject.LinkMethods[link.Packet]]

var (
	_ link.Link        = (*Link)(nil)
	_ link.RunCarrier  = (*Link)(nil)
	_ link.Wrapper     = (*Link)(nil)
	_ link.DropCounter = (*Link)(nil)
	_ link.Multicaster = (*Link)(nil)
)

// Wrap returns l with no rules. The result owns l, whose Events must not have
// been read yet.
func Wrap(l link.Link) *Link {
	wrapped := &Link{inner: l, runs: link.Runs(l)}
	wrapped.alarm.Ring = wrapped.tick
	private.Set(wrapped, inject.LinkMethods[link.Packet]{SendShowing: wrapped.sendShowing, Serve: wrapped.serve})
	return wrapped
}

// Unwrap implements [link.Wrapper].
func (l *Link) Unwrap() link.Link { return l.inner }

// Add puts a rule in effect. An outage that starts at once has done so on return,
// and is among the link's Events.
func (l *Link) Add(r Rule) (ID, error) { return l.AddFunc(r, nil) }

// AddFunc is Add with a hook that is called on each hit, before the packet goes on.
// It runs on the goroutine that handles the packet or starts the outage, so it
// must not block or call the device. It may add and remove rules.
func (l *Link) AddFunc(r Rule, onHit func()) (ID, error) {
	if err := r.Validate(); err != nil {
		return 0, err
	}
	l.mu.Lock()
	if err := l.refuseLocked(r); err != nil {
		l.mu.Unlock()
		return 0, err
	}
	l.lastID++
	id, now := l.lastID, time.Now()
	l.rules = append(l.rules, install(r, id, onHit, now))
	calls := l.advanceLocked(now)
	l.mu.Unlock()
	run(calls)
	return id, nil
}

func (l *Link) refuseLocked(r Rule) error {
	base, known := l.real.Base()
	_, has := l.real.Owner(plain(r.Addr))
	switch {
	case l.closed:
		return net.ErrClosed
	case len(l.rules) >= maxRules:
		return fmt.Errorf("too many fault rules: a link takes %d; remove some first", maxRules)
	case (r.Action == Fail || r.Action == QPError) && l.engines.Engines == nil:
		return fmt.Errorf("%w: %v acts on programs, so it needs a host of gorxe exec, daemon or lab, or of package rxetest", ErrRule, r.Action)
	case known && r.Addr.IsValid() && !has:
		return fmt.Errorf("%w: addr: %s has no address %v; it has %v", ErrRule, base.Name, r.Addr, l.real.Addrs(base.Index))
	}
	return nil
}

func run(calls []func()) {
	for _, call := range calls {
		call()
	}
}

// List returns the rules, oldest first. A rule that is done stays until it is removed.
func (l *Link) List() []Status {
	l.mu.Lock()
	defer l.mu.Unlock()
	list, now := make([]Status, 0, len(l.rules)), time.Now()
	for _, r := range l.rules {
		list = append(list, Status{ID: r.id, Rule: r.Rule, Hits: r.hits, InForce: r.inForce, Done: r.spent(now) && !r.inForce})
	}
	return list
}

// Remove removes a rule and reports whether it was there. Its outage ends, unless
// that is [RemoveDevice]. Packets that it delayed go on when they are due.
func (l *Link) Remove(id ID) bool {
	return l.remove(func(r *installed) bool { return r.id == id })
}

// Clear removes every rule.
func (l *Link) Clear() { l.remove(func(*installed) bool { return true }) }

func (l *Link) remove(match func(*installed) bool) bool {
	l.mu.Lock()
	before := len(l.rules)
	l.rules = slices.DeleteFunc(l.rules, match)
	found := len(l.rules) < before
	calls := l.advanceLocked(time.Now())
	l.mu.Unlock()
	run(calls)
	return found
}

// advanceLocked brings everything that follows from the rules up to date, and
// returns the hooks to call.
func (l *Link) advanceLocked(now time.Time) (calls []func()) {
	if l.closed {
		return nil
	}
	for _, r := range l.rules {
		if r.Action.isOutage() && reached(r.start, now) {
			r.start, r.inForce = time.Time{}, true
			calls = r.noteHit(calls)
		}
		if r.dueAtStart && reached(r.start, now) {
			l.failSelectedLocked(r)
		}
	}
	l.overlayLocked() // before any ends, so that even the shortest outage is seen
	for _, r := range l.rules {
		if r.inForce && reached(r.end, now) {
			r.end, r.inForce = time.Time{}, false
			l.overlayLocked()
		}
	}
	if !slices.ContainsFunc(l.rules, func(r *installed) bool { return r.HasPSN || r.Round != 0 }) {
		l.flows = nil
	} else if l.flows == nil {
		l.flows = newFlows()
	}
	l.watchPortsLocked()
	l.watchCallsLocked(now)
	l.armLocked(now)
	return calls
}

func reached(t, now time.Time) bool { return !t.IsZero() && !t.After(now) }

// armLocked sets the timer for the next change, and works out whether the link is busy.
func (l *Link) armLocked(now time.Time) {
	var next time.Time
	consider := func(t time.Time) {
		if !t.IsZero() && (next.IsZero() || t.Before(next)) {
			next = t
		}
	}
	busy := l.outage.any()
	receiving := busy || l.flows != nil || l.ports != nil || l.queue(link.Received).len() > 0
	for i := range l.queues {
		consider(l.queues[i].next())
		busy = busy || l.queues[i].len() > 0
	}
	for _, r := range l.rules {
		live := r.Action != Fail && !r.spent(now)
		busy, receiving = busy || live, receiving || live && r.Direction != link.Sent
		if r.Action.isOutage() || r.dueAtStart {
			consider(r.start)
		}
		if live || r.inForce {
			consider(r.end)
		}
	}
	l.busy.Store(busy && !l.closed)
	l.busyReceiving.Store(busy && receiving && !l.closed)
	if next.IsZero() || l.closed {
		l.alarm.Stop()
	} else {
		l.alarm.Set(next.Sub(now))
	}
}

func (l *Link) tick() {
	l.mu.Lock()
	now := time.Now()
	for i := range l.queues {
		l.queues[i].markDue(now)
	}
	calls := l.advanceLocked(now)
	arrived := len(l.queue(link.Received).ready) > 0
	l.mu.Unlock()
	run(calls)
	if arrived {
		l.Wake()
	}
	l.sendReady()
}

// Drops implements [link.DropCounter]. To the inner link's losses it adds the
// packets that found no room to be delayed. What rules drop is in their hits.
func (l *Link) Drops() link.Drops {
	var drops link.Drops
	if inner, ok := link.Find[link.DropCounter](l.inner); ok {
		drops = inner.Drops()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	drops.SendFull += l.queue(link.Sent).overflows
	drops.ReceiveFull += l.queue(link.Received).overflows
	return drops
}

// Close closes the inner link and discards the delayed packets. List still works.
func (l *Link) Close() error {
	l.mu.Lock()
	l.closed = true
	for i := range l.queues {
		l.queues[i] = queue{overflows: l.queues[i].overflows}
	}
	l.armLocked(time.Now())
	l.changed.Raise()
	if l.engines.cancel != nil {
		l.engines.cancel()
	}
	l.mu.Unlock()
	_ = l.awaitTasks(context.Background())
	return l.inner.Close()
}
