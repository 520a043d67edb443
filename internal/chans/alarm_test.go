package chans_test

import (
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
)

func TestAlarmRingsForItsLastSetting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, rings := time.Now(), make(chan time.Duration, 4)
		a := chans.Alarm{Ring: func() { rings <- time.Since(start) }}
		a.Set(time.Second)
		a.Set(-time.Second)
		time.Sleep(2 * time.Second)
		a.Set(time.Second)
		a.Set(2 * time.Second)
		time.Sleep(3 * time.Second)
		a.Set(time.Second)
		a.Stop()
		time.Sleep(time.Hour)
		if got := []time.Duration{<-rings, <-rings}; len(rings) > 0 || !slices.Equal(got, []time.Duration{0, 4 * time.Second}) {
			t.Errorf("it rang at %v and %d more times, want 0s and 4s", got, len(rings))
		}
	})
}

// With plain timers, this crashes the race detector.
func TestTimesThatHavePassedInManyGoroutines(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		var all sync.WaitGroup
		for range 4 {
			all.Go(func() {
				rang := make(chan struct{}, 1)
				a := chans.Alarm{Ring: func() { chans.Signal(rang) }}
				for range 10000 {
					a.Set(0)
					<-rang
					chans.Within(rang, 0)
				}
			})
		}
		if all.Wait(); !time.Now().Equal(start) {
			t.Errorf("%v passed", time.Since(start))
		}
	})
}
