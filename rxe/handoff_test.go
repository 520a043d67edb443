package rxe

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/rxe/link"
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

// spinningLink lets a test decide each Spin.
type spinningLink struct {
	link.Link
	spin func(try int) bool
}

func (l spinningLink) Spin(try int) bool { return l.spin(try) }

// A waiter that stayed counted would have the device's goroutine pause for nobody.
func TestWaitCountsAsAWaiterOnlyWhileItSpins(t *testing.T) {
	const completesAt, tries = 2, 5
	for _, completes := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			var d *Device
			var cq *CQ
			var waiters []int32
			d, _ = New(spinningLink{link.NewNetwork().AddHost("a"), func(try int) bool {
				if waiters = append(waiters, d.handoff.waiters.Load()); completes && try == completesAt {
					_ = cq.add(WC{QP: new(QP)})
				}
				return try+1 < tries
			}}, Config{})
			defer d.Close()
			cq, _ = d.CreateCQ(1)
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			n, err := cq.Wait(ctx, make([]WC, 1))
			wantN, wantErr, spins := 0, context.DeadlineExceeded, tries
			if completes {
				wantN, wantErr, spins = 1, nil, completesAt+1
			}
			if n != wantN || !errors.Is(err, wantErr) {
				t.Errorf("Wait returned %d and %v, want %d and %v", n, err, wantN, wantErr)
			}
			if left := d.handoff.waiters.Load(); left != 0 || !slices.Equal(waiters, slices.Repeat([]int32{1}, spins)) {
				t.Errorf("there were %v waiters at the spins and %d afterwards, want 1 at each of %d and then 0", waiters, left, spins)
			}
		})
	}
}
