package rxetest

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const (
	// exploreLatency lets each host finish what it is doing before a packet arrives,
	// which makes the order of events all but independent of the scheduler.
	exploreLatency = 10 * time.Microsecond
	// afterlife is the virtual time that goroutines get to end once the hosts have closed.
	afterlife = time.Minute
)

// result is how a case ended.
type result struct {
	Failure // with no Outcome if it passed
	// reached says that every fault met its packet.
	reached bool
	after   []point
	excess  int
	// history is reused by the next case, if this one passed.
	history []entry
	// frozen says that the case is still running, since its clock has stopped.
	frozen bool
}

// attempt is one run of the body, in a bubble of its own.
type attempt struct {
	*search
	trial   trial
	plan    *plan
	buffers []entry // for the history
	net     atomic.Pointer[Network]
	bubble  atomic.Pointer[string]
}

func (s *search) try(steps []step) result {
	a := &attempt{search: s, plan: newPlan(steps, s.stormSize)}
	a.buffers, s.spare = s.spare, nil
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer a.catchLeftovers()
		synctest.Test(s.t, a.supervise)
	}()
	frozen := a.plan.stalls(done, s.patience)
	if frozen {
		a.trial.record(Hung, fmt.Sprintf("rxetest: the case has taken %v of real time without a packet. Virtual time stands still while a goroutine "+
			"spins, waits for a mutex or does real I/O; use CQ.Wait in place of a loop around Poll. Goroutines are at:%s", s.patience, a.where()))
	}
	a.plan.finish()
	outcome, log := a.trial.seal()
	r := result{
		Failure: Failure{Name: caseName(steps), Outcome: outcome, Log: strings.Join(log, "\n")},
		reached: len(a.plan.pending) == 0, after: a.plan.after, excess: a.plan.excess, frozen: frozen,
	}
	if n := a.net.Load(); n != nil {
		r.history = n.history.freeze()
	}
	if outcome == "" {
		s.spare = r.history[:0]
	}
	return r
}

func (a *attempt) where() string {
	if bubble := a.bubble.Load(); bubble != nil {
		return whereabouts(*bubble)
	}
	return ""
}

// supervise is the main goroutine of the bubble.
func (a *attempt) supervise(*testing.T) {
	a.bubble.Store(new(ownBubble()))
	t := &a.trial
	t.ctx, t.cancel = context.WithCancel(context.Background())
	n := newNetwork(t, &a.settings, newMemoryFabric(), a.plan)
	n.history.entries = a.buffers
	n.shape.latency = exploreLatency
	n.fabric.reshape(n.shape)
	a.net.Store(n)

	hang := make(chan string, 3) // the first word counts, and an empty one means all is well
	a.plan.storm = func() { hang <- fmt.Sprint(a.stormSize, " packets") }
	timer := time.AfterFunc(a.deadline, func() { hang <- fmt.Sprint(a.deadline, " of virtual time") })
	go func() {
		defer func() { hang <- "" }()
		t.run(func() {
			a.body(t, n)
			n.settle()
		})
	}()
	after := <-hang
	timer.Stop()
	if after != "" {
		time.Sleep(time.Nanosecond) // until every goroutine is where it waits
		t.record(Hung, fmt.Sprintf("rxetest: still running after %s, at:%s", after, a.where()))
		t.seal() // what follows from being stopped is no news
		n.history.freeze()
		a.plan.finish()
		t.cancel()
		_ = n.close()
	}
	time.Sleep(afterlife)
}

// settle lets the packets that are on their way arrive and be answered, so that what
// they lead to is explored too.
func (n *Network) settle() {
	n.mu.Lock()
	latency := n.shape.latency
	n.mu.Unlock()
	time.Sleep(10 * max(latency, exploreLatency))
}

// catchLeftovers, when deferred, takes the panic by which synctest reports
// goroutines that outlive their bubble.
func (a *attempt) catchLeftovers() {
	r := recover()
	if err, ok := r.(error); ok && strings.HasPrefix(err.Error(), "deadlock:") {
		a.trial.record(Leaked, "rxetest: goroutines are left after the hosts have closed, at:"+a.where())
	} else if r != nil {
		a.trial.record(Failed, fmt.Sprint("rxetest: cannot run the case: ", r))
	}
}
