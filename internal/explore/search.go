package explore

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
)

// replayTries is how often a case that was asked for by name runs, if its packet
// does not come. Some come only when goroutines run in a certain order.
const replayTries = 20

// Search runs cases, and counts them.
type Search struct {
	Faults []Fault
	// Sample, if it is set, chooses among the packets. Otherwise each gets every fault.
	Sample *Sample
	// MaxPairs is the budget for cases with two faults.
	MaxPairs int
	// Jobs is how many cases may run at once. With less than 2, they run in the caller's goroutine.
	Jobs int
	// Run runs a plan's case. It reports whether that passed, and whether to give up the search.
	Run func(*Plan) (passed, stop bool)
	// Planned, if it is set, is told of the cases with one fault before they run, and later of the pairs.
	Planned func([]Case)

	// Packets counts those of the run without faults, and Cases the runs. Of those,
	// Pairs had two faults, and in Unreached a fault never met its packet. Omitted
	// counts the cases that were known and not run.
	Packets, Cases, Pairs, Unreached, Omitted int

	clean   run
	stopped atomic.Bool
}

// run is what the search keeps of a case that has run.
type run struct {
	Case
	passed, reached bool
	// next has the places for one more fault, and excess counts those that were forgotten.
	next   []point
	excess int
}

// All runs the case without faults and, if that passes, the others.
func (s *Search) All() {
	if s.Learn() {
		s.Rest()
	}
}

// Learn runs the case without faults, and reports whether it passed.
func (s *Search) Learn() bool {
	p := NewPlan(nil)
	s.clean = s.try(p)
	s.count(s.clean)
	s.Packets, s.Omitted = p.Packets(), s.clean.excess*len(s.Faults)
	return s.clean.passed
}

// Rest runs each fault at the packets that Learn has seen, and then a fixed sample of pairs.
func (s *Search) Rest() {
	var singles []Case
	for _, first := range s.steps(s.clean.next) {
		singles = append(singles, Case{first})
	}
	pairs := reservoir{size: s.MaxPairs, random: rand.New(rand.NewPCG(1, 2))}
	s.each(singles, func(r run) {
		// A pair tells nothing new if its first fault is enough.
		if r.passed && s.MaxPairs > 0 {
			s.Omitted += r.excess * len(s.Faults)
			for _, second := range s.steps(r.next) {
				pairs.offer(r.Case[0], second)
			}
		}
	})
	s.Omitted += pairs.offered - len(pairs.kept)
	s.each(pairs.kept, func(run) {})
}

// each runs cases until the search is stopped, and calls done for them in their order.
func (s *Search) each(cases []Case, done func(run)) {
	if s.Planned != nil && len(cases) > 0 {
		s.Planned(cases)
	}
	start := func(c Case) run {
		if s.stopped.Load() {
			return run{}
		}
		return s.try(NewPlan(c))
	}
	finish := func(r run) {
		if r.Case == nil {
			s.Omitted++
			return
		}
		s.count(r)
		done(r)
	}
	if s.Jobs < 2 {
		for _, c := range cases {
			finish(start(c))
		}
		return
	}
	var (
		workers sync.WaitGroup
		taken   atomic.Int64
	)
	runs := make([]run, len(cases))
	for range min(s.Jobs, len(cases)) {
		workers.Go(func() {
			for i := taken.Add(1) - 1; i < int64(len(cases)); i = taken.Add(1) - 1 {
				runs[i] = start(cases[i])
			}
		})
	}
	workers.Wait()
	for _, r := range runs {
		finish(r)
	}
}

// Only runs one case, and again while it passes without reaching its packets.
func (s *Search) Only(c Case) {
	r := s.try(NewPlan(c))
	for tries := 1; r.passed && !r.reached && tries < replayTries; tries++ {
		r = s.try(NewPlan(c))
	}
	s.count(r)
}

func (s *Search) try(p *Plan) run {
	passed, stop := s.Run(p)
	if p.Finish(); stop {
		s.stopped.Store(true)
	}
	r := run{Case: p.Case, passed: passed, reached: p.Reached()}
	switch {
	case len(p.Case) > 0 && s.MaxPairs == 0:
	case s.Sample != nil:
		r.next = s.Sample.choose(p)
	default:
		r.next, r.excess = p.after, p.excess
	}
	return r
}

func (s *Search) count(r run) {
	if s.Cases++; len(r.Case) == 2 {
		s.Pairs++
	}
	if !r.reached {
		s.Unreached++
	}
}

// steps returns every fault at every point that it suits.
func (s *Search) steps(points []point) (steps []Step) {
	for _, at := range points {
		for _, f := range s.Faults {
			if (f == Fail) == at.isCall() {
				steps = append(steps, Step{f, at})
			}
		}
	}
	return steps
}

// reservoir keeps a uniform sample of the pairs that it is offered.
type reservoir struct {
	size, offered int
	kept          []Case
	random        *rand.Rand
}

func (r *reservoir) offer(first, second Step) {
	if r.offered++; len(r.kept) < r.size {
		r.kept = append(r.kept, Case{first, second})
	} else if i := r.random.IntN(r.offered); i < r.size {
		r.kept[i] = Case{first, second}
	}
}
