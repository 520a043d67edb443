package rxetest

import (
	"slices"
	"sync"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

const historySize = 4096

// history keeps the latest packets and events of a network.
type history struct {
	mu sync.Mutex
	// entries is a ring, once it has historySize. Its spare capacity may have the
	// buffers of an earlier history.
	entries []entry
	total   int
	frozen  bool
}

// entry is a note, a trace event, or a packet that was sent or has arrived.
type entry struct {
	link.Record
	host, to *Host
	note     string
	event    *trace.Event
}

// add stores e with a copy of its packet, in the buffer of the entry that it replaces.
func (h *history) add(e entry) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.frozen {
		return
	}
	if len(h.entries) < historySize {
		h.entries = slices.Grow(h.entries, 1)[:len(h.entries)+1]
	}
	slot := &h.entries[h.total%historySize]
	e.Packet.Data = append(slot.Packet.Data[:0], e.Packet.Data...)
	*slot = e
	h.total++
}

func (h *history) note(host *Host, text string) {
	h.add(entry{Record: link.Record{Time: time.Now()}, host: host, note: text})
}

func (h *history) packet(host, to *Host, r link.Record) {
	if r.Direction == link.Received {
		r.Packet.Data = icrc(r.Packet.Data) // enough to tell which one has arrived
	}
	h.add(entry{Record: r, host: host, to: to})
}

func icrc(transport []byte) []byte { return transport[max(len(transport)-4, 0):] }

// event keeps those that a program sees, or that explain a packet.
func (h *history) event(host *Host, e *trace.Event) {
	switch {
	case e.Name == trace.AsyncEvent && e.Status == "GID_CHANGE", e.Name == trace.QPState && e.QPN == roce.GSIQPN:
	case e.Name == trace.QPState && e.Detail != "", e.Name == trace.CMEventHandler, e.Name == trace.AsyncEvent,
		e.Name == trace.WCError, e.Name == trace.QPRetry, e.Name == trace.PacketDrop, e.Name == trace.ICMMADSendErr:
		kept := *e
		h.add(entry{Record: link.Record{Time: e.Time}, host: host, event: &kept})
	}
}

// freeze ends the history, and returns it with the oldest entry first.
func (h *history) freeze() []entry {
	h.mu.Lock()
	defer h.mu.Unlock()
	if oldest := h.total % historySize; !h.frozen && h.total > historySize {
		h.entries = slices.Concat(h.entries[oldest:], h.entries[:oldest])
	}
	h.frozen = true
	return h.entries
}
