package explore

import (
	"slices"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/rxe/fault"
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
	// Calls, if it is set before the hosts start, has the plan see their programs' calls.
	Calls bool
	// Lag, if it is set before the first packet, is how long a delayed one stays behind the
	// packet that overtakes it. In real time, a program could else see either of them first.
	Lag time.Duration

	// keepAlives get no numbers and no faults. Time alone makes them, so they would shift
	// the names of cases, and make a run that hangs look busy.
	keepAlives dissect.KeepAlives

	mu      sync.Mutex
	pending []Step
	counts  map[stream]int
	// after has the packets since the last fault, and excess counts those without room.
	// Of those, lateMessages has the CM's. spans covers them all.
	after        []point
	excess       int
	lateMessages []point
	spans        map[stream]*span
	calls        []point // since the last fault
	total        int
	outage       bool
	over         bool
	// last is when a host last tried to send, and held when each sender's delayed packet is due.
	last time.Time
	held map[string]time.Time
}

// span is the numbers of some packets in a row.
type span struct {
	stream
	first, last int
}

// NewPlan returns the plan for one run of a case.
func NewPlan(c Case) *Plan {
	return &Plan{
		Case: c, Calls: c.FailsCalls(),
		pending: slices.Clone(c), counts: map[stream]int{}, spans: map[stream]*span{}, held: map[string]time.Time{},
	}
}

// Reached reports whether every fault has met its packet.
func (p *Plan) Reached() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.pending) == 0
}

// Packets returns how many were sent since the last fault.
func (p *Plan) Packets() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.after) + p.excess
}

// Activity returns when a host last tried to send, and whether a delayed packet has yet to leave.
func (p *Plan) Activity() (last time.Time, holding bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, due := range p.held {
		holding = holding || time.Now().Before(due)
	}
	return p.last, holding
}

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
	p.triedLocked(s.sender)
	return p.takeLocked(s)
}

func (p *Plan) triedLocked(sender string) {
	p.last = time.Now()
	delete(p.held, sender) // this packet overtakes it
}

func (p *Plan) takeLocked(s stream) (Step, bool) {
	next := point{s, p.counts[s] + 1}
	i := slices.IndexFunc(p.pending, func(s Step) bool { return s.at == next })
	if i < 0 || p.over {
		return Step{}, false
	}
	p.counts[s]++
	return p.beginLocked(i), true
}

// beginLocked notes that a pending fault happens.
func (p *Plan) beginLocked(i int) Step {
	due := p.pending[i]
	p.pending, p.outage = slices.Delete(p.pending, i, i+1), p.outage || due.Fault.IsOutage()
	if due.Fault.action() == fault.Delay {
		p.held[due.at.sender] = time.Now().Add(longestDelay)
	}
	return due
}

func (p *Plan) sent(s stream) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.counts[s]++
	if p.total++; p.total == p.StormSize {
		p.Storm()
	}
	if p.over || len(p.pending) > 0 {
		return
	}
	at := point{s, p.counts[s]}
	if p.spans[s] == nil {
		p.spans[s] = &span{stream: s, first: at.nth}
	}
	if p.spans[s].last = at.nth; len(p.after) < maxPoints {
		p.after = append(p.after, at)
	} else if p.excess++; s.isCM() && len(p.lateMessages) < maxPoints {
		p.lateMessages = append(p.lateMessages, at)
	}
}
