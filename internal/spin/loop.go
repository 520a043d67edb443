package spin

import (
	"runtime"
	"sync/atomic"
	"time"
)

// Polls that are less than loopGap apart are a busy loop.
const loopGap = 5 * time.Microsecond

// Source says who delivers what a poll looks for.
type Source uint8

// The sources.
const (
	// Goroutine is one of this process.
	Goroutine Source = iota
	// Process is another one on this machine.
	Process
	// Wire leads to a peer that most likely has a processor of its own.
	Wire
)

// Loop keeps callers that poll without pause from starving whoever they wait for. The
// zero value is ready, and safe for concurrent use.
type Loop struct {
	yields      Budget
	start, last atomic.Int64
}

// Idle follows a poll that found nothing, and offers the processor to others if that
// is part of a busy loop.
func (l *Loop) Idle(from Source) {
	switch t := now(); {
	case t-l.last.Load() > int64(loopGap):
		l.start.Store(t)
	case from == Goroutine:
		runtime.Gosched()
	case from == Wire && t-l.start.Load() < int64(Time): // a yield would triple the round trip
	case t >= l.yields.pausedUntil.Load():
		l.yields.Yield()
	}
	l.last.Store(now())
}

// Found follows a poll that found something.
func (l *Loop) Found() { l.start.Store(l.last.Load()) }
