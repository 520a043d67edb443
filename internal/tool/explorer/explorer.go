// Package explorer is the search of package explore for any command. Each case runs in a
// lab of its own, and is judged by what becomes of the command and of its programs.
//
// Failures have one cause if they agree in the program and its signal, in the places where
// the processes sleep, in what is held after which event, in the checker's rule and its
// place, or in the exit statuses.
//
// A real peer may change its state once in the first run without faults, as when a kernel
// fills its pool of CQs, so a single case starts with such a run too. Packets for the QPs of
// earlier cases are ignored.
package explorer

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/internal/report"
)

// DefaultTimeout is enough for the CM to give up on a silent peer, which takes 74 s.
const DefaultTimeout = 90 * time.Second

// Config describes a search.
type Config struct {
	// Lab needs no Plan and no Timeline.
	Lab  lab.Config
	Args []string
	// Health is a shell's command that describes the peer on Lab.Interface, or "".
	Health string

	Faults []explore.Fault
	Sample explore.Sample
	Pairs  int
	// From, if it is set, names the case before which none runs.
	From string
	// Timeout limits a case, unless it is 0. With Stretch it grows by three times what the
	// run without faults has taken.
	Timeout time.Duration
	Stretch bool
	// Budget is the time after which no case starts, unless it is 0.
	Budget time.Duration
	// Jobs is how many cases run at once. With 0 it is as many as the machine and the command allow.
	Jobs int

	// Repeat returns the command line for one case.
	Repeat func(name string, timeout time.Duration) string
	// Notice takes remarks for the user, and Done each case when it is judged, with the
	// number of those that are known. They are called one at a time.
	Notice func(string)
	Done   func(c *report.Case, known int)
}

// Terminal is what a single case shares with the user.
type Terminal struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Pcap, if it is set, opens the file for each run's packets.
	Pcap func() (io.WriteCloser, error)
	// Lend is called before each run of the command, and its result when that has ended.
	Lend func() (ended func())
}

// Result is the cases that were judged, in the order of the search.
type Result struct {
	Cases []report.Case
	// Omitted counts those that From, the budget or an interruption has left out.
	Omitted int
	// Next is the first of those from Config.From on, unless that has two faults.
	Next string
}

// explorer is one search.
type explorer struct {
	Config
	// clean is the run without faults, once it has ended.
	clean *trial
	// peer is nil without Health. With it, one case runs at a time.
	peer *monitor
	// busy has a token for each case that is likely to need a processor.
	busy chan struct{}

	mu     sync.Mutex
	names  []string
	judged map[string]report.Case
	err    error
}

func newExplorer(cfg Config) *explorer {
	e := &explorer{Config: cfg, names: []string{explore.Case{}.String()}, judged: map[string]report.Case{}}
	if cfg.Health != "" {
		e.peer = &monitor{ask: func(ctx context.Context) health { return askHealth(ctx, cfg.Health) }}
	}
	return e
}

// All runs the search until it, the budget or ctx ends. With an error it returns the cases so far.
func All(ctx context.Context, cfg Config) (Result, error) {
	e, started := newExplorer(cfg), time.Now()
	s := explore.Search{Faults: cfg.Faults, Sample: &cfg.Sample, MaxPairs: cfg.Pairs, Planned: e.plan}
	s.Run = func(p *explore.Plan) (passed, stop bool) {
		if len(p.Case) == 0 {
			return e.learn(ctx, p), false
		}
		if skip, known := e.skips(p.Case); skip {
			return false, !known
		}
		if !e.admit(ctx) {
			return false, true
		}
		if cfg.Budget > 0 && time.Since(started) > cfg.Budget {
			<-e.busy
			return false, true
		}
		return e.examine(ctx, p)
	}
	if s.Learn() {
		s.Jobs = e.jobs(ctx)
		if s.Rest(); cfg.From != "" && !slices.Contains(e.names, cfg.From) {
			e.fail(fmt.Errorf("--from: this search has no case %s; give it the same flags and command as the one that it continues", cfg.From))
		}
	}
	return e.result()
}

// skips reports whether a case comes before From, and whether that is among the cases.
func (e *explorer) skips(c explore.Case) (skip, known bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	from := slices.Index(e.names, e.From)
	return e.From != "" && (from < 0 || slices.Contains(e.names[:from], c.String())), from >= 0
}

