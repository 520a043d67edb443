package rxetest

import (
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/timeline"
)

const (
	// maxExplained is how many failures are shown in full.
	maxExplained = 5
	// stormSize is the number of packets at which a case counts as hung. Endless
	// retries would take many seconds of real time to reach the deadline.
	stormSize = 500_000
)

// search is one call of Explore or Survey.
type search struct {
	settings
	t    *testing.T
	body func(T, *Network)

	report    Report
	explained []failure          // the first failures
	spare     *timeline.Timeline // of the latest case unless that failed, for the next to reuse
	log       string             // of the latest case
}

func newSearch(t *testing.T, body func(T, *Network), opts []Option) *search {
	t.Helper()
	s := &search{t: t, body: body, settings: settings{
		exploring: true, deadline: 20 * time.Minute, patience: time.Minute, stormSize: stormSize,
	}}
	if err := s.take(append([]Option{Faults(Drop, Duplicate, Delay, LinkDown, Crash)}, opts...)); err != nil {
		t.Fatalf("rxetest: %v", err)
	}
	if chans.InBubble() {
		t.Fatal("rxetest: Explore makes a synctest bubble for each case, so call it outside of one")
	}
	return s
}

func (s *search) run() {
	s.t.Helper()
	e, r := explore.Search{Faults: s.faults, MaxPairs: s.pairs, Run: s.try}, &s.report
	if s.only == nil {
		if e.All(); e.Packets == 0 && len(r.Failures) == 0 {
			s.t.Fatal("rxetest: the body sent no packet on the network that it was given, so there is nothing to explore")
		}
	} else if e.Only(s.only); e.Unreached > 0 && len(r.Failures) == 0 {
		s.fail(Failure{Name: s.only.String(), Outcome: Failed, Log: "rxetest: the body never sent the packet that the case names"}, nil)
	}
	r.Packets, r.Cases, r.Pairs, r.Unreached, r.Omitted = e.Packets, e.Cases, e.Pairs, e.Unreached, e.Omitted
}

// fail reports the latest case.
func (s *search) fail(f Failure, findings []check.Finding) {
	s.report.Failures = append(s.report.Failures, f)
	if s.spare.Stop(); len(s.explained) < maxExplained {
		summary, _, _ := strings.Cut(f.Log, "\n")
		s.explained = append(s.explained, failure{timeline: s.spare, pattern: runPattern(s.t.Name()) + "/" + f.Name, Case: report.Case{
			Name: s.t.Name() + "/" + f.Name, Outcome: report.Outcome(f.Outcome), Summary: summary,
			Findings: findings, Notes: []report.Note{{Label: "Log", Text: f.Log, Verbatim: true}},
		}})
	}
	s.spare = nil
}

// show fails the subtest for the i-th failure.
func (s *search) show(i int, f Failure) {
	s.t.Helper()
	shown := false
	report := func(t *testing.T) {
		t.Helper()
		shown = true
		if i >= len(s.explained) {
			t.Errorf("%s; run the case alone for more", f.Outcome)
			return
		}
		t.Errorf("%s:\n%s", f.Outcome, f.Log)
		s.explained[i].explain(t)
		t.Logf("rxetest: to run this case alone: go test -run '%s'", s.explained[i].pattern)
	}
	if s.t.Run(f.Name, report); !shown { // a pattern or -failfast has kept the subtest from running
		s.t.Errorf("%s %s", f.Name, f.Outcome)
	}
}

// caseIn returns the case that a pattern for go test -run names below a test, or nil.
func caseIn(pattern, test string) explore.Case {
	levels := strings.Split(pattern, "/")
	if len(levels) != strings.Count(test, "/")+2 {
		return nil
	}
	// Editors anchor and quote the name.
	c, _ := explore.ParseCase(strings.NewReplacer("^", "", "$", "", `\Q`, "", `\E`, "", `\`, "").Replace(levels[len(levels)-1]))
	return c
}
