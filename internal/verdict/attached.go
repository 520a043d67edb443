package verdict

import (
	"sync"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Attached follows the Go programs that attach to a daemon, whose engines are their own.
// It is safe for concurrent use.
type Attached struct {
	// Check says whether to check them, with these Suppressions.
	Check        bool
	Suppressions []check.Suppression
	// Timeline, if set, gets their events.
	Timeline *timeline.Timeline

	mu      sync.Mutex
	engines []*engine
}

// engine is one attached device.
type engine struct {
	owner  Owner
	record trace.RecorderFunc // nil without a timeline

	mu       sync.Mutex
	checker  check.Checker
	checking bool
	tally    Tally
}

// Follow returns what takes the events of a device that o has attached, each with the
// number that were lost before it.
func (a *Attached) Follow(o Owner) func(e trace.Event, lost uint64) {
	e := &engine{owner: o, checking: a.Check}
	e.checker.Suppressions, e.tally.Devices = a.Suppressions, 1
	if a.Timeline != nil {
		e.record = a.Timeline.NewRecorder(o.Host, timeline.ProcessName(o.Program, o.PID))
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.engines = append(a.engines, e)
	return e.take
}

// AddTo adds what the programs have done to sum, and reports whether there were any.
func (a *Attached) AddTo(sum *Tally) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, e := range a.engines {
		e.addTo(sum)
	}
	return len(a.engines) > 0
}

func (e *engine) take(event trace.Event, lost uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if lost > 0 && e.checking { // the checker would report what it has missed as mistakes
		e.checking = false
		e.tally.Unchecked = []string{e.owner.String() + " was checked only in part, since gorxe stalled and lost some of its events; run it again"}
	}
	if e.checking {
		e.checker.Record(event)
	}
	if e.record != nil {
		e.record(event)
	}
	switch {
	case event.Name == trace.QPState && event.RemoteQPN != 0:
		e.tally.Connect(End{event.QPN, event.RemoteQPN})
	case event.Name == trace.WCError:
		c := &Completion{
			Owner: e.owner, Time: event.Time, Device: event.Device, QPN: event.QPN, WRID: event.WRID,
			Status: event.Status, Cause: event.Detail, Flushed: event.Status == rxe.StatusFlushed.String(),
		}
		if c.Before(e.tally.FirstFailure) {
			e.tally.FirstFailure = c
		}
	}
}

func (e *engine) addTo(sum *Tally) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.tally.Result = e.checker.Result()
	sum.Add(e.owner.Host, e.tally)
}
