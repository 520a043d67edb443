// Package timer keeps many deadlines in order, so that one OS timer can serve
// them all. It has no clock and no lock of its own.
package timer

import (
	"container/heap"
	"time"
)

// Target is told when its [Timer] is due.
type Target interface {
	Expire()
}

// Timer is one deadline, meant to be a field of its target. The zero value is stopped.
type Timer struct {
	at     time.Time
	target Target
	place  int // index in the heap plus one, or 0 when stopped
}

// Set holds the timers that are running. The zero value is empty.
type Set struct {
	heap timers
}

// Start makes t due at a time, whether or not it was running.
func (s *Set) Start(t *Timer, at time.Time, target Target) {
	s.Stop(t)
	t.at, t.target = at, target
	heap.Push(&s.heap, t)
}

// Stop stops t if it is running.
func (s *Set) Stop(t *Timer) {
	if t.place != 0 {
		heap.Remove(&s.heap, t.place-1)
	}
}

// Next returns the earliest deadline, or the zero Time if there is none.
func (s *Set) Next() time.Time {
	if len(s.heap) == 0 {
		return time.Time{}
	}
	return s.heap[0].at
}

// Fire stops the earliest timer and tells its target, if it is due at now.
// It reports whether one was.
func (s *Set) Fire(now time.Time) bool {
	if len(s.heap) == 0 || s.heap[0].at.After(now) {
		return false
	}
	t := s.heap[0]
	s.Stop(t)
	t.target.Expire()
	return true
}

type timers []*Timer

func (h timers) Len() int           { return len(h) }
func (h timers) Less(i, j int) bool { return h[i].at.Before(h[j].at) }

func (h timers) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].place, h[j].place = i+1, j+1
}

func (h *timers) Push(x any) {
	t := x.(*Timer)
	*h = append(*h, t)
	t.place = len(*h)
}

func (h *timers) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], t.place = nil, 0
	*h = (*h)[:last]
	return t
}
