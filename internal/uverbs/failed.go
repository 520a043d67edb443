package uverbs

import (
	"context"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

// Posting a receive makes no system call, so the rings of QPs in the error state are
// searched for ones to flush: often at first, as a program drains a QP right after it
// fails. Then the pause grows with their number, so that their cost does not.
const (
	recentPause = 500 * time.Microsecond
	recentFor   = 50 * time.Millisecond
	quietPause  = 100 * time.Millisecond
	pausePerQP  = 100 * time.Microsecond
)

// failedQPs are a session's QPs that are, or may be, in the error state.
type failedQPs struct {
	added chan struct{}

	mu       sync.Mutex
	suspects map[*queuePair]struct{}  // those whose state is not known yet
	recent   map[*queuePair]time.Time // until when
	quiet    map[*queuePair]struct{}
}

func newFailedQPs() *failedQPs {
	return &failedQPs{
		added:    make(chan struct{}, 1),
		suspects: map[*queuePair]struct{}{}, recent: map[*queuePair]time.Time{}, quiet: map[*queuePair]struct{}{},
	}
}

// suspect notes that a QP may have failed.
func (f *failedQPs) suspect(q *queuePair) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.suspects[q] = struct{}{}
	chans.Signal(f.added)
}

func (f *failedQPs) clear(q *queuePair) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.suspects, q)
	delete(f.recent, q)
	delete(f.quiet, q)
}

func (f *failedQPs) run(ctx context.Context) {
	var soon, later <-chan time.Time
	for {
		var due []*queuePair
		select {
		case <-ctx.Done():
			return
		case <-f.added:
		case <-soon:
			soon, due = nil, f.searchRecent()
		case <-later:
			later, due = nil, f.searchQuiet()
		}
		for _, q := range due {
			f.check(q)
		}
		f.mu.Lock()
		if soon == nil && len(f.suspects)+len(f.recent) > 0 {
			soon = time.After(recentPause)
		}
		if later == nil && len(f.quiet) > 0 {
			later = time.After(quietPause + time.Duration(len(f.quiet))*pausePerQP)
		}
		f.mu.Unlock()
	}
}

// searchRecent returns the suspects, and the recent QPs that have receives.
func (f *failedQPs) searchRecent() (due []*queuePair) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for q := range f.suspects {
		due = append(due, q)
	}
	now := time.Now()
	for q, until := range f.recent {
		if q.recvs.Len() > 0 {
			due = append(due, q)
		} else if now.After(until) {
			delete(f.recent, q)
			f.quiet[q] = struct{}{}
		}
	}
	return due
}

func (f *failedQPs) searchQuiet() (due []*queuePair) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for q := range f.quiet {
		if q.recvs.Len() > 0 {
			due = append(due, q)
		}
	}
	return due
}

func (f *failedQPs) check(q *queuePair) {
	q.c.mu.Lock()
	defer q.c.mu.Unlock()
	f.clear(q) // first, so that a failure from now on lists it again
	if q.sends != nil && q.flushLate() && q.recvs != nil {
		f.mu.Lock()
		f.recent[q] = time.Now().Add(recentFor)
		f.mu.Unlock()
	}
}

// flushLate reports whether a QP has failed, and if so flushes the receives that were posted since.
func (q *queuePair) flushLate() (failed bool) {
	switch info, err := q.engine.Query(); {
	case err != nil:
		q.acceptSends()
		q.flushAlone()
	case info.State != rxe.StateError:
		return false
	default:
		q.acceptSends()
		if q.recvs != nil {
			_ = q.engine.PostRecv()
		}
	}
	return true
}

// flushAlone flushes both rings in place of the engine, whose device was closed.
func (q *queuePair) flushAlone() {
	flushed := rxe.WC{Status: rxe.StatusFlushed, QP: q.engine}
	q.nextSend = q.sends.Producer()
	for range q.sends.Between(q.oldest.Load(), q.nextSend) {
		flushed.ID = abi.WRID(q.sends.Slot(q.oldest.Load()))
		q.sendCQ.Complete(flushed)
	}
	if q.recvs == nil {
		return
	}
	q.recvs.rewind()
	var wr rxe.RecvWR
	for n := q.recvs.Len(); n > 0 && q.recvs.Take(&wr); n-- {
		flushed.ID, flushed.Op, wr.SGL = wr.ID, rxe.WCRecv, nil
		q.recvCQ.Complete(flushed)
	}
}
