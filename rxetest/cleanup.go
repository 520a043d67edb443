package rxetest

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/rxe/trace"
)

// How long the goroutines of [Host.Go] get to return. Virtual time costs nothing,
// so there they may sit out the connection manager's timeouts.
const realGrace, virtualGrace = 10 * time.Second, 30 * time.Minute

// worker is a goroutine of [Host.Go].
type worker struct {
	site string
	done chan struct{}
}

func (w worker) finished() bool {
	select {
	case <-w.done:
		return true
	default:
		return false
	}
}

func (n *Network) spawn(ctx context.Context, f func(context.Context)) <-chan struct{} {
	w := worker{trace.Site(), make(chan struct{})}
	err := n.locked(func() error {
		if len(n.workers) == cap(n.workers) {
			n.workers = slices.Grow(slices.DeleteFunc(n.workers, worker.finished), len(n.workers)/2)
		}
		n.workers = append(n.workers, w)
		return nil
	})
	if err != nil {
		close(w.done)
		return w.done
	}
	go func() {
		defer close(w.done)
		if run, ok := n.t.(*trial); ok {
			defer run.catch()
		}
		f(ctx)
	}()
	return w.done
}

// awaitWorkers returns the goroutines that are still running after the grace.
func (n *Network) awaitWorkers() []worker {
	grace := realGrace
	if inBubble() {
		grace = virtualGrace
		time.Sleep(time.Nanosecond) // until all other goroutines have done what they can
	}
	for deadline := time.Now().Add(grace); ; {
		n.mu.Lock()
		n.workers = slices.DeleteFunc(n.workers, worker.finished)
		left := slices.Clone(n.workers)
		n.mu.Unlock()
		if len(left) == 0 || !time.Now().Before(deadline) {
			return left
		}
		for _, w := range left {
			finishes(w.done, time.Until(deadline))
		}
	}
}

// leak identifies the event that reports an object as left open.
type leak struct {
	time   time.Time
	object trace.Object
}

// cleanup runs when the test ends.
func (n *Network) cleanup() {
	t := n.t
	t.Helper()
	n.cancel()
	stuck := n.awaitWorkers()
	for _, w := range stuck {
		t.Errorf("rxetest: the goroutine that was started at %s did not return when its context ended", w.site)
	}
	entries := n.history.freeze()
	if n.plan != nil {
		n.plan.finish()
	}
	if err := n.close(); err != nil {
		t.Errorf("rxetest: closing the network: %v", err)
	}
	if len(stuck) > 0 {
		n.awaitWorkers() // their calls have failed now, and they may want to report that
	}
	var warnings []check.Finding
	for _, f := range n.checker.Findings() {
		_, excused := n.excused.Load(leak{f.Time, f.Object})
		if n.strict || f.Severity == check.Error || f.Rule == check.LeftOpen && !excused {
			n.fail(f)
		} else {
			warnings = append(warnings, f)
		}
	}
	if !t.Failed() {
		return
	}
	for _, f := range warnings {
		t.Logf("rxetest: %v", f)
	}
	for _, p := range n.programs {
		t.Logf("rxetest: %s %s%s", p.name, p.fate(), p.lastWords())
	}
	if n.plan == nil {
		explain(t, entries)
	}
}

func (n *Network) fail(f check.Finding) {
	n.t.Helper()
	f.Severity = check.Error
	if run, ok := n.t.(*trial); ok && (f.Rule == check.LeftOpen || f.Rule == check.SRQBuffersLost) {
		run.record(Leaked, "rxetest: "+f.String())
	} else {
		n.t.Errorf("rxetest: %v", f)
	}
}

// close closes the hosts, which report what is still open. It may be called twice.
func (n *Network) close() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return nil
	}
	n.closed = true
	var errs []error
	for _, e := range n.ends {
		errs = append(errs, e.close())
	}
	for _, h := range n.hosts {
		errs = append(errs, h.life.Load().endLocked())
	}
	return errors.Join(append(errs, n.fabric.close())...)
}
