package rxe

import (
	"context"
	"sync"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/rxe/internal/ring"
	"github.com/gorxe/gorxe/rxe/trace"
)

// EventType is the kind of an asynchronous [Event].
type EventType uint8

// The kinds of event.
const (
	EventCQError         EventType = 0  // a CQ overflowed
	EventQPFatal         EventType = 1  // a QP failed because its CQ overflowed, or its memory failed a request
	EventQPRequestError  EventType = 2  // a QP failed over its peer's invalid request
	EventQPAccessError   EventType = 3  // a QP failed over its peer's access violation
	EventCommEstablished EventType = 4  // a QP in RTR got its first packet
	EventSQDrained       EventType = 5  // a QP in SQD finished what it had started
	EventDeviceFatal     EventType = 8  // the interface is gone; every QP fails
	EventPortActive      EventType = 9  // the port came up
	EventPortError       EventType = 10 // the port went down
	EventSRQLimitReached EventType = 15 // an armed SRQ fell below its limit
	EventLastWQEReached  EventType = 16 // a QP in the error state is done with its SRQ
	EventGIDChange       EventType = 18 // the GID table changed
)

var eventNames = map[EventType]string{
	EventCQError: "CQ_ERR", EventQPFatal: "QP_FATAL", EventQPRequestError: "QP_REQ_ERR",
	EventQPAccessError: "QP_ACCESS_ERR", EventCommEstablished: "COMM_EST", EventSQDrained: "SQ_DRAINED",
	EventDeviceFatal: "DEVICE_FATAL", EventPortActive: "PORT_ACTIVE", EventPortError: "PORT_ERR",
	EventSRQLimitReached: "SRQ_LIMIT_REACHED", EventLastWQEReached: "QP_LAST_WQE_REACHED", EventGIDChange: "GID_CHANGE",
}

// String returns the verbs name, such as "PORT_ACTIVE".
func (t EventType) String() string { return nameOf(eventNames, t) }

// Event is something that happened outside any completion. It needs no
// acknowledgement, and the object that it names may have been closed since.
type Event struct {
	Type EventType
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
	// Err explains an event that reports a failure.
	Err error
}

// maxEvents bounds an [EventQueue].
const maxEvents = 1 << 16

// EventQueue receives a device's asynchronous events. [Device.NewEventQueue] makes
// one. It is safe for concurrent use, and each event goes to one caller. If 65,536 are
// waiting, further ones are lost, except [EventDeviceFatal]; see [EventQueue.Lost].
type EventQueue struct {
	dev   *Device
	ready signal

	mu     sync.Mutex
	events ring.Ring[Event]
	lost   uint64
	closed bool
}

// NewEventQueue returns a queue that gets every event from now on, until it or the
// device is closed.
func (d *Device) NewEventQueue() *EventQueue {
	q := &EventQueue{dev: d, ready: newSignal()}
	d.mu.Lock()
	closed := d.closed
	d.watchers[q] = struct{}{}
	d.mu.Unlock()
	if closed {
		_ = q.Close()
	}
	return q
}

// Poll returns the next event, if there is one.
func (q *EventQueue) Poll() (e Event, ok bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed:
		return Event{}, false, closedError("the event queue")
	case q.events.Len() == 0:
		return Event{}, false, nil
	}
	slot := q.events.Pop()
	e, *slot = *slot, Event{}
	q.ready.set(q.events.Len() > 0)
	return e, true, nil
}

// Get waits for the next event.
func (q *EventQueue) Get(ctx context.Context) (Event, error) {
	for {
		if e, ok, err := q.Poll(); ok || err != nil {
			return e, err
		}
		if !chans.Wait(ctx, q.ready) {
			return Event{}, ctx.Err()
		}
	}
}

// Ready returns a channel for select. A receive from it succeeds when there
// may be an event or the queue is closed, and must be followed by Poll or Get.
func (q *EventQueue) Ready() <-chan struct{} { return q.ready }

// Close ends the subscription.
func (q *EventQueue) Close() error {
	q.dev.mu.Lock()
	delete(q.dev.watchers, q)
	q.dev.mu.Unlock()
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.closed {
		q.closed, q.events = true, ring.Ring[Event]{}
		close(q.ready)
	}
	return nil
}

func (q *EventQueue) add(e Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed:
	case q.events.Len() < maxEvents || e.Type == EventDeviceFatal:
		*q.events.Push() = e
		q.ready.set(true)
	default:
		q.lost++
	}
}

// Lost returns how many events have found the queue full.
func (q *EventQueue) Lost() uint64 {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.lost
}

func (d *Device) raise(e Event) {
	if d.tracing() {
		t := trace.Event{Name: trace.AsyncEvent, Status: e.Type.String(), Detail: detail(e.Err)}
		switch {
		case e.QP != nil:
			t.Object, t.QPN = e.QP.obj.id, e.QP.num
		case e.CQ != nil:
			t.Object = e.CQ.obj.id
		case e.SRQ != nil:
			t.Object = e.SRQ.obj.id
		}
		d.trace(t)
	}
	d.mu.RLock()
	defer d.mu.RUnlock()
	for q := range d.watchers {
		q.add(e)
	}
}

func detail(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func (d *Device) closeEventQueues() {
	d.mu.Lock()
	queues := d.watchers
	d.watchers = map[*EventQueue]struct{}{}
	d.mu.Unlock()
	for q := range queues {
		_ = q.Close()
	}
}
