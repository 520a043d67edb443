// Package spin has gorxe's two rules for busy waiting. A [Budget] bounds the time that a reader
// polls before it sleeps. A [Loop] is for a program's own polling loop, which gorxe cannot end.
package spin

import (
	"sync/atomic"
	"time"
)

// The bounds of one spin.
const (
	Time     = 50 * time.Microsecond
	MaxTries = 512
)

const (
	// A yield to a thread that never sleeps lasts its whole time slice, whereas a reader
	// that sleeps is woken at once. So slowYields yields of more than slowYield stop all
	// spinning for pauseFactor times as long as the last, up to maxPause. slowWeight quick
	// ones make up for a slow one.
	slowYield   = time.Millisecond
	slowYields  = 3
	slowWeight  = 8
	pauseFactor = 32
	maxPause    = 250 * time.Millisecond
)

var epoch = time.Now()

func now() int64 { return int64(time.Since(epoch)) }

// Budget is shared by the readers of one source. They have one starting time, and
// MaxTries bounds each of them. The zero value is ready, and safe for concurrent use.
type Budget struct{ start, pausedUntil, slow atomic.Int64 }

// Allows reports whether a reader whose try has failed, counting from 0, may try again.
func (b *Budget) Allows(try int) bool {
	t := now()
	if try == 0 {
		b.start.Store(t)
	}
	return try < MaxTries && t-b.start.Load() <= int64(Time) && t >= b.pausedUntil.Load()
}

// Yield offers the processor to other threads between two tries.
func (b *Budget) Yield() { b.timeYield(Yield) }

func (b *Budget) timeYield(yield func()) {
	start := now()
	yield()
	switch end := now(); {
	case end-start <= int64(slowYield):
		if b.slow.Load() > 0 {
			b.slow.Add(-1)
		}
	case b.slow.Load() < slowWeight*(slowYields-1):
		b.slow.Add(slowWeight)
	default:
		b.pausedUntil.Store(end + min(pauseFactor*(end-start), int64(maxPause)))
	}
}
