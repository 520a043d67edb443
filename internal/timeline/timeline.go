// Package timeline keeps the packets, trace events and notes of several hosts in one
// order, knows which packets arrived, and writes them as a ladder or a pcap file.
package timeline

import (
	"cmp"
	"io"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Entry is a note, a trace event, or a packet that a host has sent.
type Entry struct {
	Time time.Time
	// Host is empty for a note about the whole network.
	Host  string
	Note  string
	Event *trace.Event

	Packet link.Packet
	// To is the host with the packet's destination MAC, if there is one.
	To string
	// Lost says that To is another host, whose device has not received the packet.
	Lost bool
}

// IsPacket reports whether the entry is a packet.
func (e *Entry) IsPacket() bool { return len(e.Packet.Data) > 0 }

// packetKey recognises a packet at its receiver.
type packetKey struct {
	src  netip.Addr
	icrc [roce.ICRCLen]byte
}

func keyOf(p *link.Packet) packetKey {
	k := packetKey{src: p.Header.Src}
	copy(k.icrc[:], p.Data[max(len(p.Data)-roce.ICRCLen, 0):])
	return k
}

// Timeline keeps the latest entries. It is safe for concurrent use.
type Timeline struct {
	limit int

	mu    sync.Mutex
	hosts []string
	byMAC map[roce.MAC]string
	// entries is a ring once it has limit. A new entry reuses the buffer of the one that it replaces.
	entries  []Entry
	total    int
	inFlight map[packetKey]int // the place of each packet that has yet to arrive
	stopped  bool
}

// New returns a timeline that keeps limit entries.
func New(limit int) *Timeline {
	return &Timeline{limit: limit, byMAC: map[roce.MAC]string{}, inFlight: map[packetKey]int{}}
}

// Tap returns the tap for a host's interface. Lifelines are in the order of these calls.
func (t *Timeline) Tap(host string, mac roce.MAC) link.Tap {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byMAC[mac] != host {
		t.hosts, t.byMAC[mac] = append(t.hosts, host), host
	}
	return func(r link.Record) {
		key := keyOf(&r.Packet)
		t.mu.Lock()
		defer t.mu.Unlock()
		// Once an equal packet has been sent, an arrival is taken for that one's.
		if i, ok := t.inFlight[key]; ok {
			t.entries[i].Lost = r.Direction == link.Sent
			delete(t.inFlight, key)
		}
		if r.Direction == link.Sent {
			to := t.byMAC[r.Packet.Header.DstMAC]
			t.addLocked(Entry{Time: r.Time, Host: host, Packet: r.Packet, To: to, Lost: to != "" && to != host})
		}
	}
}

// Note adds text about a host, or about the network if host is "".
func (t *Timeline) Note(host, text string) { t.add(Entry{Time: time.Now(), Host: host, Note: text}) }

// Event adds an event of a host's trace.
func (t *Timeline) Event(host string, e trace.Event) {
	t.add(Entry{Time: e.Time, Host: host, Event: &e})
}

func (t *Timeline) add(e Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.addLocked(e)
}

func (t *Timeline) addLocked(e Entry) {
	if t.stopped {
		return
	}
	i := t.total % t.limit
	if i == len(t.entries) {
		t.entries = slices.Grow(t.entries, 1)[:i+1]
	} else if old := keyOf(&t.entries[i].Packet); t.inFlight[old] == i {
		delete(t.inFlight, old)
	}
	e.Packet.Data = append(t.entries[i].Packet.Data[:0], e.Packet.Data...)
	if t.entries[i] = e; e.Lost {
		t.inFlight[keyOf(&e.Packet)] = i
	}
	t.total++
}

// Stop ends the record, though its packets can still arrive.
func (t *Timeline) Stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopped = true
}

// Restart forgets the entries, keeps their buffers and the hosts, and records again.
func (t *Timeline) Restart() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.entries, t.total, t.stopped = t.entries[:0], 0, false
	clear(t.inFlight)
}

// Entries stops the record and returns it, oldest first. It is valid until Restart.
func (t *Timeline) Entries() []Entry {
	t.Stop()
	t.mu.Lock()
	defer t.mu.Unlock()
	oldest := t.total % t.limit
	return slices.Concat(t.entries[oldest:], t.entries[:oldest])
}

// WritePcap writes the packets among entries.
func WritePcap(w io.Writer, entries []Entry) error {
	pcap := link.NewPcapWriter(w)
	for _, e := range entries {
		if e.IsPacket() {
			pcap.Record(link.Record{Time: e.Time, Direction: link.Sent, Packet: e.Packet})
		}
	}
	return pcap.Flush()
}

// Draw puts some of the timeline's entries on a ladder. text returns the words for an
// entry, or "" to leave it out; its packet is nil unless the entry is one. Of more
// than two hosts, only those that the entries name get a lifeline.
func (t *Timeline) Draw(l *Ladder, entries []Entry, text func(*Entry, *dissect.Packet) string) {
	t.mu.Lock()
	hosts := t.hosts
	t.mu.Unlock()
	for _, host := range hosts {
		if len(hosts) <= 2 || slices.ContainsFunc(entries, func(e Entry) bool { return e.Host == host || e.To == host }) {
			l.Host(host)
		}
	}
	for _, e := range entries {
		if !e.IsPacket() {
			if words := text(&e, nil); words != "" {
				l.Note(e.Time, e.Host, words)
			}
			continue
		}
		frame := append(e.Packet.Header.AppendFrame(nil, len(e.Packet.Data)), e.Packet.Data...)
		dissect.Dissect(dissect.Frame{Link: dissect.LinkEthernet, Data: frame}, func(p *dissect.Packet) {
			if words := text(&e, p); words != "" {
				l.Arrow(Arrow{Time: e.Time, From: e.Host, To: cmp.Or(e.To, p.Header.Dst.String()), Text: words, Lost: e.Lost})
			}
		})
	}
}
