package uverbs

import (
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// detach forgets a destroyed QP, and notes its completions that are still to be polled.
func (q *completionQueue) detach(qp *rxe.QP) {
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.qps, qp)
	if !q.c.dev.Tracer().On() {
		return
	}
	q.reportOrphansLocked()
	waiting := uint32(min(uint64(q.waitingLocked()), q.produced))
	if len(q.orphans) == 0 {
		q.checked = q.produced - uint64(waiting)
	}
	for back := waiting; back > 0; back-- {
		position, e := q.produced-uint64(back), abi.ReadCQE(q.ring.Slot(q.producer-back))
		if e.QPN == qp.Num() && position >= q.checked {
			q.orphans[position] = trace.Event{
				Name: trace.WCAfterDestroy, Device: q.c.dev.Name(), Object: qp.TraceObject(),
				QPN: e.QPN, WRID: e.WRID, Status: rxe.Status(e.Status).String(), Detail: rxe.WCOp(e.Opcode).String(),
			}
		}
	}
}

// reportOrphansLocked traces the orphans that the program has polled. A poll
// makes no system call, so that shows only when the queue is next used.
func (q *completionQueue) reportOrphansLocked() {
	if len(q.orphans) == 0 {
		return
	}
	for polled := q.produced - min(uint64(q.waitingLocked()), q.produced); q.checked < polled; q.checked++ {
		if e, ok := q.orphans[q.checked]; ok {
			delete(q.orphans, q.checked)
			q.c.dev.Tracer().Emit(e)
		}
	}
}
