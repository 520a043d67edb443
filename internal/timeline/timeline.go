// Package timeline keeps the packets, trace events and notes of several hosts in one
// order, and knows which packets arrived.
//
//	taps, tracers, other processes → ring of the latest entries → folder → Record
//
// The ring is written as a ladder in text or as a pcap file. The [Record] covers the
// whole run, and package report makes a page of it.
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

// packetKey recognises a packet at its receiver.
type packetKey struct {
	src  netip.Addr
	psn  [3]byte
	icrc [roce.ICRCLen]byte
}

func keyOf(p *link.Packet) packetKey {
	const psnAt = 9
	k := packetKey{src: p.Header.Src}
	copy(k.psn[:], p.Data[min(psnAt, len(p.Data)):])
	copy(k.icrc[:], p.Data[max(len(p.Data)-roce.ICRCLen, 0):])
	return k
}

// Timeline keeps the latest entries whole, and a folded record of those before them.
// Its memory is bounded however long it records. It is safe for concurrent use.
type Timeline struct {
	limit int

	mu      sync.Mutex
	hosts   []string
	byMAC   map[roce.MAC]string
	streams int
	// entries is a ring once it has limit. A new entry reuses the buffer of the one that it replaces.
	entries  []Entry
	total    int
	inFlight map[packetKey]int // the number of each packet in the ring that has yet to arrive
	folder   folder            // has the entries that have left the ring
	record   *Record
	stopped  bool
}

// New returns a timeline that keeps limit entries whole.
func New(limit int) *Timeline {
	return &Timeline{limit: limit, byMAC: map[roce.MAC]string{}, inFlight: map[packetKey]int{}}
}

// Tap returns the tap for a host's interface. Lifelines are in the order of these calls.
// A packet for the host itself counts as having arrived.
func (t *Timeline) Tap(host string, mac roce.MAC) link.Tap { return t.tap(host, mac, false) }

// LoopTap is Tap for a link that shows it the arrival of looped packets too.
func (t *Timeline) LoopTap(host string, mac roce.MAC) link.Tap { return t.tap(host, mac, true) }

func (t *Timeline) tap(host string, mac roce.MAC, seesLooped bool) link.Tap {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byMAC[mac] = host; !slices.Contains(t.hosts, host) {
		t.hosts = append(t.hosts, host)
	}
	return func(r link.Record) {
		key, h := keyOf(&r.Packet), &r.Packet.Header
		t.mu.Lock()
		defer t.mu.Unlock()
		if r.Direction == link.Sent {
			if t.stopped { // an arrival will be that of this packet, and not of an equal one before it
				delete(t.inFlight, key)
			}
			to := t.byMAC[h.DstMAC]
			t.addLocked(Entry{Time: r.Time, Host: host, Packet: r.Packet, To: to, Lost: to != "" && (to != host || seesLooped)})
		} else if from := t.byMAC[h.SrcMAC]; !t.arriveLocked(key) && !r.Packet.Looped && (from == "" || from == host) {
			t.addLocked(Entry{Time: r.Time, Host: from, Packet: r.Packet, To: host})
		}
	}
}

// arriveLocked reports whether a packet was in flight. Of equal ones the latest arrives first.
func (t *Timeline) arriveLocked(key packetKey) bool {
	n, ok := t.inFlight[key]
	if !ok {
		return t.folder.arrive(key)
	}
	e := &t.entries[n%t.limit]
	if e.Lost = false; e.twin > max(t.total-t.limit, 0) {
		t.inFlight[key] = e.twin - 1
	} else {
		delete(t.inFlight, key)
	}
	return true
}

// Note adds a step on a host, or on the network if host is "".
func (t *Timeline) Note(host, text string) { t.Add(Entry{Time: time.Now(), Host: host, Note: text}) }

// Event adds an event of a host's trace.
func (t *Timeline) Event(host string, e trace.Event) {
	t.Add(Entry{Time: e.Time, Host: host, Event: &e})
}

// Add adds an entry that is no packet. It may be older than those before it.
func (t *Timeline) Add(e Entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.addLocked(e)
}

// AddCaptured adds a packet of a capture, between hosts that go by their addresses.
// origin says where it was first seen, if there are several. A timeline that takes captured
// packets must take no others.
func (t *Timeline) AddCaptured(p *dissect.Packet, origin string, lost bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.stopped {
		t.folder.addPacket(&Entry{Time: p.Time, Lost: lost, Note: origin}, p)
	}
}

// EndCapture says until when the capture ran whose packets have been added, so that
// a silence at its end shows.
func (t *Timeline) EndCapture(at time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.folder.tracker.Advance(at)
}

func (t *Timeline) addLocked(e Entry) {
	if t.stopped {
		return
	}
	i := t.total % t.limit
	if i == len(t.entries) {
		t.entries = slices.Grow(t.entries, 1)[:i+1]
	} else {
		old := &t.entries[i]
		if key := keyOf(&old.Packet); old.Lost && t.inFlight[key] == t.total-t.limit {
			delete(t.inFlight, key)
		}
		t.folder.add(old)
	}
	if e.Lost {
		key := keyOf(&e.Packet)
		if n, ok := t.inFlight[key]; ok {
			e.twin = n + 1
		}
		t.inFlight[key] = t.total
	}
	e.Packet.Data = append(t.entries[i].Packet.Data[:0], e.Packet.Data...)
	t.entries[i] = e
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
	t.entries, t.total, t.stopped, t.folder, t.record = t.entries[:0], 0, false, folder{}, nil
	clear(t.inFlight)
}

// Record stops the timeline and returns all of it, folded. closing is what has become
// known only at the end, such as findings; each takes its place by its time. Later
// calls return the same record.
func (t *Timeline) Record(closing ...Entry) *Record {
	entries := append(t.Entries(), closing...)
	slices.SortStableFunc(entries, func(a, b Entry) int { return a.Time.Compare(b.Time) })
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.record == nil {
		for i := range entries {
			t.folder.add(&entries[i])
		}
		t.record = t.folder.record(t.hosts)
	}
	return t.record
}

// Entries stops the timeline and returns its latest entries, oldest first. They are valid until Restart.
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
		p := new(dissect.Packet)
		p.Set(e.Time, &e.Packet.Header, e.Packet.Data)
		if words := text(&e, p); words != "" {
			l.Arrow(Arrow{Time: e.Time, From: cmp.Or(e.Host, p.Header.Src.String()), To: cmp.Or(e.To, p.Header.Dst.String()), Text: words, Lost: e.Lost})
		}
	}
}
