package attach

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestAnEngineWaitsForAStalledDaemonOnlyOnceAndOnlyIfAsked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := reporter{to: NewChannel(nil)}
		for r.roomForEvent() {
			r.to.Send(Message{Op: OpEvent})
		}
		wait := func() time.Duration {
			start := time.Now()
			if r.roomForEvent() {
				t.Error("there is room in a full queue")
			}
			return time.Since(start)
		}
		unasked := wait()
		r.answer(&Message{Op: OpKeepEvents}, nil)
		if first, second := wait(), wait(); unasked != 0 || first != eventPatience || second != 0 {
			t.Errorf("it waits %v unasked, and then %v and %v", unasked, first, second)
		}
	})
}
