package backlog

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyAFastQueueIsAskedAgainSoon(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var queued int64
		l := Limit{Queued: func() int64 { return queued }}
		fill := func() {
			for room := l.Room(); room > 0; room = l.Room() {
				l.Add(room)
				queued += int64(room)
			}
		}
		for range 10 { // up to Max
			fill()
			time.Sleep(Retry)
			queued = 0
		}
		for _, c := range []struct {
			perMicrosecond int64
			want           time.Duration
		}{{4000, quickRetry}, {100, Retry}, {4000, quickRetry}} {
			for range 2 {
				fill()
				wait := l.RetryAfter()
				time.Sleep(wait)
				queued = max(queued-c.perMicrosecond*wait.Microseconds(), 0)
			}
			if fill(); l.RetryAfter() != c.want {
				t.Errorf("at %d bytes a microsecond the wait is %v, want %v", c.perMicrosecond, l.RetryAfter(), c.want)
			}
		}
	})
}
