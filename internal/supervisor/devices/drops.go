package devices

import (
	"fmt"
	"log/slog"
	"sync"

	"github.com/gorxe/gorxe/rxe/trace"
)

// dropReporter explains the first drops of each kind, and then ever fewer.
type dropReporter struct {
	log *slog.Logger

	mu     sync.Mutex
	counts map[string]int
}

func (r *dropReporter) Record(e trace.Event) {
	if e.Name != trace.PacketDrop {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.counts[e.Status]++
	if n := r.counts[e.Status]; n&(n-1) == 0 {
		r.log.Debug(fmt.Sprintf("dropped a packet from %v to %v, QP %d: %s (%s)", e.Src.Addr(), e.Dst.Addr(), e.QPN, e.Detail, e.Status))
	}
}
