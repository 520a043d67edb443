package chans

import "time"

// Alarm calls a function in a new goroutine when a time comes, which may have passed already.
// Its owner's lock guards it.
//
// A [time.Timer] would do, but for Go 1.26's race detector: in a synctest bubble, a timer that
// is set for zero or less runs on the caller's thread, and two of those at once crash it.
type Alarm struct {
	Ring  func()
	timer *time.Timer
}

// Set has the alarm ring after d, and not when it was set for before.
func (a *Alarm) Set(d time.Duration) {
	switch {
	case d <= 0:
		a.Stop()
		go a.Ring()
	case a.timer == nil:
		a.timer = time.AfterFunc(d, a.Ring)
	default:
		a.timer.Reset(d)
	}
}

// Stop keeps the alarm from ringing, unless its time has come.
func (a *Alarm) Stop() {
	if a.timer != nil {
		a.timer.Stop()
	}
}
