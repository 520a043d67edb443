package link

import (
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
)

const (
	// answerTime is how much longer a link keeps its answers for each of them, so that
	// many flows do not make it ask all the time.
	answerTime = time.Millisecond
	// maxAnswers bounds the flows that are remembered.
	maxAnswers = 1 << 16
)

// answers remembers what the host has said about flows, and forgets all of it at once.
type answers[T any] struct {
	// They count for least, or for answerTime each if that is longer, up to ten times least.
	least time.Duration

	mu     sync.RWMutex
	byFlow map[flow]T
	oldest time.Time
	alarm  chans.Alarm // runs while there are answers
}

// get also returns how many answers there are.
func (a *answers[T]) get(f flow) (answer T, known bool, count int) {
	a.mu.RLock()
	defer a.mu.RUnlock()
	answer, known = a.byFlow[f]
	return answer, known, len(a.byFlow)
}

func (a *answers[T]) remember(f flow, answer T) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.byFlow == nil || len(a.byFlow) == maxAnswers {
		a.byFlow, a.oldest = map[flow]T{}, time.Now()
		if a.alarm.Ring == nil {
			a.alarm.Ring = a.expire
		}
		a.alarm.Set(a.least)
	}
	a.byFlow[f] = answer
}

func (a *answers[T]) forget() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.byFlow = nil
	a.alarm.Stop()
}

func (a *answers[T]) expire() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if left := min(time.Duration(len(a.byFlow))*answerTime, 10*a.least) - time.Since(a.oldest); left > 0 {
		a.alarm.Set(left)
	} else {
		a.byFlow = nil
	}
}
