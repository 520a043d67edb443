package rxe

import (
	"cmp"
	"fmt"
	"sync"

	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/trace"
)

// SRQConfig configures an [SRQ]. The zero value is a good default.
type SRQConfig struct {
	// Depth is how many receives the queue holds. The default is 256.
	Depth int
	// RecvSource is asked for receives when the queue is empty.
	RecvSource RecvSource
}

// SRQ is a receive queue that several QPs share. [PD.CreateSRQ] makes one. It is
// safe for concurrent use.
//
// A QP takes a receive with the first packet of a message, so it must go through
// [QP.Drain] before it is closed, or that receive is lost.
type SRQ struct {
	obj object
	pd  *PD

	mu     sync.Mutex
	recvs  recvQueue
	limit  int
	closed bool
	// short is set when a QP has discarded a buffer, until the trace has been told
	// that the queue is still in use. left counts the receives that were posted before.
	short bool
	left  int
}

// SRQInfo is a snapshot of an [SRQ].
type SRQInfo struct {
	Depth int
	// Limit is 0 unless the queue is armed.
	Limit int
	// Posted is the number of receives that no QP has taken.
	Posted int
}

// CreateSRQ makes a shared receive queue, whose buffers are in pd's regions.
func (pd *PD) CreateSRQ(cfg SRQConfig) (*SRQ, error) {
	if err := checkDepth("Depth", cfg.Depth); err != nil {
		return nil, err
	}
	s := &SRQ{pd: pd, recvs: recvQueue{depth: cmp.Or(cfg.Depth, defaultDepth), source: cfg.RecvSource}}
	if err := pd.Device().adopt(&s.obj, trace.KindSRQ, s, &pd.obj); err != nil {
		return nil, err
	}
	return s, nil
}

// PostRecv queues places for incoming messages. The error, if any, is a [*PostError].
func (s *SRQ) PostRecv(wrs ...RecvWR) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return &PostError{Err: closedError("the SRQ")}
	}
	s.refilledLocked()
	return s.recvs.post(wrs)
}

// lose notes that a QP has discarded a buffer that it had taken.
func (s *SRQ) lose() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.short, s.left = true, s.recvs.len()
}

func (s *SRQ) refilledLocked() {
	if s.short {
		s.short = false
		s.obj.traceCall(trace.Event{Name: trace.SRQShort})
	}
}

// Arm asks for one [EventSRQLimitReached], when a QP takes a receive and fewer
// than limit are left. A limit of 0 disarms the queue.
func (s *SRQ) Arm(limit int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return closedError("the SRQ")
	case limit < 0 || limit > s.recvs.depth:
		return invalid(fmt.Errorf("limit is %d, and must be between 0 and the depth, %d", limit, s.recvs.depth))
	}
	s.limit = limit
	return nil
}

// Resize changes the depth, to no less than the limit and the receives posted.
func (s *SRQ) Resize(depth int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch least := max(s.recvs.len(), s.limit, 1); {
	case s.closed:
		return closedError("the SRQ")
	case depth < least || depth > MaxDepth:
		return invalid(fmt.Errorf("depth is %d, and must be between %d and %d", depth, least, MaxDepth))
	}
	s.recvs.depth = depth
	return nil
}

// Query returns the queue's state.
func (s *SRQ) Query() (SRQInfo, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return SRQInfo{}, closedError("the SRQ")
	}
	return SRQInfo{Depth: s.recvs.depth, Limit: s.limit, Posted: s.recvs.len()}, nil
}

// Close frees the queue and discards its receives. It fails with [ErrBusy] while
// a QP uses it.
func (s *SRQ) Close() error {
	first, err := s.obj.release()
	if first {
		s.mu.Lock()
		s.closed, s.recvs = true, recvQueue{}
		s.mu.Unlock()
		s.obj.traceCall(trace.Event{Name: trace.ObjectDestroy})
	}
	return err
}

func (s *SRQ) take(r *transport.Recv) bool {
	s.mu.Lock()
	ok := s.recvs.take(r)
	if ok && s.short {
		// Posts to a RecvSource show only in its length.
		if s.left--; s.recvs.len() > s.left {
			s.refilledLocked()
		}
	}
	low := ok && s.limit > 0 && s.recvs.len() < s.limit
	if low {
		s.limit = 0
	}
	s.mu.Unlock()
	if low {
		s.obj.dev.raise(Event{Type: EventSRQLimitReached, SRQ: s})
	}
	return ok
}
