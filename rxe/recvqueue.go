package rxe

import (
	"fmt"

	"github.com/gorxe/gorxe/rxe/internal/ring"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// RecvSource holds receive requests outside the device, such as in the memory of
// another process. The device asks it when a message arrives and its own queue
// is empty. Calls for one queue do not overlap. They are made under the device's
// locks, so the methods must not block or call the device.
type RecvSource interface {
	// Take removes the oldest request and stores it in wr, or reports false. It may
	// append to wr.SGL, which is empty, and must not keep wr.
	Take(wr *RecvWR) bool
	// Len returns how many requests the source holds.
	Len() int
}

// recvQueue is the receive queue of a QP or an SRQ, whose lock guards it.
type recvQueue struct {
	depth   int
	posted  ring.Ring[transport.Recv]
	source  RecvSource
	scratch RecvWR
}

func (q *recvQueue) post(wrs []RecvWR) error {
	for i, wr := range wrs {
		switch {
		case len(wr.SGL) > MaxSGE:
			return &PostError{i, invalid(tooManySGEs(len(wr.SGL)))}
		case q.posted.Len() >= q.depth:
			return &PostError{i, fmt.Errorf("the receive %w at its depth of %d", ErrQueueFull, q.depth)}
		}
		slot := q.posted.Push()
		slot.ID, slot.SGL = wr.ID, appendSGL(slot.SGL[:0], wr.SGL)
	}
	return nil
}

func (q *recvQueue) take(r *transport.Recv) bool {
	if q.posted.Len() > 0 {
		slot := q.posted.Pop()
		r.ID, r.SGL = slot.ID, append(r.SGL[:0], slot.SGL...)
		return true
	}
	wr := &q.scratch
	if wr.SGL = wr.SGL[:0]; q.source == nil || !q.source.Take(wr) {
		return false
	}
	r.ID, r.SGL = wr.ID, appendSGL(r.SGL[:0], wr.SGL)
	return true
}

func (q *recvQueue) len() int {
	if q.source == nil {
		return q.posted.Len()
	}
	return q.posted.Len() + q.source.Len()
}
