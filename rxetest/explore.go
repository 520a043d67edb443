package rxetest

import (
	"cmp"
	"flag"
	"fmt"
	"testing"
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

// Report says what [Explore] or [Survey] did. It is plain data, and the caller's to keep.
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
	if r.Packets == 0 && r.Cases == 1 {
		return fmt.Sprintf("1 case (%d unreached), %d went wrong", r.Unreached, len(r.Failures))
	}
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
// After a minute of real time in which a case sends no packet, Explore reports where its
// goroutines are, and stops.
//
// A panic in the body or in [Host.Go] fails the case. When the body returns, the packets in
// flight get ten times the latency to arrive and be answered. Keep-alives make no cases.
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
		t.Run(s.only.String(), func(t *testing.T) { t.Log(cmp.Or(s.log, "passed")) })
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
