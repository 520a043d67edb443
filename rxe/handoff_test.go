package rxe

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestDevicePausesOnlyWhileAWaiterCarriesAStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, now := &pollHandoff{handBack: newSignal()}, time.Second
		work := func(rounds int) {
			for range rounds {
				r.note(now, now+time.Microsecond)
				now += streamGap
			}
		}
		expectPause := func(why string, want time.Duration) {
			t.Helper()
			start := time.Now()
			if rested := r.pause(t.Context()); time.Since(start) != want || rested != (want > 0) {
				t.Errorf("%s: rested for %v, want %v", why, time.Since(start), want)
			}
		}
		r.waiters.Add(1)
		work(streamRounds - 1)
		expectPause("before a stream", 0)
		work(1)
		expectPause("with a waiter that stays", maxPause)
		time.AfterFunc(time.Microsecond, r.leave)
		expectPause("with a waiter that goes to sleep", time.Microsecond)
		expectPause("with no waiter", 0)

		now += 10 * streamGap
		r.filledAt.Store(int64(now))
		if work(1); !r.streaming.Load() {
			t.Error("a long post counts as a gap")
		}
		if r.waiters.Add(2); r.takesOver() {
			t.Error("one of two waiters takes over")
		}
		r.note(now+streamGap, now+streamGap)
		expectPause("after a gap", 0)
	})
}
