package rxe

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestDeviceRestsOnlyWhileAWaiterCarriesAStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, now := &relay{handBack: newSignal()}, time.Second
		work := func(rounds int) {
			for range rounds {
				r.note(now, now+time.Microsecond)
				now += streamGap
			}
		}
		expectRest := func(why string, want time.Duration) {
			t.Helper()
			start := time.Now()
			if rested := r.rest(t.Context()); time.Since(start) != want || rested != (want > 0) {
				t.Errorf("%s: rested for %v, want %v", why, time.Since(start), want)
			}
		}
		r.waiters.Add(1)
		work(streamRounds - 1)
		expectRest("before a stream", 0)
		work(1)
		expectRest("with a waiter that stays", maxRest)
		time.AfterFunc(time.Microsecond, r.sleep)
		expectRest("with a waiter that goes to sleep", time.Microsecond)
		expectRest("with no waiter", 0)

		if r.waiters.Add(2); r.takesOver() {
			t.Error("one of two waiters takes over")
		}
		r.note(now+streamGap, now+streamGap)
		expectRest("after a gap", 0)
	})
}
