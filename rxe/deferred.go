package rxe

import (
	"slices"
	"sync"
)

// A program may exit as soon as it sees a completion or an error. So what a request
// causes at an RC responder is shown only once the ACK or NAK for it has left.
// Otherwise its sender would see a message fail that was delivered.

// deferred is a completion or, if cq is nil, an event that waits for an ACK to leave.
type deferred struct {
	cq    *CQ
	wc    WC
	event Event
	msn   uint32 // the latest message that the ACK must cover
}

var deferredLists = sync.Pool{New: func() any { return new([]deferred) }}

// showLocked delivers d now or, if a request may have caused it, once its ACK has left.
// Whatever follows a deferred one waits too, which keeps their order.
func (qp *QP) showLocked(d *deferred) {
	if qp.deferred == nil {
		if qp.burst == nil || qp.cfg.Type != RC || d.cq != nil && !d.wc.Op.IsRecv() {
			qp.deliverLocked(d)
			return
		}
		qp.deferred, _ = deferredLists.Get().(*[]deferred)
	}
	d.msn = qp.proto.MSN()
	*qp.deferred = append(*qp.deferred, *d)
}

func (qp *QP) raiseLocked(t EventType, err error) {
	qp.showLocked(&deferred{event: Event{Type: t, QP: qp, Err: err}})
}

// showDeferredLocked delivers all that waits, when no ACK will follow.
func (qp *QP) showDeferredLocked() { qp.showUntilLocked(func(uint32) bool { return false }) }

// showUntilLocked delivers what waits, up to the first whose message is owed an ACK.
func (qp *QP) showUntilLocked(owed func(msn uint32) bool) {
	list, n := qp.deferred, 0
	if list == nil {
		return
	}
	for ; n < len(*list) && !owed((*list)[n].msn); n++ {
		qp.deliverLocked(&(*list)[n])
	}
	if *list = slices.Delete(*list, 0, n); len(*list) == 0 {
		qp.deferred = nil
		deferredLists.Put(list)
	}
}

func (qp *QP) deliverLocked(d *deferred) {
	if d.cq == nil {
		qp.dev.raise(d.event)
	} else if err := d.cq.add(d.wc); err != nil {
		qp.overflowed = err
	}
}
