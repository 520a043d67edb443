// Package backlog keeps a queue whose rate is unknown to what leaves in a few milliseconds.
package backlog

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Retry is how long a sender that is held back waits before it asks again.
	Retry = time.Millisecond
	// Max is the most that a queue is allowed to hold.
	Max = 2 << 20

	least = 16 << 10
	// A queue that moves a byte in a nanosecond would run empty during a Retry.
	quickRetry = 50 * time.Microsecond
)

// Limit bounds the bytes in one queue. It doubles when the queue ran empty with a sender
// waiting or busy, and shrinks when the queue hardly moved. It is safe for concurrent use.
type Limit struct {
	// Queued returns the bytes that are in the queue now. Calls do not overlap.
	Queued func() int64

	// credit is what may be added before Queued is called again, which is once half
	// the limit has been used.
	credit, limit atomic.Int64
	quick         atomic.Bool // the queue moved fast while a sender last waited

	mu      sync.Mutex
	askedAt time.Time
	held    bool
	queued  int64 // at askedAt
}

// Add records bytes that were put in the queue.
func (l *Limit) Add(bytes int) { l.credit.Add(-int64(bytes)) }

// RetryAfter returns how long a sender that is held back should wait: less than [Retry]
// if the queue is fast.
func (l *Limit) RetryAfter() time.Duration {
	if l.quick.Load() {
		return quickRetry
	}
	return Retry
}

// Room returns how many bytes may be added now.
func (l *Limit) Room() int {
	if credit := l.credit.Load(); credit > l.limit.Load()/2 {
		return int(credit)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	now, queued, limit := time.Now(), l.Queued(), max(l.limit.Load(), least)
	waited := now.Sub(l.askedAt)
	if l.held {
		l.quick.Store(queued == 0 || l.queued-queued > waited.Nanoseconds())
	}
	switch {
	case queued == 0 && (l.held || waited < Retry):
		limit = min(2*limit, Max)
	case l.held && waited >= Retry && queued > limit*3/4:
		limit = max(limit*7/8, least)
	}
	l.askedAt, l.held, l.queued = now, queued >= limit, queued
	l.limit.Store(limit)
	l.credit.Store(limit - queued)
	return int(limit - queued)
}
