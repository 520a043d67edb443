package rxe

import "sync"

// A program may exit as soon as it sees a completion or an error. So what a request
// causes at an RC responder is shown only once the ACK or NAK for it has left.
// Otherwise its sender would see a message fail that was delivered.

// deferred is a completion or, if cq is nil, an event that waits for an ACK to leave.
type deferred struct {
	cq    *CQ
	wc    WC
	event Event
}

var deferredLists = sync.Pool{New: func() any { return new([]deferred) }}

// showLocked delivers d now or, if a request may have caused it, once no ACK is owed.
// Whatever follows a deferred one waits too, which keeps their order.
func (qp *QP) showLocked(d *deferred) {
	if qp.deferred == nil {
		if qp.turn == nil || qp.cfg.Type != RC || d.cq != nil && !d.wc.Op.IsRecv() {
			qp.deliverLocked(d)
			return
		}
		qp.deferred, _ = deferredLists.Get().(*[]deferred)
	}
	*qp.deferred = append(*qp.deferred, *d)
}

func (qp *QP) raiseLocked(t EventType, err error) {
	qp.showLocked(&deferred{event: Event{Type: t, QP: qp, Err: err}})
}

func (qp *QP) showDeferredLocked() {
	list := qp.deferred
	if list == nil {
		return
	}
	qp.deferred = nil
	for i := range *list {
		qp.deliverLocked(&(*list)[i])
	}
	clear(*list)
	*list = (*list)[:0]
	deferredLists.Put(list)
}

func (qp *QP) deliverLocked(d *deferred) {
	if d.cq == nil {
		qp.dev.raise(d.event)
	} else if err := d.cq.add(d.wc); err != nil {
		qp.overflowed = err
	}
}
