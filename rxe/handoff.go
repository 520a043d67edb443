package rxe

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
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
	waiters   atomic.Int32 // goroutines that are awake in await, and the poller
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
func (h *pollHandoff) note(start, end transport.Time) {
	if start-max(h.lastBusy, transport.Time(h.filledAt.Load())) > streamGap {
		h.rounds = 0
	}
	if end != start {
		h.rounds, h.lastBusy = min(h.rounds+1, streamRounds), end
	}
	if streaming := h.rounds == streamRounds; streaming != h.streaming.Load() {
		h.streaming.Store(streaming)
	}
}

// takesOver reports whether a waiter should queue for Device.rx. One of several
// should not, as its completion would then wait for the others' work.
func (h *pollHandoff) takesOver() bool { return h.streaming.Load() && h.waiters.Load() == 1 }

// pause stops the device's goroutine if a waiter is doing its work, and reports whether it did.
func (h *pollHandoff) pause(ctx context.Context) bool {
	if h.handBack.set(false); !h.streaming.Load() || h.waiters.Load() == 0 {
		return false
	}
	if h.timer == nil {
		h.timer = time.NewTimer(maxPause)
	}
	h.timer.Reset(maxPause)
	defer h.timer.Stop()
	select {
	case <-h.handBack:
	case <-h.timer.C:
	case <-ctx.Done():
	}
	return true
}

// leave ends a waiter's part in the work, and has the device's goroutine go on with it.
func (h *pollHandoff) leave() {
	h.waiters.Add(-1)
	h.handBack.set(true)
}

// await returns once it has taken a token from ready, or stop is closed. It does the
// device's work itself while there is any, and spins for a moment before it sleeps.
func (d *Device) await(ready, stop <-chan struct{}) {
	d.handoff.waiters.Add(1)
	for try := 0; !chans.Poll(ready) && !chans.Poll(stop); try++ {
		if d.help(true) {
			try = -1
		} else if d.spinner == nil || !d.spinner.Spin(try) {
			d.handoff.leave()
			select {
			case <-ready:
			case <-stop:
			}
			return
		}
	}
	d.handoff.waiters.Add(-1) // it will most likely be back, so the device's goroutine stays paused
}
