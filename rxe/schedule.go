package rxe

import (
	"container/heap"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/rxe/internal/ring"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// servedPerRound bounds the QPs that send between two looks at the link.
const servedPerRound = 4

// schedule holds the QPs that want a turn: now, in the order of asking, at a
// deadline, or when the link has room. One timer serves them all. A deadline only
// ever moves earlier here, which keeps the data path off the lock: a QP whose
// deadline is now later is served with nothing to do, and enters the new one.
type schedule struct {
	wake func()
	// due is 0 if nothing is scheduled, 1 if a QP may be ready now, and otherwise when to look next.
	due atomic.Int64
	// polled is set while a poller will find a ready QP without being woken.
	polled atomic.Bool

	// serving is the queue for the link, if any, in which next found its QP. It is
	// guarded by Device.rx.
	serving *heldQueue

	mu        sync.Mutex
	ready     ring.Ring[*QP]
	timed     deadlines
	held      [2]heldQueue // for the loop and for the wire
	alarm     chans.Alarm
	timerAt   transport.Time // 0 if the timer is not running
	stopped   bool
	lastQueue int
}

// schedEntry is a QP's place in the schedule, guarded by schedule.mu.
type schedEntry struct {
	ready bool
	held  [2]bool
	index int // in the heap, counting from 1; 0 if not there
	// at is the deadline in the heap, or 0. It may be read without the lock.
	at atomic.Int64
}

// soon gives qp a turn after the others that are waiting.
func (s *schedule) soon(qp *QP) {
	s.mu.Lock()
	first := s.ready.Len() == 0
	if !qp.sched.ready {
		qp.sched.ready = true
		*s.ready.Push() = qp
		s.due.Store(1)
	}
	s.mu.Unlock()
	if first && !s.polled.Load() {
		s.wake()
	}
}

// by gives qp a turn no later than the deadline.
func (s *schedule) by(qp *QP, deadline, now transport.Time) {
	e := &qp.sched
	if at := e.at.Load(); deadline == 0 || at != 0 && at <= int64(deadline) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	e.at.Store(int64(deadline))
	if e.index == 0 {
		heap.Push(&s.timed, qp)
	} else {
		heap.Fix(&s.timed, e.index-1)
	}
	s.armLocked(now)
}

// forget drops qp's deadline.
func (s *schedule) forget(qp *QP) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if qp.sched.index != 0 {
		heap.Remove(&s.timed, qp.sched.index-1)
	}
}

// next returns a QP whose turn it is, or nil.
func (s *schedule) next(now transport.Time) (qp *QP) {
	if due := s.due.Load(); due == 0 || due > 1 && due > int64(now) {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.armLocked(now)
	if len(s.timed) > 0 && s.timed.at(0) <= now {
		qp = s.timed[0]
		heap.Pop(&s.timed)
		return qp
	}
	// The three queues take turns.
	for range len(s.held) + 1 {
		s.lastQueue = (s.lastQueue + 1) % (len(s.held) + 1)
		switch i := s.lastQueue; {
		case i < len(s.held):
			if h := &s.held[i]; h.length.Load() > 0 && h.retryAt <= now {
				s.serving = h
				qps := h.ringLocked()
				return *qps.At(qps.Head())
			}
		case s.ready.Len() > 0:
			slot := s.ready.Pop()
			qp, *slot = *slot, nil
			qp.sched.ready = false
			return qp
		}
	}
	return nil
}

// armLocked brings due and the timer up to date.
func (s *schedule) armLocked(now transport.Time) {
	var first transport.Time
	if len(s.timed) > 0 {
		first = s.timed.at(0)
	}
	ready := s.ready.Len() > 0
	for i := range s.held {
		switch h := &s.held[i]; {
		case h.length.Load() == 0:
		case h.retryAt <= now:
			ready = true
		case first == 0 || h.retryAt < first:
			first = h.retryAt
		}
	}
	if ready {
		s.due.Store(1)
	} else {
		s.due.Store(int64(first))
	}
	if first == 0 || s.stopped || s.timerAt != 0 && s.timerAt <= first {
		return
	}
	s.timerAt = first
	s.alarm.Set(first - now)
}

// fire has the device's goroutine call next, which starts the timer again.
func (s *schedule) fire() {
	s.mu.Lock()
	s.timerAt = 0
	s.due.Store(1)
	s.mu.Unlock()
	s.wake()
}

func (s *schedule) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
	s.alarm.Stop()
}

// deadlines is a [heap.Interface] of QPs, the earliest deadline first.
type deadlines []*QP

func (h deadlines) at(i int) transport.Time { return transport.Time(h[i].sched.at.Load()) }

func (h deadlines) Len() int           { return len(h) }
func (h deadlines) Less(i, j int) bool { return h.at(i) < h.at(j) }

func (h deadlines) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].sched.index, h[j].sched.index = i+1, j+1
}

func (h *deadlines) Push(x any) {
	qp, _ := x.(*QP)
	*h = append(*h, qp)
	qp.sched.index = len(*h)
}

func (h *deadlines) Pop() any {
	last := len(*h) - 1
	qp := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	qp.sched.index = 0
	qp.sched.at.Store(0)
	return qp
}
