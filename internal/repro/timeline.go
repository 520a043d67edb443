package repro

import (
	"bytes"
	"net/netip"
	"sync"
	"time"

	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// timeline is what happened on both hosts, in one order. Once it has stopped, it
// can be read without the lock.
type timeline struct {
	hosts [2]lifeline

	mu      sync.Mutex
	on      bool
	entries []entry
	labels  map[netip.AddrPort]string // of connections, by the peer's address
}

type lifeline struct {
	name string
	addr netip.Addr
}

// entry is a note, an event or a packet.
type entry struct {
	at    time.Time
	host  string
	note  string
	event *trace.Event
	frame []byte
	lost  bool
}

func (t *timeline) start() { t.set(true) }
func (t *timeline) stop()  { t.set(false) }

func (t *timeline) set(on bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.on = on
}

func (t *timeline) add(e entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.on {
		e.at = time.Now()
		t.entries = append(t.entries, e)
	}
}

// label names the affected host's connection to a peer.
func (t *timeline) label(peer netip.AddrPort, name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.labels == nil {
		t.labels = map[netip.AddrPort]string{}
	}
	t.labels[peer] = name
}

// sent is the tap above a host's faults. The packet counts as lost until left sees it.
func (t *timeline) sent(r link.Record) {
	if r.Direction == link.Sent {
		t.add(entry{frame: frameOf(&r.Packet), lost: true})
	}
}

// left is the tap below a host's faults.
func (t *timeline) left(r link.Record) {
	if r.Direction != link.Sent {
		return
	}
	frame := frameOf(&r.Packet)
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := len(t.entries) - 1; i >= 0 && t.on; i-- {
		if e := &t.entries[i]; bytes.Equal(e.frame, frame) {
			e.lost = false
			return
		}
	}
}

func frameOf(p *link.Packet) []byte { return append(p.Header.AppendFrame(nil, len(p.Data)), p.Data...) }

// events returns the trace of one host.
func (t *timeline) events(host string) (events []trace.Event) {
	for _, e := range t.entries {
		if e.event != nil && e.host == host {
			events = append(events, *e.event)
		}
	}
	return events
}
