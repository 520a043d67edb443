package daemon

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// logBacklog is how many records wait for a slow reader.
	logBacklog = 1024
	// logGrace is how long Close waits for it to take the rest.
	logGrace = 200 * time.Millisecond
)

// queuedHandler never waits for the log's reader, since the data path and the
// control socket log too.
type queuedHandler struct {
	slog.Handler
	*logQueue
}

type logQueue struct {
	records chan queuedRecord
	lost    atomic.Uint64
	closed  chan struct{}
	writing sync.WaitGroup
}

type queuedRecord struct {
	slog.Record
	to slog.Handler
}

func queueRecords(h slog.Handler) queuedHandler {
	return queuedHandler{h, &logQueue{records: make(chan queuedRecord, logBacklog), closed: make(chan struct{})}}
}

func (h queuedHandler) Handle(_ context.Context, r slog.Record) error {
	select {
	case h.records <- queuedRecord{r.Clone(), h.Handler}:
	default:
		h.lost.Add(1)
	}
	return nil
}

// start begins to write the records. Of a daemon that failed to start it writes
// only those for debugging, so that the reason stands alone.
func (h queuedHandler) start(failed bool) {
	write := func(r queuedRecord) {
		if !failed || r.Level <= slog.LevelDebug {
			_ = r.to.Handle(context.Background(), r.Record) // slog ignores the error too.
		}
		if n := h.lost.Swap(0); n > 0 {
			slog.New(h.Handler).Warn("the log is read too slowly, so records are missing from it", "lost", n)
		}
	}
	h.writing.Go(func() {
		for {
			select {
			case r := <-h.records:
				write(r)
			case <-h.closed:
				for range len(h.records) {
					write(<-h.records)
				}
				return
			}
		}
	})
}

func (q *logQueue) close() {
	close(q.closed)
	finishes(q.writing.Wait, logGrace)
}

func (h queuedHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return queuedHandler{h.Handler.WithAttrs(attrs), h.logQueue}
}

func (h queuedHandler) WithGroup(name string) slog.Handler {
	return queuedHandler{h.Handler.WithGroup(name), h.logQueue}
}
