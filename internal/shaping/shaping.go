// Package shaping computes when packets cross a switch that has latency and limited
// bandwidth. The in-memory network and the veth fabric both keep time by it.
package shaping

import (
	"math"
	"sync"
	"time"
)

const (
	// Overhead is what Ethernet adds to an IP packet: preamble, header, checksum and gap.
	Overhead = 8 + 14 + 4 + 12

	// A cable's queue holds queueTime of sending, and is filled again after refillTime.
	// Timers of the Go runtime fire up to a millisecond late.
	queueTime  = 2 * time.Millisecond
	refillTime = queueTime / 4
)

// Shape is what a switch does to every packet. Zero means no delay or no limit.
type Shape struct {
	Latency   time.Duration
	Bandwidth int64 // of each cable in each direction, in bit/s
	MTU       int
}

// Cable is one direction of a host's cable. It is safe for concurrent use.
type Cable struct {
	mu   sync.Mutex
	idle time.Time // when it will have carried all that is booked
}

// Passes reports whether the switch forwards an IP packet of that size.
func (s *Shape) Passes(size int) bool { return s.MTU == 0 || size <= s.MTU }

// Book reserves c for an IP packet that is ready at a time, and returns when the
// packet will start to cross it, and when it will have crossed.
func (s *Shape) Book(c *Cable, ready time.Time, size int) (start, end time.Time) {
	if s.Bandwidth == 0 {
		return ready, ready
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.idle.After(ready) {
		ready = c.idle
	}
	c.idle = ready.Add(time.Duration(int64(size+Overhead) * 8 * int64(time.Second) / s.Bandwidth))
	return ready, c.idle
}

// Room returns how many bytes a sender should give c now, or when to ask again.
func (s *Shape) Room(c *Cable) (bytes int, retry time.Duration) {
	if s.Bandwidth == 0 {
		return math.MaxInt32, 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	free := queueTime - max(time.Until(c.idle), 0)
	if free < refillTime {
		return 0, refillTime - free
	}
	return int(min(free.Seconds()*float64(s.Bandwidth)/8+1, math.MaxInt32)), 0
}
