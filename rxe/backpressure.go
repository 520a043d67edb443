package rxe

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/rxe/internal/ring"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

const (
	// All the QPs that wait for the link get a turn while it takes this many times
	// what it has room for, so that none of their peers waits long for an answer.
	roomsPerRound = 16
	// A link that takes nothing for maxHold is stuck. It then gets the packets
	// anyway, so that requests complete or time out.
	maxHold = time.Second
)

// heldQueue is the QPs that wait for room in the link. It is guarded by schedule.mu.
// The first keeps its place until the link has taken some of its packets.
type heldQueue struct {
	// RC QPs take turns with the others, whose number no window limits. A round of
	// those could outlast the retries of a peer that waits for an answer.
	qps       [2]ring.Ring[*QP]
	turn      int
	length    atomic.Int32 // may be read without the lock
	retryAt   transport.Time
	heldSince transport.Time
	refusing  atomic.Bool // the link has had no room since heldSince
}

// ringLocked returns the ring whose turn it is. The queue must not be empty.
func (h *heldQueue) ringLocked() *ring.Ring[*QP] {
	if h.qps[h.turn].Len() == 0 {
		h.turn = 1 - h.turn
	}
	return &h.qps[h.turn]
}

// LinkRoom returns how many bytes the QP may hand to the link now. If that is none,
// the QP gets a turn when there is room.
func (h *qpHost) LinkRoom(path *transport.Path) int {
	qp, d := (*QP)(h), h.dev
	if d.pacer == nil || qp.cfg.Type == GSI {
		return math.MaxInt32
	}
	s, header := &d.schedule, path.Addressed()
	queue := &s.held[0]
	if header.DstMAC != header.SrcMAC {
		queue = &s.held[1]
	}
	first, waiting := qp.burst.firstIn == queue, int(queue.length.Load())
	if waiting > 0 && !first {
		s.hold(qp, queue, 0, d.now())
		return 0
	}
	room, retry := d.pacer.Room(header)
	if room > 0 && queue.refusing.Load() {
		queue.refusing.Store(false)
	}
	if room <= 0 {
		now := d.now()
		if !s.isStuck(queue, now) {
			if s.hold(qp, queue, now+retry, now); first {
				qp.burst.firstIn = nil
			}
			return 0
		}
		room = math.MaxInt32
	}
	if first {
		qp.burst.firstIn = nil
		s.release(qp, queue)
	}
	return max(min(room, room/max(waiting/roomsPerRound, 1)), 1)
}

// isStuck records that the link has no room, and reports whether that has lasted too long.
func (s *schedule) isStuck(h *heldQueue, now transport.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !h.refusing.Swap(true) {
		h.heldSince = now
	}
	return now-h.heldSince >= maxHold
}

func (s *schedule) placeLocked(qp *QP, h *heldQueue) *bool {
	if h == &s.held[0] {
		return &qp.sched.held[0]
	}
	return &qp.sched.held[1]
}

// hold queues qp for the link, which is not asked again before retryAt.
func (s *schedule) hold(qp *QP, h *heldQueue, retryAt, now transport.Time) {
	s.mu.Lock()
	if queued := s.placeLocked(qp, h); !*queued {
		qps := &h.qps[0]
		if qp.cfg.Type != RC {
			qps = &h.qps[1]
		}
		*queued, *qps.Push() = true, qp
		h.length.Add(1)
	}
	h.retryAt = max(h.retryAt, retryAt)
	due := h.retryAt <= now && h.length.Load() == 1
	s.armLocked(now)
	s.mu.Unlock()
	if due {
		s.wake()
	}
}

// release takes qp, which is the first, out of the queue.
func (s *schedule) release(qp *QP, h *heldQueue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	*s.placeLocked(qp, h), *h.qps[h.turn].Pop() = false, nil
	h.turn = 1 - h.turn
	h.length.Add(-1)
}
