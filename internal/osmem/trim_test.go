package osmem

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestTrimsAreFewAndNoneIsMissed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const ms = time.Millisecond
		asked, trims, start := make(chan struct{}, 1), make(chan time.Duration, 9), time.Now()
		go run(t.Context(), asked, func() {
			trims <- time.Since(start)
			time.Sleep(100 * ms)
		})
		// Two together, one during their trim, and one much later.
		for _, at := range []time.Duration{0, 500 * ms, 1050 * ms, 60000 * ms} {
			time.Sleep(at - time.Since(start))
			asked <- struct{}{}
		}
		time.Sleep(time.Hour)
		var got []time.Duration
		for len(trims) > 0 {
			got = append(got, <-trims)
		}
		if want := []time.Duration{1000 * ms, 4100 * ms, 61000 * ms}; !slices.Equal(got, want) {
			t.Errorf("trims at %v, want %v", got, want)
		}
	})
}
