// Package chans has the idioms for channels that carry no data, and for the timers beside them.
package chans

import (
	"context"
	"time"
)

// Signal puts a token in c, unless that is full. It never blocks.
func Signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Poll reports whether c is closed or had a token, which it takes. It never blocks.
func Poll(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// Wait reports whether c is closed or has a token, which it takes, before ctx ends.
func Wait(ctx context.Context, c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	case <-ctx.Done():
		return false
	}
}

// Within reports whether done is closed before the limit has passed.
func Within(done <-chan struct{}, limit time.Duration) bool {
	if limit <= 0 { // see Alarm
		return Poll(done)
	}
	select {
	case <-done:
		return true
	case <-time.After(limit):
		return false
	}
}

// Sleep waits for d, and fails if ctx ends first.
func Sleep(ctx context.Context, d time.Duration) error {
	if Within(ctx.Done(), d) {
		return ctx.Err()
	}
	return nil
}

// Broadcast wakes all who wait for a change. Its owner's lock guards it, and the zero value is ready.
type Broadcast struct{ c chan struct{} }

// Next returns a channel that the next Raise closes.
func (b *Broadcast) Next() <-chan struct{} {
	if b.c == nil {
		b.c = make(chan struct{})
	}
	return b.c
}

// Raise wakes those who wait now.
func (b *Broadcast) Raise() {
	if b.c != nil {
		close(b.c)
		b.c = nil
	}
}

// InBubble reports whether time is that of testing/synctest, which starts in 2000 by UTC.
func InBubble() bool { return time.Now().UTC().Year() == 2000 }
