package uverbs

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

// Posting a receive makes no system call, so the rings of QPs in the error
// state are searched for ones to flush: often at first, as a program drains a QP
// right after it fails, and then less so.
const (
	firstFlushCheck = 500 * time.Microsecond
	lastFlushCheck  = 50 * time.Millisecond
)

// failedQPs are a session's QPs that are, or may be, in the error state.
type failedQPs struct {
	added chan struct{}

	mu  sync.Mutex
	qps map[*queuePair]bool // true once the state is known
}

func (f *failedQPs) suspect(q *queuePair) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.qps[q] = false
	chans.Signal(f.added)
}

func (f *failedQPs) clear(q *queuePair) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.qps, q)
}

func (f *failedQPs) run(ctx context.Context) {
	var due <-chan time.Time
	for wait := firstFlushCheck; ; {
		select {
		case <-ctx.Done():
			return
		case <-f.added:
			if due == nil || wait > firstFlushCheck {
				wait, due = firstFlushCheck, time.After(firstFlushCheck)
			}
			continue
		case <-due:
		}
		f.mu.Lock()
		qps := slices.Collect(maps.Keys(f.qps))
		f.mu.Unlock()
		for _, q := range qps {
			f.check(q)
		}
		wait, due = min(2*wait, lastFlushCheck), nil
		if len(qps) > 0 {
			due = time.After(wait)
		}
	}
}

func (f *failedQPs) check(q *queuePair) {
	q.c.mu.Lock()
	defer q.c.mu.Unlock()
	f.mu.Lock()
	known, listed := f.qps[q]
	if !known { // first, so that a failure from now on lists it again
		delete(f.qps, q)
	}
	f.mu.Unlock()
	if !listed || known && (q.recvs == nil || q.recvs.Len() == 0) {
		return
	}
	if q.flushLate() && q.recvs != nil {
		f.mu.Lock()
		f.qps[q] = true
		f.mu.Unlock()
	}
}

// flushLate flushes the receives that were posted to a QP after it failed, and
// reports whether it has.
func (q *queuePair) flushLate() (failed bool) {
	switch info, err := q.engine.Query(); {
	case err != nil:
		q.flushAlone()
	case info.State != rxe.StateError:
		return false
	case q.recvs != nil:
		_ = q.engine.PostRecv()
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
