package spin

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestSlowYieldsPauseSpinning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		epoch = time.Now()
		for yield, want := range map[time.Duration]time.Duration{
			time.Millisecond: 0, 3 * time.Millisecond: 96 * time.Millisecond, time.Second: maxPause,
		} {
			var b Budget
			slow := func() { b.timeYield(func() { time.Sleep(yield) }) }
			for range 10 {
				if slow(); !b.Allows(0) {
					t.Fatalf("a rare yield of %v paused spinning", yield)
				}
				for range slowWeight {
					b.timeYield(func() {})
				}
			}
			for range slowYields {
				slow()
			}
			start := time.Now()
			for !b.Allows(0) {
				time.Sleep(time.Millisecond)
			}
			if got := time.Since(start); got != want {
				t.Errorf("yields of %v paused spinning for %v, want %v", yield, got, want)
			}
		}
	})
}
