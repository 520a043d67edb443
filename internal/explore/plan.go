package explore

import (
	"slices"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
)

// maxPoints bounds the packets of one run that are remembered as places for a fault.
const maxPoints = 100_000

// Plan applies the faults of one case, and notes the packets that come after them.
// It is safe for concurrent use.
type Plan struct {
	Case Case
	// Storm, if it is set before the first packet, is called at packet number StormSize.
	Storm     func()
	StormSize int

	mu      sync.Mutex
	pending []Step
	counts  map[stream]int
	// after has the packets since the last fault, and excess counts those without room.
	after  []point
	excess int
	total  int
	outage bool
	over   bool
}

func newPlan(c Case) *Plan { return &Plan{Case: c, pending: slices.Clone(c), counts: map[stream]int{}} }

// Stalls waits for done, and gives up when patience passes without a packet. Those
// beyond a storm do not count, so the wait has an end.
func (p *Plan) Stalls(done <-chan struct{}, patience time.Duration) bool {
	for before := 0; ; {
		if chans.Within(done, patience) {
			return false
		}
		p.mu.Lock()
		sent := min(p.total, p.StormSize)
		p.mu.Unlock()
		if sent == before {
			return true
		}
		before = sent
	}
}

// Finish ends the faults and the noting of packets. It may be called twice.
func (p *Plan) Finish() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.over = true
}

// HadOutage reports whether one of the case's outages has begun.
func (p *Plan) HadOutage() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.outage
}

// take returns the fault for the next packet of a stream, if there is one.
func (p *Plan) take(s stream) (Step, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	next := point{s, p.counts[s] + 1}
	i := slices.IndexFunc(p.pending, func(s Step) bool { return s.at == next })
	if i < 0 || p.over {
		return Step{}, false
	}
	due := p.pending[i]
	p.pending, p.outage = slices.Delete(p.pending, i, i+1), p.outage || due.Fault.IsOutage()
	p.counts[s]++
	return due, true
}

func (p *Plan) sent(s stream) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.counts[s]++
	if p.total++; p.total == p.StormSize {
		p.Storm()
	}
	switch {
	case p.over || len(p.pending) > 0:
	case len(p.after) == maxPoints:
		p.excess++
	default:
		p.after = append(p.after, point{s, p.counts[s]})
	}
}
