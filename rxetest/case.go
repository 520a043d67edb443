package rxetest

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/internal/shaping"
	"github.com/gorxe/gorxe/internal/timeline"
)

const (
	// exploreLatency lets each host finish what it is doing before a packet arrives,
	// which makes the order of events all but independent of the scheduler.
	exploreLatency = 10 * time.Microsecond
	// windDown is the virtual time that goroutines get to end once the hosts have closed.
	windDown = time.Minute
)

// attempt is one run of the body, in a bubble of its own.
type attempt struct {
	*search
	trial    trial
	plan     *explore.Plan
	timeline *timeline.Timeline
	bubble   atomic.Pointer[string]
}

// try runs a case, and adds it to the failures if it goes wrong. A case whose clock has
// stopped is still running. It ends the search, since most later ones would stop too.
func (s *search) try(plan *explore.Plan) (passed, frozen bool) {
	if s.spare == nil {
		s.spare = timeline.New(timelineSize)
	}
	s.spare.Restart()
	a := &attempt{search: s, plan: plan, timeline: s.spare}
	plan.StormSize = s.stormSize
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer a.catchLeftovers()
		synctest.Test(s.t, a.supervise)
	}()
	if frozen = plan.Stalls(done, s.patience); frozen {
		a.trial.record(Hung, fmt.Sprintf("rxetest: the case has taken %v of real time without a packet. Virtual time stands still while a goroutine "+
			"spins, waits for a mutex or does real I/O; use CQ.Wait in place of a loop around Poll. Goroutines are at:%s", s.patience, a.where()))
	}
	outcome, log := a.trial.seal()
	if s.log = strings.Join(log, "\n"); outcome != "" {
		s.fail(Failure{Name: plan.Case.String(), Outcome: outcome, Log: s.log}, a.trial.findings)
	}
	return outcome == "", frozen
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
	n := newNetwork(t, &a.settings, a.plan, a.timeline)
	_ = n.fabric.Reshape(func(s *shaping.Shape) { s.Latency = exploreLatency }) // it is not negative

	n.hangsAt = time.Now().Add(a.deadline)
	hang := make(chan string, 3) // the first word counts, and an empty one means all is well
	a.plan.Storm = func() { hang <- fmt.Sprint(a.stormSize, " packets") }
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
		n.timeline.Stop()
		a.plan.Finish()
		t.cancel()
		_ = n.close()
	}
	time.Sleep(windDown)
}

// settle lets the packets that are on their way arrive and be answered, so that what
// they lead to is explored too.
func (n *Network) settle() { time.Sleep(10 * max(n.fabric.Shape().Latency, exploreLatency)) }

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
