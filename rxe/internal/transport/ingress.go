package transport

import (
	"sync/atomic"
	"time"
)

const (
	// Round trips below slowRoundTrip are no sign of a queue that a timeout would notice.
	slowRoundTrip = 2 * queueDelay
	// ingressMemory is how long a slow round trip counts.
	ingressMemory = 256 * time.Millisecond
)

// Ingress is what a device knows of the queue in front of it, through which the answers
// of all its peers come. While those of some are slow, one that has sent none may be queued
// behind them. The zero value is ready, a nil one knows nothing, and both are safe for
// concurrent use.
type Ingress struct {
	longest, at atomic.Int64
}

func (in *Ingress) note(now Time, rtt time.Duration) {
	if in != nil && rtt >= slowRoundTrip && rtt >= in.roundTrip(now) {
		in.longest.Store(int64(rtt))
		in.at.Store(int64(now))
	}
}

// roundTrip returns the longest recent round trip to any peer, or 0 if none was slow.
func (in *Ingress) roundTrip(now Time) time.Duration {
	if in == nil || now-Time(in.at.Load()) > ingressMemory {
		return 0
	}
	return time.Duration(in.longest.Load())
}
