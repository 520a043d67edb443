package lab

import (
	"sync"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/verdict"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// engine follows a device that a Go program has attached to a host. A gorxe exec does
// the same for its own.
type engine struct {
	lab    *Lab
	owner  verdict.Owner
	record trace.RecorderFunc // nil without a timeline

	mu       sync.Mutex
	checker  check.Checker
	checking bool
	tally    verdict.Tally
}

// follow returns what takes the events of a program that attaches to a host, or nil if
// they are not wanted.
func (l *Lab) follow(h *host, o attach.Owner) func(trace.Event, uint64) {
	p := &l.programs
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.running[o.PID] != nil || !l.cfg.tallies() {
		return nil
	}
	e := &engine{lab: l, owner: verdict.Owner{Host: h.Name, Program: o.Process, PID: o.PID}, checking: l.cfg.Check.On}
	e.checker.Suppressions, e.tally.Devices = l.cfg.Check.Suppressions, 1
	if t := l.cfg.Timeline; t != nil {
		e.record = t.NewRecorder(h.Name, timeline.ProcessName(o.Process, o.PID))
	}
	p.engines = append(p.engines, e)
	return e.take
}

func (e *engine) take(event trace.Event, lost uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if lost > 0 && e.checking { // the checker would report what it has missed as mistakes
		e.checking = false
		e.lab.note(e.owner.Host, timeline.KindStep, e.owner.Program+" is checked no further, since its events came faster than they were read")
	}
	if e.checking {
		e.checker.Record(event)
	}
	if e.record != nil {
		e.record(event)
	}
	switch {
	case event.Name == trace.QPState && event.RemoteQPN != 0:
		e.tally.Connect(verdict.End{event.QPN, event.RemoteQPN})
	case event.Name == trace.WCError:
		c := &verdict.Completion{
			Owner: e.owner, Time: event.Time, Device: event.Device, QPN: event.QPN, WRID: event.WRID,
			Status: event.Status, Cause: event.Detail, Flushed: event.Status == rxe.StatusFlushed.String(),
		}
		if c.Before(e.tally.FirstFailure) {
			e.tally.FirstFailure = c
		}
	}
}

func (e *engine) addTo(sum *verdict.Tally) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.tally.Result = e.checker.Result()
	sum.Add(e.owner.Host, e.tally)
}