// learn runs the case without faults, and reports whether the search can build on it.
func (e *explorer) learn(ctx context.Context, p *explore.Plan) bool {
	t := e.run(ctx, p, nil, nil)
	if t != nil && t.unhealthy != nil { // a kernel fills pools at its first connection, and keeps them
		e.Notice("the run without faults has changed the peer's state; trying whether a second one does too")
		t = e.run(ctx, explore.NewPlan(nil), nil, nil)
	}
	if t == nil {
		return false
	}
	c := t.judge(t)
	c.Control = true
	e.record(c)
	if e.clean = t; e.Stretch {
		e.Timeout += (3 * t.took).Round(time.Second)
	}
	return c.Outcome == report.Passed
}

// examine runs a case that has been admitted, and once more unless it passes.
func (e *explorer) examine(ctx context.Context, p *explore.Plan) (passed, stop bool) {
	first := e.run(ctx, p, nil, func() { <-e.busy })
	if first == nil {
		return false, true
	}
	c := first.judge(e.clean)
	passed = c.Outcome == report.Passed
	if c.Wrong() && e.Lab.Interface != "" {
		e.checkPeer(ctx, c.Name)
	}
	if !passed && e.admit(ctx) {
		if second := e.run(ctx, explore.NewPlan(p.Case), nil, func() { <-e.busy }); second != nil {
			c = better(c, second.judge(e.clean))
		}
	}
	e.record(c)
	return passed, e.failed()
}

// checkPeer ends the search if a real peer has stopped serving, since every later case would get
// the blame. A peer that is only slow for a moment has a second try.
func (e *explorer) checkPeer(ctx context.Context, after string) {
	for range 2 {
		if t := e.run(ctx, explore.NewPlan(nil), nil, nil); t == nil || t.CutShort == nil && t.Status.ExitStatus() == 0 {
			return
		}
	}
	e.fail(fmt.Errorf("after %s the command fails without faults too, so that case or the one before has broken the peer; restart it", after))
}

// better returns what to report of two runs of a case, of which the first has not passed.
func better(first, second report.Case) report.Case {
	if first.Outcome == report.Unreached {
		if second.Wrong() {
			second.Repeated = new(false)
		}
		return second
	}
	first.Repeated = new(first.Outcome == second.Outcome)
	return first
}

// Only runs one case on the user's terminal.
func Only(ctx context.Context, cfg Config, only explore.Case, terminal Terminal) (Result, error) {
	const tries = 3
	e := newExplorer(cfg)
	e.names = []string{only.String()}
	if e.peer != nil && len(only) > 0 {
		e.Notice("running the command without faults first, since a peer's first connection may change its state")
		if e.run(ctx, explore.NewPlan(nil), nil, nil) == nil {
			return e.result()
		}
	}
	for try := 1; ; try++ {
		t := e.run(ctx, explore.NewPlan(only), &terminal, nil)
		if t == nil {
			return e.result()
		}
		clean := t
		if len(only) > 0 && t.needsComparison() {
			e.Notice("running the command without faults too, to compare")
			if clean = e.run(ctx, explore.NewPlan(nil), nil, nil); clean == nil {
				return e.result()
			}
		}
		c := t.judge(clean)
		if c.Outcome != report.Unreached || try == tries {
			e.record(c)
			return e.result()
		}
		e.Notice(fmt.Sprintf("the fault was not reached; trying again (%d of %d)", try+1, tries))
	}
}

func (e *explorer) plan(cases []explore.Case) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, c := range cases {
		e.names = append(e.names, c.String())
	}
}

func (e *explorer) record(c report.Case) {
	e.mu.Lock()
	defer e.mu.Unlock()
	c.Command = e.Repeat(c.Name, e.Timeout)
	if e.Done(&c, len(e.names)); !c.Wrong() && len(e.names) > 1 {
		c.Record, c.Notes, c.Findings = nil, nil, nil // it gets a cell of the matrix, and no more
	}
	e.judged[c.Name] = c
}

// fail ends the search, since a lab could not run.
func (e *explorer) fail(err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.err == nil {
		e.err = err
	}
}

func (e *explorer) failed() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.err != nil
}

func (e *explorer) result() (Result, error) {
	var r Result
	from := max(slices.Index(e.names, e.From), 1)
	for i, name := range e.names {
		if c, ok := e.judged[name]; ok {
			r.Cases = append(r.Cases, c)
		} else if r.Omitted++; r.Next == "" && i >= from && !strings.Contains(name, ",") {
			r.Next = name
		}
	}
	return r, e.err
}
