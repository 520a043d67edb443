package rxetest

import (
	"iter"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"
	"time"
)

const (
	// maxExplained is how many failures are shown in full.
	maxExplained = 5
	// replayTries is how often a case that was asked for by name runs, if its packet
	// does not come. Some come only when goroutines run in a certain order.
	replayTries = 20
)

// search is one call of Explore or Survey.
type search struct {
	settings
	t    *testing.T
	body func(T, *Network)

	report    Report
	histories [][]entry // of the first failures
	spare     []entry   // the emptied history of a case that passed, for the next to fill
	replayed  string    // the log of the only case
	stopped   bool
}

func newSearch(t *testing.T, body func(T, *Network), opts []Option) *search {
	t.Helper()
	s := &search{t: t, body: body, settings: settings{
		exploring: true, deadline: 20 * time.Minute, patience: time.Minute, stormSize: stormSize,
		faults: []Fault{Drop, Duplicate, Delay, LinkDown, Crash},
	}}
	if err := s.take(opts); err != nil {
		t.Fatalf("rxetest: %v", err)
	}
	if inBubble() {
		t.Fatal("rxetest: Explore makes a synctest bubble for each case, so call it outside of one")
	}
	return s
}

func (s *search) run() {
	s.t.Helper()
	if s.only != nil {
		s.replay()
		return
	}
	clean := s.try(nil)
	s.report.Packets, s.report.Omitted = len(clean.after)+clean.excess, clean.excess*len(s.faults)
	if !s.count(clean) {
		return
	}
	if s.report.Packets == 0 {
		s.t.Fatal("rxetest: the body sent no packet on the network that it was given, so there is nothing to explore")
	}
	pairs := sample{size: s.pairs, random: rand.New(rand.NewPCG(1, 2))}
	for first := range s.steps(clean.after) {
		// A pair tells nothing new if its first fault is enough.
		if r := s.try([]step{first}); s.count(r) && s.pairs > 0 {
			s.report.Omitted += r.excess * len(s.faults)
			for second := range s.steps(r.after) {
				pairs.offer([2]step{first, second})
			}
		}
	}
	for _, pair := range pairs.kept {
		if !s.stopped {
			s.count(s.try(pair[:]))
			s.report.Pairs++
		}
	}
	s.report.Omitted += pairs.offered - s.report.Pairs
}

// steps yields every fault at every point, until the search is stopped.
func (s *search) steps(points []point) iter.Seq[step] {
	return func(yield func(step) bool) {
		for _, at := range points {
			for _, f := range s.faults {
				if s.stopped {
					s.report.Omitted++
				} else if !yield(step{f, at}) {
					return
				}
			}
		}
	}
}

// count adds a case to the report, and reports whether it passed.
func (s *search) count(r result) bool {
	s.report.Cases++
	s.stopped = s.stopped || r.frozen // it would slow every later case down, and most would freeze too
	if !r.reached {
		s.report.Unreached++
	}
	if r.Outcome == "" {
		return true
	}
	s.report.Failures = append(s.report.Failures, r.Failure)
	if len(s.histories) < maxExplained {
		s.histories = append(s.histories, r.history)
	}
	return false
}

func (s *search) replay() {
	s.t.Helper()
	r := s.try(s.only)
	for tries := 1; !r.reached && r.Outcome == "" && tries < replayTries; tries++ {
		r = s.try(s.only)
	}
	if len(s.only) == 2 {
		s.report.Pairs++
	}
	if !r.reached && r.Outcome == "" {
		r.Outcome, r.Log = Failed, "rxetest: the body never sent the packet that the case names"
	}
	s.count(r)
	s.replayed = r.Log
}

// show fails the subtest for the i-th failure.
func (s *search) show(i int, f Failure) {
	s.t.Helper()
	shown := false
	report := func(t *testing.T) {
		t.Helper()
		shown = true
		if i >= len(s.histories) {
			t.Errorf("%s; run the case alone for more", f.Outcome)
			return
		}
		t.Errorf("%s:\n%s", f.Outcome, f.Log)
		explain(t, s.histories[i])
		t.Logf("rxetest: to run this case alone: go test -run '^%s$/%s'", strings.ReplaceAll(regexp.QuoteMeta(s.t.Name()), "/", "$/^"), f.Name)
	}
	if s.t.Run(f.Name, report); !shown { // a pattern or -failfast has kept the subtest from running
		s.t.Errorf("%s %s", f.Name, f.Outcome)
	}
}

// sample keeps a uniform sample of the pairs that it is offered.
type sample struct {
	size, offered int
	kept          [][2]step
	random        *rand.Rand
}

func (s *sample) offer(pair [2]step) {
	if s.offered++; len(s.kept) < s.size {
		s.kept = append(s.kept, pair)
	} else if i := s.random.IntN(s.offered); i < s.size {
		s.kept[i] = pair
	}
}
