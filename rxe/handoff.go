package rxe

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/spin"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

const (
	// A device is streaming after streamRounds of work with no gap of streamGap.
	streamRounds = 32
	streamGap    = 200 * time.Microsecond
	// maxPause bounds the delay when a waiter takes its completion and never returns.
	maxPause = time.Millisecond
)

// pollHandoff decides who works while a device is streaming. If its own goroutine and a
// program's take turns, they wake each other for every completion and keep two
// processors busy with the work of one. So a goroutine that waits for a completion
// takes over, and the device's pauses until that one goes to sleep.
type pollHandoff struct {
	waiters   atomic.Int32 // goroutines that are awake in CQ.Wait
	streaming atomic.Bool
	handBack  signal
	// filledAt is when a QP last filled a batch. A post can do that for longer than streamGap.
	filledAt atomic.Int64
	polling  spin.Loop // the callers of CQ.Poll

	// Guarded by Device.rx.
	rounds   int
	lastBusy transport.Time

	timer *time.Timer // used by the device's goroutine
}

// note follows a round that ran from start to end, and had work if they differ.
func (r *pollHandoff) note(start, end transport.Time) {
	if start-max(r.lastBusy, transport.Time(r.filledAt.Load())) > streamGap {
		r.rounds = 0
	}
	if end != start {
		r.rounds, r.lastBusy = min(r.rounds+1, streamRounds), end
	}
	if streaming := r.rounds == streamRounds; streaming != r.streaming.Load() {
		r.streaming.Store(streaming)
	}
}

// takesOver reports whether a waiter should queue for Device.rx. One of several
// should not, as its completion would then wait for the others' work.
func (r *pollHandoff) takesOver() bool { return r.streaming.Load() && r.waiters.Load() == 1 }

// pause stops the device's goroutine if a waiter is doing its work, and reports whether it did.
func (r *pollHandoff) pause(ctx context.Context) bool {
	if r.handBack.set(false); !r.streaming.Load() || r.waiters.Load() == 0 {
		return false
	}
	if r.timer == nil {
		r.timer = time.NewTimer(maxPause)
	}
	r.timer.Reset(maxPause)
	defer r.timer.Stop()
	select {
	case <-r.handBack:
	case <-r.timer.C:
	case <-ctx.Done():
	}
	return true
}

// sleep marks a waiter as asleep, until it calls waiters.Add(1).
func (r *pollHandoff) sleep() {
	r.waiters.Add(-1)
	r.handBack.set(true)
}
