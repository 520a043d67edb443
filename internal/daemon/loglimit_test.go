package daemon

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestLogRateLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		log := slog.New(limitRate(slog.NewTextHandler(&out, nil)))
		for i := range 1000 {
			log.With("client", i).Warn("flood")
		}
		log.Warn("rare")
		time.Sleep(logInterval)
		log.Warn("flood")
		log.Warn("flood")
		for text, want := range map[string]int{"msg=flood": logBurst + 1, "msg=rare": 1, "suppressed=980": 1} {
			if got := strings.Count(out.String(), text); got != want {
				t.Errorf("%q occurs %d times, want %d", text, got, want)
			}
		}
	})
}
