// Package trace carries typed events out of devices and connection managers.
//
// Events have the names of the kernel's tracepoints where it has them, so that
// a trace can be laid beside a kernel's. While no [Recorder] is attached,
// tracing costs one branch for each event.
//
// The text of CM events differs from the kernel's in these ways:
//
//   - cm.id is the ID's serial number among all objects of its tracer.
//   - cm_qp_create has only qp_num after the addresses.
//   - lap_state is always LAP_UNINIT, and the consumer always returns 0.
//   - cm_event_done means that an event was queued, not that the program has handled it.
package trace

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Recorder receives events. Record is called by the goroutine that caused the
// event, often under the engine's locks and from several goroutines at once: it
// must be quick, and must not call the device or the connection manager.
type Recorder interface {
	Record(Event)
}

// RecorderFunc makes a function a [Recorder].
type RecorderFunc func(Event)

// Record calls f.
func (f RecorderFunc) Record(e Event) { f(e) }

// Tracer hands events to the recorders that are attached to it. Several devices
// may share one, and its methods may be called concurrently. The zero value is
// ready. A nil Tracer is always off, and nothing can be attached to it.
type Tracer struct {
	mu        sync.Mutex // serialises changes to recorders
	recorders atomic.Pointer[[]*Recorder]
	serial    atomic.Uint64
}

// NewObject returns an identity that no other object of this Tracer has.
func (t *Tracer) NewObject(kind Kind) Object {
	if t == nil {
		return Object{Kind: kind}
	}
	return Object{kind, t.serial.Add(1)}
}

// On reports whether any recorder is attached. Check it before building an event.
func (t *Tracer) On() bool { return t != nil && t.recorders.Load() != nil }

// Attach sends events to r until detach is called. An event that is being
// emitted at that moment may still arrive.
func (t *Tracer) Attach(r Recorder) (detach func()) {
	t.change(func(list []*Recorder) []*Recorder { return append(list, &r) })
	return func() {
		t.change(func(list []*Recorder) []*Recorder {
			return slices.DeleteFunc(list, func(p *Recorder) bool { return p == &r })
		})
	}
}

func (t *Tracer) change(edit func([]*Recorder) []*Recorder) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var list []*Recorder
	if old := t.recorders.Load(); old != nil {
		list = slices.Clone(*old)
	}
	if list = edit(list); len(list) == 0 {
		t.recorders.Store(nil)
		return
	}
	t.recorders.Store(&list)
}

// Emit hands e to every recorder, with the current time if it has none.
func (t *Tracer) Emit(e Event) {
	if t == nil {
		return
	}
	list := t.recorders.Load()
	if list == nil {
		return
	}
	if e.Time.IsZero() {
		e.Time = time.Now()
	}
	for _, r := range *list {
		(*r).Record(e)
	}
}
