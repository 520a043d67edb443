package rxetest

import (
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/rxe/trace"
)

// How long the end of a test waits for the next object to be closed. The virtual time
// outlasts a keep-alive and a request of the connection manager.
const realLull, virtualLull = 3 * time.Second, 2 * time.Minute

// openObjects follows what the test has open on one incarnation. The network does not
// know a plain goroutine, such as a server's handler, and so waits for its objects.
type openObjects struct {
	mu      sync.Mutex
	serials map[uint64]struct{}
	closed  chans.Broadcast
}

func (o *openObjects) record(e *trace.Event) {
	switch {
	case e.Name == trace.ObjectDestroy:
		o.forget(e.Object.Serial)
	case e.Name == trace.ObjectCreate && e.Object.Kind != trace.KindAH: // the manager makes those too
		o.mu.Lock()
		defer o.mu.Unlock()
		if o.serials == nil {
			o.serials = map[uint64]struct{}{}
		}
		o.serials[e.Object.Serial] = struct{}{}
	}
}

func (o *openObjects) forget(serial uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if _, known := o.serials[serial]; known {
		delete(o.serials, serial)
		o.closed.Raise()
	}
}

// nextClose returns a channel that is closed with the next object, or nil if none is open.
func (o *openObjects) nextClose() <-chan struct{} {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.serials) == 0 {
		return nil
	}
	return o.closed.Next()
}

// awaitObjects kills the programs, and gives goroutines time to close what is then open.
func (n *Network) awaitObjects() {
	var running []*incarnation
	_ = n.locked(func() error { // a network that has closed has nothing open
		for _, h := range n.hosts {
			if in := h.life.Latest(); !in.Crashed() {
				in.killProgramsLocked()
				running = append(running, in)
			}
		}
		return nil
	})
	lull, grace := realLull, realGrace
	if chans.InBubble() {
		lull, grace = virtualLull, virtualGrace
	}
	if !n.hangsAt.IsZero() { // a leak must not pass for a hang
		grace = min(grace, time.Until(n.hangsAt)/2)
	}
	deadline := time.Now().Add(grace)
	for _, in := range running {
		for closed := in.open.nextClose(); closed != nil; closed = in.open.nextClose() {
			if !chans.Within(closed, min(lull, time.Until(deadline))) {
				return
			}
		}
	}
}
