package daemon

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/internal/vswitch"
	"github.com/gorxe/gorxe/rxe/trace"
)

const (
	// traceBacklog is how many events wait for a slow client.
	traceBacklog = 4096
	// traceMemory holds the backlog, and a batch of that size with its JSON.
	traceMemory = traceBacklog << 10
)

// TraceBatch is some events, followed by a gap if the client was too slow.
// The first batch is empty, and says that tracing has begun.
type TraceBatch struct {
	Events []trace.Event `json:"events,omitzero"`
	Lost   uint64        `json:"lost,omitzero"`
}

// TraceCall returns the call that reports trace events until it is stopped.
func TraceCall() Call[None, TraceBatch, None] {
	return Call[None, TraceBatch, None]{Name: "trace", Memory: func(None) int { return traceMemory }, Serve: streamTrace}
}

func streamTrace(ctx context.Context, env Env, _ None, report func(TraceBatch)) (None, error) {
	events := make(chan trace.Event, traceBacklog)
	var lost atomic.Uint64
	record := func(e trace.Event, lostBefore uint64) {
		if !env.covers(e.Device) {
			return
		}
		lost.Add(lostBefore)
		if e.Name == trace.PacketDrop && len(events) >= traceBacklog/2 { // A flood must leave room for other events.
			lost.Add(1)
			return
		}
		select {
		case events <- e:
		default:
			lost.Add(1)
		}
	}
	detach := env.daemon.cfg.Device.Tracer.Attach(trace.RecorderFunc(func(e trace.Event) { record(e, 0) }))
	reader := env.daemon.clientTraces.add(ctx, record, env.slots)
	flush := func(batch ...trace.Event) {
		for range len(events) {
			batch = append(batch, <-events)
		}
		if !env.Client.IsOwner() {
			for i := range batch {
				if e := &batch[i]; e.Name != trace.PacketDrop || drop.Confidential(e.Status) {
					e.Key, e.Detail = 0, hideKeys(e.Detail)
				}
			}
		}
		report(TraceBatch{batch, lost.Swap(0)})
	}
	report(TraceBatch{})
	for {
		select {
		case e := <-events:
			flush(e)
		case <-ctx.Done():
			detach()
			env.daemon.clientTraces.remove(reader)
			flush()
			return None{}, nil
		}
	}
}

// traceReaders are those who want the events of the switches' clients. The zero value is ready.
type traceReaders struct {
	mu      sync.RWMutex
	readers map[*traceReader]struct{}
}

type traceReader struct {
	record func(e trace.Event, lostBefore uint64)
	stops  []func() // one for each switch; guarded by traceReaders.mu
}

func (t *traceReaders) add(ctx context.Context, record func(trace.Event, uint64), slots []*slot) *traceReader {
	r := &traceReader{record: record}
	t.mu.Lock()
	if t.readers == nil {
		t.readers = map[*traceReader]struct{}{}
	}
	t.readers[r] = struct{}{}
	t.mu.Unlock()
	for _, s := range slots {
		if clients := s.current().Switch; clients != nil {
			stop := clients.Trace(ctx)
			t.mu.Lock()
			r.stops = append(r.stops, stop)
			t.mu.Unlock()
		}
	}
	return r
}

// follow extends the present readers to a new switch, which may be nil.
func (t *traceReaders) follow(clients *vswitch.Switch) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for r := range t.readers {
		if clients != nil {
			r.stops = append(r.stops, clients.Trace(context.Background()))
		}
	}
}

func (t *traceReaders) remove(r *traceReader) {
	for {
		t.mu.Lock()
		stops := r.stops
		if r.stops = nil; stops == nil {
			delete(t.readers, r)
		}
		t.mu.Unlock()
		if stops == nil {
			return
		}
		for _, stop := range stops {
			stop() // which brings the clients' last events
		}
	}
}

func (t *traceReaders) record(e trace.Event, lostBefore uint64) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for r := range t.readers {
		r.record(e, lostBefore)
	}
}
