package rxetest

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

// Fault is something that [Explore] does at a packet. Its value starts a case's name.
type Fault string

// The faults. An outage starts just before the packet would leave, and lasts unless
// the body ends it.
const (
	// Drop loses the packet.
	Drop Fault = "drop"
	// Duplicate delivers the packet twice.
	Duplicate Fault = "duplicate"
	// Delay holds the packet until its sender's next one has overtaken it, which may
	// be its own retransmission, or for 10 s if there is none.
	Delay Fault = "delay"
	// LinkDown is [Host.LinkDown] on the sender.
	LinkDown Fault = "link-down"
	// Crash is [Host.Crash] on the host that the packet is for.
	Crash Fault = "crash"

	// CarrierLoss pulls the sender's cable, as [Host.SetCarrier] does.
	CarrierLoss Fault = "carrier-loss"
	// IfDown is [Host.IfDown] on the sender.
	IfDown Fault = "ifdown"
	// RemoveDevice is [Host.RemoveDevice] on the sender.
	RemoveDevice Fault = "device-remove"
)

const (
	longestDelay = 10 * time.Second
	// maxPoints bounds the packets of one run that are remembered as places for a fault.
	maxPoints = 100_000
	// stormSize is the number of packets at which a case counts as hung. Endless
	// retries would take many seconds of real time to reach the deadline.
	stormSize = 500_000
	// baseline names the case without faults.
	baseline = "no-faults"
)

func (f Fault) check() error {
	all := []Fault{Drop, Duplicate, Delay, LinkDown, Crash, CarrierLoss, IfDown, RemoveDevice}
	if !slices.Contains(all, f) {
		return fmt.Errorf("%q is no fault; choose from %v", string(f), all)
	}
	return nil
}

// stream is the packets of one kind from one host.
type stream struct{ sender, op string }

// point names a packet in a way that does not depend on how goroutines are scheduled.
type point struct {
	stream
	nth int
}

// step is one fault of a case.
type step struct {
	fault Fault
	at    point
}

func (s step) String() string {
	return fmt.Sprintf("%s:%s:%s:%d", s.fault, s.at.sender, s.at.op, s.at.nth)
}

// caseName has no character that means anything to go test -run or to a shell.
func caseName(steps []step) string {
	if len(steps) == 0 {
		return baseline
	}
	names := make([]string, len(steps))
	for i, s := range steps {
		names[i] = s.String()
	}
	return strings.Join(names, ",")
}

// parseCase undoes caseName. Its result is not nil, unless there is an error.
func parseCase(name string) ([]step, error) {
	steps := []step{}
	if name == baseline {
		return steps, nil
	}
	for text := range strings.SplitSeq(name, ",") {
		words := append(strings.Split(text, ":"), "", "", "")
		nth, _ := strconv.Atoi(words[3])
		s := step{Fault(words[0]), point{stream{words[1], words[2]}, nth}}
		if nth < 1 || s.String() != text || !hostName.MatchString(s.at.sender) || s.at.op == "" {
			return nil, fmt.Errorf("%q is not a fault, a sender, a kind of packet and a number, such as drop:a:req:1", text)
		}
		if err := s.fault.check(); err != nil {
			return nil, err
		}
		steps = append(steps, s)
	}
	return steps, nil
}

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

// inject sends one packet with a fault. It must not call any device.
func (l *life) inject(s step, packet []link.Packet) (err error) {
	n := l.host.net
	outage := func(start func(port) error) error {
		n.disrupted.Store(true)
		return start(l.port)
	}
	if s.fault != Drop && s.fault != Duplicate && s.fault != Delay {
		n.plan.outage.Store(true)
	}
	switch s.fault {
	case Drop:
		return nil
	case Duplicate:
		_, err = l.Link.Send(packet)
	case Delay:
		_, err = l.faults.Add(fault.Rule{Action: fault.Reorder, Direction: link.Sent, Count: 1, Delay: longestDelay})
	case LinkDown:
		err = outage(func(p port) error { return p.setUp(false) })
	case CarrierLoss:
		err = outage(func(p port) error { return p.setCarrier(false) })
	case IfDown:
		err = outage(ifDown)
	case RemoveDevice:
		err = outage(port.remove)
		go l.host.RemoveDevice()
	case Crash:
		if peer := n.hostAt(packet[0].Header.DstMAC); peer != nil {
			victim := peer.life.Load()
			victim.silence()
			go n.change(peer, "crash", victim.endLocked)
		}
	}
	if err == nil {
		_, err = l.Link.Send(packet)
	}
	return err
}
