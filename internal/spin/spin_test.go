package spin

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestSlowYieldPausesSpinning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		epoch = time.Now()
		for yield, want := range map[time.Duration]time.Duration{
			time.Millisecond: 0, 3 * time.Millisecond: 96 * time.Millisecond, time.Second: maxPause,
		} {
			var b Budget
			b.timeYield(func() { time.Sleep(yield) })
			start := time.Now()
			for !b.Allows(0) {
				time.Sleep(time.Millisecond)
			}
			if got := time.Since(start); got != want {
				t.Errorf("a yield of %v paused spinning for %v, want %v", yield, got, want)
			}
		}
	})
}
