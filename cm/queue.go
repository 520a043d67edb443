package cm

import (
	"container/list"
	"context"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Queue holds the events of any number of IDs, in order, until they are taken.
//
// It loses no event and cannot grow without bound: each ID has a few events in
// its life, a listener's backlog limits the requests, and a call that has failed 16
// times unheard is refused. Closing an ID withdraws its events.
//
// A Queue comes from [Manager.NewQueue]; the zero value is not usable. Its methods
// may be called concurrently, and each event goes to one caller.
type Queue struct {
	queueMethods
	m *Manager

	// ready holds a token while there are events, and is closed with the queue.
	ready chan struct{}

	// Guarded by m.mu.
	ids       list.List                      // of *ID, whose events come here
	events    list.List                      // of *Event
	notify    func(waiting int, gained bool) // set if the queue is an event channel
	err       error                          // why the queue is closed
	abandoned bool                           // it was closed by Abandon
}

// NewQueue returns an empty queue for the manager's IDs. It is closed with the manager.
func (m *Manager) NewQueue() *Queue {
	m.mu.Lock()
	defer m.mu.Unlock()
	q := &Queue{m: m, ready: make(chan struct{}, 1)}
	private.Set(q, (*privateQueue)(q))
	m.queues[q] = struct{}{}
	if m.closed {
		q.close(m.usable())
	}
	return q
}

// Get takes the next event, and waits for one if it must. It fails with
// [ErrClosed] once the queue is closed.
func (q *Queue) Get(ctx context.Context) (Event, error) {
	for {
		if e, ok, err := q.Poll(); ok || err != nil {
			return e, err
		}
		if !chans.Wait(ctx, q.ready) {
			return Event{}, ctx.Err()
		}
	}
}

// Poll takes the next event if there is one.
func (q *Queue) Poll() (e Event, ok bool, err error) {
	q.m.mu.Lock()
	defer q.m.mu.Unlock()
	if q.err != nil {
		return Event{}, false, q.err
	}
	e, ok = q.take()
	return e, ok, nil
}

// Len returns the number of events that wait.
func (q *Queue) Len() int {
	q.m.mu.Lock()
	defer q.m.mu.Unlock()
	return q.events.Len()
}

// Ready returns a channel for select. A receive from it succeeds when there may
// be an event or the queue is closed, and must be followed by Poll or Get.
func (q *Queue) Ready() <-chan struct{} { return q.ready }

type (
	privateQueue Queue
	queueMethods = private.Methods[*privateQueue]
)

// ActAsChannel makes the queue behave as Linux's event channel does. A request stays
// in it although its sender gives up, and an ID has no events until it is accepted.
//
// notify is called whenever the queue gains or loses an event. The manager is locked
// meanwhile, so notify must be quick and must not call this package.
func (q *privateQueue) ActAsChannel(notify func(waiting int, gained bool)) {
	q.m.mu.Lock()
	defer q.m.mu.Unlock()
	q.notify = notify
}

func (q *Queue) isChannel() bool { return q.notify != nil }

// Post adds an event of the caller's own making for e.ID, unless that has too many
// waiting. It reports whether it did.
func (q *privateQueue) Post(e Event) bool {
	const most = 1 << 16
	q.m.mu.Lock()
	defer q.m.mu.Unlock()
	if e.ID.state == idClosed || len(e.ID.queued) >= most {
		return false
	}
	e.ID.queue.push(&e)
	return true
}

// Close ends every Get and closes the queue's IDs, without waiting for their last
// messages to leave. Among more than 128 connections it pauses, for up to a second
// in all, so that peers can keep up. It may be called twice.
func (q *Queue) Close() error {
	q.end(false)
	return nil
}

// Abandon closes the queue on behalf of an owner that has gone away. It differs
// from Close only in that traces show the queue's IDs as leaked.
func (q *privateQueue) Abandon() { (*Queue)(q).end(true) }

func (q *Queue) end(abandoned bool) {
	m := q.m
	m.mu.Lock()
	defer m.unlock()
	if q.err == nil {
		q.abandoned = abandoned
	}
	q.close(closedError("the event queue"))

	// Listeners go before the first pause, with their requests, so that no ID is added.
	var connected []*ID
	for _, id := range idsOf(&q.ids) {
		if id.connected() && id.listener == nil {
			connected = append(connected, id)
		} else if id.listener == nil {
			q.destroy(id)
		}
	}
	for i, id := range connected {
		if i > 0 && i%teardownBurst == 0 {
			m.unlock()
			time.Sleep(teardownBurst * teardownPace(len(connected)))
			m.mu.Lock()
		}
		q.destroy(id)
	}
}

// destroy closes an ID along with the queue, unless it is closed or has another queue.
func (q *Queue) destroy(id *ID) {
	if id.queue != q || id.state == idClosed {
		return
	}
	if q.abandoned {
		id.emit(trace.Event{Name: trace.ObjectLeak, Site: id.site})
	}
	id.destroy()
}

func (q *Queue) close(err error) {
	if q.err == nil {
		q.err, q.notify = err, nil
		delete(q.m.queues, q)
		close(q.ready)
	}
}

// signal puts the token in or takes it out.
func (q *Queue) signal() {
	if q.err != nil {
		return
	}
	chans.Poll(q.ready)
	if q.events.Len() > 0 {
		q.ready <- struct{}{}
	}
}

func (q *Queue) push(e *Event) {
	e.ID.queued = append(e.ID.queued, q.events.PushBack(e))
	q.signal()
	if q.isChannel() {
		q.notify(q.events.Len(), true)
	}
}

func (q *Queue) take() (Event, bool) {
	first := q.events.Front()
	if first == nil {
		return Event{}, false
	}
	e := q.remove(first)
	if e.Type == EventConnectRequest {
		e.ID.leaveBacklog()
	}
	return *e, true
}

func (q *Queue) remove(at *list.Element) *Event {
	e := q.events.Remove(at).(*Event)
	if e.ID.queued[0] == at {
		e.ID.queued = e.ID.queued[1:]
	} else {
		e.ID.queued = slices.DeleteFunc(e.ID.queued, func(x *list.Element) bool { return x == at })
	}
	q.signal()
	if q.isChannel() {
		q.notify(q.events.Len(), false)
	}
	return e
}
