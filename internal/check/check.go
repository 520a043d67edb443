// Package check finds lifecycle mistakes in the trace events of a running program.
//
// An error is harm that happened, and a correct program has none. A warning is
// a risk that ordinary programs take, most of all as they exit.
package check

import (
	"slices"
	"sync"

	"github.com/gorxe/gorxe/internal/callstack"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Checker collects findings. The zero value is ready, and its methods may be
// called concurrently. It must see objects being made to say where they were.
//
// Its memory is that of the objects that are open, plus a bounded history.
type Checker struct {
	// Suppressions are tried before the built-in ones. They must not change once events come.
	Suppressions []Suppression

	mu     sync.Mutex
	direct scope // of the events that come through Record
	result Result
}

var _ trace.Recorder = (*Checker)(nil)

// Record checks one event. All events must be of one tracer, which any number
// of devices may share. For several tracers, use [Checker.NewRecorder].
func (c *Checker) Record(e trace.Event) { c.check(&c.direct, &e, nil) }

// RecordCall is Record for an event that a call of another process has caused, if call is not nil.
func (c *Checker) RecordCall(e trace.Event, call *callstack.Call) { c.check(&c.direct, &e, call) }

// NewRecorder returns a recorder for one more tracer, whose objects are told apart
// from those of the others.
func (c *Checker) NewRecorder() trace.Recorder {
	s := new(scope)
	return trace.RecorderFunc(func(e trace.Event) { c.check(s, &e, nil) })
}

func (c *Checker) check(s *scope, e *trace.Event, call *callstack.Call) {
	step := steps[e.Name]
	if step == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.open == nil {
		s.add, s.open = c.addLocked, map[trace.Object]*object{}
	}
	s.event, s.call = *e, call
	step(s, &s.event)
}

func (c *Checker) addLocked(f Finding) {
	for _, list := range [][]Suppression{c.Suppressions, builtIn} {
		if i := slices.IndexFunc(list, func(s Suppression) bool { return s.excuses(&f) }); i >= 0 {
			c.result.suppress(Suppressed{list[i].Source, list[i].Text, 1})
			return
		}
	}
	if f.Count = 1; f.Severity == Error {
		c.result.Errors++
	} else {
		c.result.Warnings++
	}
	c.result.list(f)
}

// Result returns what has been found so far.
func (c *Checker) Result() (r Result) {
	for _, s := range c.Suppressions {
		r.suppress(Suppressed{Source: s.Source, Text: s.Text})
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	r.Add("", c.result)
	return r
}

// Findings returns those of [Checker.Result].
func (c *Checker) Findings() []Finding { return c.Result().Findings }
