package explore

import (
	"iter"
	"math/rand/v2"
)

// replayTries is how often a case that was asked for by name runs, if its packet
// does not come. Some come only when goroutines run in a certain order.
const replayTries = 20

// Search runs cases one after another, and counts them.
type Search struct {
	Faults []Fault
	// MaxPairs is the budget for cases with two faults.
	MaxPairs int
	// Run runs a plan's case. It reports whether that passed, and whether to give up the search.
	Run func(*Plan) (passed, stop bool)

	// Packets counts those of the run without faults, and Cases the runs. Of those,
	// Pairs had two faults, and in Unreached a fault never met its packet. Omitted
	// counts the cases that were known and not run.
	Packets, Cases, Pairs, Unreached, Omitted int

	stopped bool
}

// All runs the case without faults and, if that passes, each fault at each of its
// packets, and then a fixed sample of pairs.
func (s *Search) All() {
	clean, passed := s.try(nil)
	s.count(clean)
	s.Packets, s.Omitted = len(clean.after)+clean.excess, clean.excess*len(s.Faults)
	if !passed {
		return
	}
	pairs := sample{size: s.MaxPairs, random: rand.New(rand.NewPCG(1, 2))}
	for first := range s.steps(clean.after) {
		p, passed := s.try(Case{first})
		// A pair tells nothing new if its first fault is enough.
		if s.count(p); passed && s.MaxPairs > 0 {
			s.Omitted += p.excess * len(s.Faults)
			for second := range s.steps(p.after) {
				pairs.offer([2]Step{first, second})
			}
		}
	}
	for _, pair := range pairs.kept {
		if !s.stopped {
			p, _ := s.try(pair[:])
			s.count(p)
		}
	}
	s.Omitted += pairs.offered - s.Pairs
}

// Only runs one case, and again while it passes without reaching its packets.
func (s *Search) Only(c Case) {
	p, passed := s.try(c)
	for tries := 1; passed && len(p.pending) > 0 && tries < replayTries; tries++ {
		p, passed = s.try(c)
	}
	s.count(p)
}

func (s *Search) try(c Case) (p *Plan, passed bool) {
	p = newPlan(c)
	passed, s.stopped = s.Run(p)
	p.Finish()
	return p, passed
}

func (s *Search) count(p *Plan) {
	if s.Cases++; len(p.Case) == 2 {
		s.Pairs++
	}
	if len(p.pending) > 0 {
		s.Unreached++
	}
}

// steps yields every fault at every point, until the search is stopped.
func (s *Search) steps(points []point) iter.Seq[Step] {
	return func(yield func(Step) bool) {
		for _, at := range points {
			for _, f := range s.Faults {
				if s.stopped {
					s.Omitted++
				} else if !yield(Step{f, at}) {
					return
				}
			}
		}
	}
}

// sample keeps a uniform sample of the pairs that it is offered.
type sample struct {
	size, offered int
	kept          [][2]Step
	random        *rand.Rand
}

func (s *sample) offer(pair [2]Step) {
	if s.offered++; len(s.kept) < s.size {
		s.kept = append(s.kept, pair)
	} else if i := s.random.IntN(s.offered); i < s.size {
		s.kept[i] = pair
	}
}
