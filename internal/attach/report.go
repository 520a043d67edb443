package attach

import (
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/rxe/trace"
)

const (
	// MaxClientMessage is the length of the longest message that the daemon takes.
	MaxClientMessage = 32 << 10
	// maxText keeps a message within that, even if each byte is escaped.
	maxText = 2 << 10
	// maxWaitingEvents bounds the trace events that wait for the daemon to read them.
	maxWaitingEvents = 4096
	// eventPatience is how long an engine that is to keep its events waits for room, before it starts to lose them.
	eventPatience = 10 * time.Second
)

// reporter answers the daemon's questions about the engine.
type reporter struct {
	to      *Channel
	device  atomic.Pointer[Device]
	manager atomic.Pointer[Manager]

	watchedCalls atomic.Pointer[[]string]

	keepEvents atomic.Bool
	lostEvents atomic.Uint32
	traceMu    sync.Mutex
	traced     bool
	detach     func()
}

// ServeDevice implements [Member].
func (r *reporter) ServeDevice(d Device) {
	r.device.Store(&d)
	r.traceMu.Lock()
	defer r.traceMu.Unlock()
	r.updateTraceLocked()
}

// ServeManager implements [Member].
func (r *reporter) ServeManager(m Manager) { r.manager.Store(&m) }

// answer handles a message from the daemon. Reports take the engine's locks, whose
// holders may be waiting for a reply, so they run on goroutines of their own.
func (r *reporter) answer(m *Message, running *sync.WaitGroup) {
	device, manager := r.device.Load(), r.manager.Load()
	switch m.Op {
	case OpStale:
		if manager != nil {
			manager.Stale(m.Number)
		}
	case OpTrace:
		r.trace(m.Flag)
		r.to.Send(Message{Seq: m.Seq})
	case OpKeepEvents:
		r.keepEvents.Store(true)
	case OpWatch:
		r.watchedCalls.Store(&m.Calls)
	case OpQPs, OpConns, OpCounters, OpFailQPs:
		running.Go(func() { r.report(m, device, manager) })
	default:
	}
}

func (r *reporter) report(m *Message, device *Device, manager *Manager) {
	end := Message{Seq: m.Seq}
	switch {
	case m.Op == OpQPs && device != nil:
		for _, qp := range device.QPs() {
			qp.Error = shorten(qp.Error)
			r.to.Send(Message{Seq: m.Seq, More: true, QP: &qp})
		}
	case m.Op == OpConns && manager != nil:
		for _, c := range manager.Conns() {
			c.Error = shorten(c.Error)
			r.to.Send(Message{Seq: m.Seq, More: true, Conn: &c})
		}
	case m.Op == OpFailQPs && device != nil && m.QPs != nil:
		end.Number = uint32(device.FailQPs(*m.QPs))
	case m.Op == OpCounters:
		end = r.counters(end)
	}
	r.to.Send(end)
}

// counters returns m with the engine's counters.
func (r *reporter) counters(m Message) Message {
	if d := r.device.Load(); d != nil {
		m.Counters = d.Counters()
	}
	if manager := r.manager.Load(); manager != nil {
		m.CMCounters = manager.Counters()
	}
	return m
}

func shorten(text string) string { return cut(text, maxText) }

// cut returns the start of text, without keeping the rest in memory.
func cut(text string, most int) string {
	if len(text) <= most {
		return text
	}
	return strings.Clone(text[:most])
}

// Shorten returns an event with about a kilobyte of text at most, so that many may wait for a reader.
func Shorten(e trace.Event) trace.Event {
	const maxDetail, maxSite, maxWord = 640, 256, 64
	e.Detail, e.Site = cut(e.Detail, maxDetail), cut(e.Site, maxSite)
	for _, word := range []*string{
		(*string)(&e.Name), (*string)(&e.Object.Kind), (*string)(&e.Other.Kind), &e.Device, &e.Process, &e.State, &e.Previous, &e.Status,
	} {
		*word = cut(*word, maxWord)
	}
	for _, a := range []*netip.AddrPort{&e.Src, &e.Dst} {
		*a = netip.AddrPortFrom(a.Addr().WithZone(cut(a.Addr().Zone(), maxWord)), a.Port())
	}
	return e
}

func (r *reporter) trace(on bool) {
	r.traceMu.Lock()
	defer r.traceMu.Unlock()
	r.traced = on
	r.updateTraceLocked()
}

func (r *reporter) updateTraceLocked() {
	if r.detach != nil {
		r.detach()
		r.detach = nil
	}
	d := r.device.Load()
	if !r.traced || d == nil {
		return
	}
	r.detach = d.Tracer.Attach(trace.RecorderFunc(func(e trace.Event) {
		switch {
		case e.Device != "" && e.Device != d.Name: // the tracer has other devices too
		case e.Name == trace.GIDAdd || e.Name == trace.GIDDelete || e.Name == trace.PortState || e.Name == trace.DeviceRemoval:
			// The daemon's own device has said so.
		case !r.roomForEvent():
			r.lostEvents.Add(1)
		default:
			e = Shorten(e)
			r.to.Send(Message{Op: OpEvent, Event: &e, Number: r.lostEvents.Swap(0)})
		}
	}))
}

// roomForEvent reports whether another event may be queued. A checker needs them all, so for
// one it waits, until a daemon has once taken too long.
func (r *reporter) roomForEvent() bool {
	const pause = time.Millisecond
	for waited := time.Duration(0); r.to.Waiting() >= maxWaitingEvents; waited += pause {
		if waited >= eventPatience || !r.keepEvents.Load() || chans.Within(r.to.done, pause) {
			r.keepEvents.Store(false)
			return false
		}
	}
	return true
}
