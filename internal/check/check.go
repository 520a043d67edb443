// Package check finds lifecycle mistakes in the trace events of a running program.
//
// An error is harm that happened, and a correct program has none. A warning is
// a risk that ordinary programs take, most of all as they exit.
package check

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/rxe/trace"
)

// maxFindings bounds the distinct errors, and apart from them the distinct warnings.
const maxFindings = 256

// Checker collects findings. The zero value is ready, and its methods may be
// called concurrently. It must see objects being made to say where they were.
//
// Its memory is that of the objects that are open, plus a bounded history.
type Checker struct {
	mu       sync.Mutex
	direct   scope // of the events that come through Record
	findings map[group]*tally
	distinct map[Severity]int
	total    map[Severity]int
}

// group is what findings have in common when they repeat one mistake.
type group struct {
	rule     Rule
	severity Severity
	kind     trace.Kind
	site     string
}

type tally struct {
	Finding
	order int
}

var _ trace.Recorder = (*Checker)(nil)

// Record checks one event. All events must be of one tracer, which any number
// of devices may share. For several tracers, use [Checker.NewRecorder].
func (c *Checker) Record(e trace.Event) { c.check(&c.direct, &e) }

// NewRecorder returns a recorder for one more tracer, whose objects are told apart
// from those of the others.
func (c *Checker) NewRecorder() trace.Recorder {
	s := new(scope)
	return trace.RecorderFunc(func(e trace.Event) { c.check(s, &e) })
}

// Watch attaches a new recorder to t, until stop is called.
func (c *Checker) Watch(t *trace.Tracer) (stop func()) { return t.Attach(c.NewRecorder()) }

func (c *Checker) check(s *scope, e *trace.Event) {
	step := steps[e.Name]
	if step == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.open == nil {
		s.add, s.open = c.addLocked, map[trace.Object]*object{}
	}
	s.event = *e
	step(s, &s.event)
}

func (c *Checker) addLocked(f Finding) {
	if c.findings == nil {
		c.findings, c.distinct, c.total = map[group]*tally{}, map[Severity]int{}, map[Severity]int{}
	}
	c.total[f.Severity]++
	g := group{f.Rule, f.Severity, f.Object.Kind, f.Site}
	switch t := c.findings[g]; {
	case t != nil:
		t.Count++
	case c.distinct[f.Severity] < maxFindings:
		c.distinct[f.Severity]++
		f.Count = 1
		c.findings[g] = &tally{f, len(c.findings)}
	}
}

// Findings returns the errors and then the warnings, each in the order in which
// they first happened. Those of one rule about objects from one line of the
// program are one finding, with a count.
func (c *Checker) Findings() []Finding {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.findingsLocked()
}

func (c *Checker) findingsLocked() []Finding {
	list := make([]Finding, len(c.findings))
	for _, t := range c.findings {
		list[t.order] = t.Finding
	}
	slices.SortStableFunc(list, func(a, b Finding) int { return cmp.Compare(a.Severity, b.Severity) })
	return list
}

// Count returns how often anything of that severity has happened.
func (c *Checker) Count(s Severity) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.total[s]
}

// Report writes the findings and a line that counts them.
func (c *Checker) Report(w io.Writer) error {
	c.mu.Lock()
	findings, errs, warnings := c.findingsLocked(), c.total[Error], c.total[Warning]
	c.mu.Unlock()

	var b strings.Builder
	unlisted := errs + warnings
	for _, f := range findings {
		fmt.Fprintln(&b, f)
		unlisted -= f.Count
	}
	fmt.Fprintf(&b, "lifecycle check: %s, %s", plural.Count(errs, "error"), plural.Count(warnings, "warning"))
	if unlisted > 0 {
		fmt.Fprintf(&b, " (%d not listed)", unlisted)
	}
	_, err := fmt.Fprintln(w, b.String())
	return err
}
