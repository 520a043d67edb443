package rxetest

import (
	"cmp"
	"flag"
	"fmt"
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

// Outcome is the way in which a case went wrong. If there were several, it is the first.
type Outcome string

// The outcomes.
const (
	// Failed means that the body reported an error or panicked, or that the lifecycle
	// checker found a mistake.
	Failed Outcome = "failed"
	// Hung means that the body or its cleanup was still running at the [Timeout], or
	// after half a million packets.
	Hung Outcome = "hung"
	// Leaked means that an object was left open, a goroutine was left behind, or an
	// SRQ lost buffers.
	Leaked Outcome = "leaked"
)

// Failure is a case that went wrong.
type Failure struct {
	// Name replays the case, by [Only] or as the subtest in go test -run.
	Name    string
	Outcome Outcome
	// Log is what the body and the network reported.
	Log string
}

// Report says what [Explore] or [Survey] did.
type Report struct {
	// Packets counts those of the run without faults. It is 0 if one case ran by name.
	Packets int
	// Cases counts the runs, that one included, and Pairs those with two faults.
	Cases, Pairs int
	// Unreached counts the cases whose packet did not come again, since the body or the
	// scheduler took another course.
	Unreached int
	// Omitted counts the cases that were known and not run: pairs beyond the budget,
	// and faults beyond a run's first 100,000 packets.
	Omitted  int
	Failures []Failure
}

// String returns the counts on one line.
func (r Report) String() string {
	return fmt.Sprintf("%d packets, %d cases (%d with two faults, %d unreached, %d more omitted), %d went wrong",
		r.Packets, r.Cases, r.Pairs, r.Unreached, r.Omitted, len(r.Failures))
}

// Explore tries every way for a test to meet a fault. It runs body once to learn its
// packets, and then once for each packet and each [Fault], every time on a new
// network in memory, with a latency of 10 µs and in the virtual time of a
// testing/synctest bubble. Cases run one after another.
//
// A case goes wrong if the body reports an error, hangs, leaks or draws an error from
// the lifecycle checker. Errors that a dead link or peer makes inevitable are for the
// body to accept; see [Network.Disrupted]. When a case hangs, its context ends and its
// hosts close, and the others go on.
//
// Each such case fails a subtest of t, which is named for the fault, the packet's
// sender, its kind, and which of that kind it is. Given that name, go test runs the
// case alone:
//
//	go test -run TestServer/drop:client:dreq:1
//
// The body must keep to the rules of synctest: it makes its own channels and timers,
// and blocks where it waits. Call Explore outside any bubble, and once in a test.
func Explore(t *testing.T, body func(t T, net *Network), opts ...Option) Report {
	t.Helper()
	s := newSearch(t, body, opts)
	if run := flag.Lookup("test.run"); run != nil && s.only == nil {
		s.only = caseIn(run.Value.String(), t.Name())
	}
	s.run()
	for i, f := range s.report.Failures {
		s.show(i, f)
	}
	if s.only != nil && len(s.report.Failures) == 0 {
		t.Run(caseName(s.only), func(t *testing.T) { t.Log(cmp.Or(s.replayed, "passed")) })
	}
	t.Logf("rxetest: %v", s.report)
	return s.report
}

// Survey runs the cases of [Explore], and only returns those that go wrong. It is
// for a test that expects some, such as one that shows that a bug is found.
func Survey(t *testing.T, body func(t T, net *Network), opts ...Option) Report {
	t.Helper()
	s := newSearch(t, body, opts)
	s.run()
	return s.report
}

// caseIn returns the case that a pattern for go test -run names below a test, or nil.
func caseIn(pattern, test string) []step {
	levels := strings.Split(pattern, "/")
	if len(levels) != strings.Count(test, "/")+2 {
		return nil
	}
	// Editors anchor and quote the name.
	steps, _ := parseCase(strings.NewReplacer("^", "", "$", "", `\Q`, "", `\E`, "", `\`, "").Replace(levels[len(levels)-1]))
	return steps
}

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
