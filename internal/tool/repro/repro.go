// Package repro reproduces teardown and link-down incidents from the history of
// Linux's RDMA stack.
//
// Each scenario is an ordinary program on packages rxe and cm, plus at most one
// quirk and some fault rules. One goroutine plays both hosts and waits for each
// step before the next, so a race comes out the same way on any machine. The
// program decides from what it observed whether the symptom appeared.
package repro

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// runLimit ends a run in which something never happens. The slowest takes 5.2 s.
const runLimit = time.Minute

// Scenario is one incident.
type Scenario struct {
	Name string `json:"name"`
	// Origin says where and when it was reported.
	Origin  string `json:"origin"`
	Summary string `json:"summary"`
	Cause   string `json:"cause"`
	Fix     string `json:"fix"`
	// Inferred names the steps that the report does not contain.
	Inferred string `json:"inferred"`

	// affected and peer name the two hosts.
	affected, peer string
	// quirk is on in the affected host's device, unless the variant is Fixed.
	quirk     rxe.Quirks
	lowestQPN bool
	// control marks a scenario whose point is that the symptom does not appear.
	control bool
	// everyCMEvent puts all of the affected host's CM events in the ladder.
	everyCMEvent bool
	program      func(*stage) outcome
}

// outcome is what a scenario's program saw.
type outcome struct {
	symptom  bool
	observed string
}

// Scenarios returns every scenario.
func Scenarios() []Scenario {
	return []Scenario{
		linkDownHang(), ifdown(), rejectNoDrain(), undrainedSendQueue(), srqLeak(), rejectAfterDestroyQP(), timewaitStale(),
	}
}

// Find returns the scenario of that name, in any letter case.
func Find(name string) (Scenario, error) {
	var names []string
	for _, s := range Scenarios() {
		if strings.EqualFold(s.Name, strings.TrimSpace(name)) {
			return s, nil
		}
		names = append(names, s.Name)
	}
	return Scenario{}, fmt.Errorf("there is no scenario %q: choose from %s", name, strings.Join(names, ", "))
}

// Variant says whether a scenario runs with its fault or with the fix.
type Variant string

// The variants.
const (
	Reported Variant = "reported"
	Fixed    Variant = "fixed"
)

// Result is what happened in one run.
type Result struct {
	Name    string      `json:"name"`
	Variant Variant     `json:"variant"`
	Lab     fabric.Kind `json:"lab"`

	SymptomSeen bool `json:"symptom_seen"`
	// AsExpected means that the program ran to its end, that the symptom appeared
	// only where it was reported, and that without it the checker found no error.
	AsExpected bool   `json:"as_expected"`
	Observed   string `json:"observed"`
	// Error says why the program did not reach its end.
	Error string `json:"error,omitzero"`

	// Events names the events of Trace that are the CM's or that show the harm.
	Events []trace.Name `json:"events"`
	// Trace is every event of the affected host from the start of the incident to its end.
	Trace []trace.Event `json:"-"`
	// Findings are the lifecycle checker's, on the affected host.
	Findings []check.Finding `json:"findings"`

	scenario Scenario
	stage    *stage
	duration time.Duration
}

// Run runs the scenario on two new hosts. Runs are independent, and may be concurrent.
func (s Scenario) Run(ctx context.Context, variant Variant, lab fabric.Kind) *Result {
	ctx, cancel := context.WithTimeoutCause(ctx, runLimit, fmt.Errorf("it did not happen within %v", runLimit))
	defer cancel()
	st := &stage{ctx: ctx, fixed: variant == Fixed, timeline: timeline.New(1 << 16), labels: map[netip.AddrPort]string{}}
	started := time.Now()
	out, err := st.play(s, lab)

	r := &Result{
		Name: s.Name, Variant: variant, Lab: lab, SymptomSeen: out.symptom, Observed: out.observed,
		Events: []trace.Name{}, Findings: append([]check.Finding{}, st.findings...),
		scenario: s, stage: st, duration: time.Since(started),
	}
	for _, e := range st.timeline.Entries() {
		if e.Event != nil && e.Host == s.affected {
			r.Trace = append(r.Trace, *e.Event)
		}
	}
	for _, e := range r.Trace {
		if e.Name.IsCM() || showsHarm(e) {
			r.Events = append(r.Events, e.Name)
		}
	}
	if err != nil {
		r.Error = err.Error()
	}
	harmed := slices.ContainsFunc(r.Findings, isError)
	r.AsExpected = err == nil && r.SymptomSeen == (variant == Reported && !s.control) && (r.SymptomSeen || !harmed)
	return r
}

func isError(f check.Finding) bool { return f.Severity == check.Error }

func showsHarm(e trace.Event) bool {
	return e.Name == trace.WCAfterDestroy || e.Name == trace.ModifyAfterDestroy || e.Name == trace.SRQShort
}

// RunAll runs each of the variants of each scenario, all at once, since they
// spend their time on protocol timers. The results are in that order.
func RunAll(ctx context.Context, scenarios []Scenario, variants []Variant, lab fabric.Kind) []*Result {
	results := make([]*Result, len(scenarios)*len(variants))
	var runs sync.WaitGroup
	for i := range results {
		runs.Go(func() { results[i] = scenarios[i/len(variants)].Run(ctx, variants[i%len(variants)], lab) })
	}
	runs.Wait()
	return results
}
