package rxetest

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

const (
	// maxPoints bounds the packets of one run that are remembered as places for a fault.
	maxPoints = 100_000
	// stormSize is the number of packets at which a case counts as hung. Endless
	// retries would take many seconds of real time to reach the deadline.
	stormSize = 500_000
)

// plan applies the faults of one case, and notes the packets that come after them.
type plan struct {
	mu      sync.Mutex
	pending []step
	counts  map[stream]int
	// after has the packets since the last fault, and excess counts those without room.
	after  []point
	excess int
	total  int
	over   bool
	// storm is called at packet number stormSize.
	storm     func()
	stormSize int
	// outage is set once a fault has done more than lose, repeat or delay a packet.
	outage atomic.Bool
}

func newPlan(steps []step, stormSize int) *plan {
	return &plan{pending: slices.Clone(steps), counts: map[stream]int{}, stormSize: stormSize}
}

// stalls waits for done, and gives up when patience passes without a packet. Those
// beyond a storm do not count, so the wait has an end.
func (p *plan) stalls(done <-chan struct{}, patience time.Duration) bool {
	for before := 0; !finishes(done, patience); {
		p.mu.Lock()
		sent := min(p.total, p.stormSize)
		p.mu.Unlock()
		if sent == before {
			return true
		}
		before = sent
	}
	return false
}

// finish stops the plan, after which its fields do not change.
func (p *plan) finish() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.over = true
}

// send is [link.Link.Send] for a host. It runs under the locks of its device.
func (p *plan) send(l *life, packets []link.Packet) (int, error) {
	l.sending.Lock()
	defer l.sending.Unlock()
	for i := range packets {
		s := stream{l.host.name, fault.OpOf(packets[i].Data)}
		var err error
		if due, ok := p.take(s); ok {
			l.host.net.history.note(l.host, due.String())
			err = l.inject(due, packets[i:i+1])
		} else if _, err = l.Link.Send(packets[i : i+1]); err == nil {
			p.sent(s)
		}
		if err != nil {
			return i, err
		}
	}
	return len(packets), nil
}

// take returns the fault for the next packet of a stream, if there is one.
func (p *plan) take(s stream) (step, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	next := point{s, p.counts[s] + 1}
	i := slices.IndexFunc(p.pending, func(s step) bool { return s.at == next })
	if i < 0 || p.over {
		return step{}, false
	}
	due := p.pending[i]
	p.pending = slices.Delete(p.pending, i, i+1)
	p.counts[s]++
	return due, true
}

func (p *plan) sent(s stream) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.counts[s]++
	if p.total++; p.total == p.stormSize {
		p.storm()
	}
	switch {
	case p.over || len(p.pending) > 0:
	case len(p.after) == maxPoints:
		p.excess++
	default:
		p.after = append(p.after, point{s, p.counts[s]})
	}
}
