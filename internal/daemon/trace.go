package daemon

import (
	"context"
	"regexp"
	"sync/atomic"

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
	detach := env.daemon.cfg.Device.Tracer.Attach(trace.RecorderFunc(func(e trace.Event) {
		if !env.covers(e.Device) {
			return
		}
		select {
		case events <- e:
		default:
			lost.Add(1)
		}
	}))
	flush := func(batch ...trace.Event) {
		for range len(events) {
			batch = append(batch, <-events)
		}
		if !isOwner(env.Client) {
			for i := range batch {
				batch[i].Key, batch[i].Detail = 0, hideKeys(batch[i].Detail)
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
			flush()
			return None{}, nil
		}
	}
}

var hexNumber = regexp.MustCompile(`0x[0-9a-f]+`)

// hideKeys blanks the keys and addresses in the cause of a failure. They are all
// that guards one user's memory from another's packets.
func hideKeys(cause string) string { return hexNumber.ReplaceAllLiteralString(cause, "(hidden)") }
