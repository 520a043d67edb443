package rxetest

import (
	"context"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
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

func (w worker) finished() bool { return chans.Poll(w.done) }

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
	if chans.InBubble() {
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
			chans.Within(w.done, time.Until(deadline))
		}
	}
}
