package trace

import (
	"context"
	"slices"
	"sync"

	"github.com/gorxe/gorxe/internal/chans"
)

const defaultBufferSize = 4096

// Buffer is a [Recorder] that keeps the latest events in memory, for tests and
// tools. The zero value is ready, and keeps 4096. Its methods may be called
// concurrently.
type Buffer struct {
	size int

	mu      sync.Mutex
	ring    []Event         // event number n, counted from 0, is at n % size
	total   uint64          // events recorded
	arrival chans.Broadcast // raised by each event
}

var _ Recorder = (*Buffer)(nil)

// NewBuffer returns a Buffer for the latest size events, or for 4096
// if size is not positive. Memory is taken as events come.
func NewBuffer(size int) *Buffer { return &Buffer{size: size} }

// Record keeps e, in place of the oldest event if the buffer is full.
func (b *Buffer) Record(e Event) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.size <= 0 {
		b.size = defaultBufferSize
	}
	if len(b.ring) < b.size {
		b.ring = append(b.ring, e)
	} else {
		b.ring[b.total%uint64(b.size)] = e
	}
	b.total++
	b.arrival.Raise()
}

// Events returns a copy of the events that are kept, oldest first.
func (b *Buffer) Events() []Event {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.sinceLocked(0)
}

// Dropped returns how many events have made room for later ones.
func (b *Buffer) Dropped() uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.total - uint64(len(b.ring))
}

// Wait returns the oldest event, kept or still to come, for which match is true,
// or the context's error. It calls match once for each event, in order, and under
// no lock. If events come faster than match reads them, dropped ones are missed.
func (b *Buffer) Wait(ctx context.Context, match func(Event) bool) (Event, error) {
	for seen := uint64(0); ; {
		b.mu.Lock()
		events := b.sinceLocked(seen)
		seen = b.total
		arrival := b.arrival.Next()
		b.mu.Unlock()

		if i := slices.IndexFunc(events, match); i >= 0 {
			return events[i], nil
		}
		if err := ctx.Err(); err != nil {
			return Event{}, err
		}
		chans.Wait(ctx, arrival)
	}
}

// sinceLocked copies the events from number n on.
func (b *Buffer) sinceLocked(n uint64) []Event {
	n = max(n, b.total-uint64(len(b.ring)))
	events := make([]Event, 0, b.total-n)
	for ; n < b.total; n++ {
		events = append(events, b.ring[n%uint64(b.size)])
	}
	return events
}
