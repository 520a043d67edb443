// Package conntrack sorts RoCEv2 packets into connections, and finds what went wrong
// in each from the packets alone.
package conntrack

import (
	"cmp"
	"container/list"
	"net/netip"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// maxConnections is how many connections a tracker follows at once.
const maxConnections = 8192

// hopeless is the number of tries without an answer at which a connection counts as failed.
// A capture may well end between one retransmission and its answer.
const hopeless = 3

// key finds a connection: by a direction's destination QP, or by the
// communication ID that src chose.
type key struct {
	src, dst netip.Addr
	kind     keyKind
	id       uint32
	srcQP    uint32 // of datagrams
}

type keyKind uint8

const (
	byQP keyKind = iota
	byDatagram
	byCommID
	bySIDRID
)

// Flow is a connection and the state that it is worked out from. Side 0 is
// From, and side 1 is To.
type Flow struct {
	Connection
	// CommIDs are the communication IDs that the sides chose, or 0.
	CommIDs [2]uint32

	tracker *Tracker
	partOf  *Flow
	sides   [2]activity
	// longestGap is the longest time between two packets since the first request.
	longestGap, longestStall time.Duration

	latest    Sighting // what is known of the packet that is being added
	keys      []key
	place     *list.Element
	mtu       roce.MTU
	requests  [2]requests
	handshake handshake
}

// binding says which connection a key belongs to, and which side its src is.
type binding struct {
	conn *Flow
	side int
}

// Tracker sorts packets into connections. The zero value is ready for use.
type Tracker struct {
	// Evicted, if set, receives the longest idle connection whenever there are
	// too many to follow.
	Evicted func(*Flow)

	bindings  map[key]binding
	recent    list.List // of *Flow, the longest idle first
	now       time.Time // the latest time that the capture is known to have run
	pausers   []*pauser
	lastPause time.Time
}

// Sighting is what a packet means for its connection.
type Sighting struct {
	Flow *Flow
	Side int // the sender's
	// Absorbed is a flow that the packet has shown to be side 1 of Flow, and that is gone now.
	Absorbed *Flow
	// Fault says what the packet shows to be wrong, if anything.
	Fault string
	// Stall describes the gap that the packet ends, if pause frames lie in it.
	Stall string
	// Repeat marks a retransmission, and Fatal a refusal that ends the connection.
	Repeat, Fatal bool
}

// Advance says that the capture was still running at some time.
func (t *Tracker) Advance(now time.Time) {
	if now.After(t.now) {
		t.now = now
	}
}

// Find returns the connection of a packet that has been added, or nil if that is gone.
func (t *Tracker) Find(p *dissect.Packet) *Flow {
	if messageOf(p) == nil {
		return t.bindings[dataKey(p)].conn
	}
	own, peer := messageKeys(p)
	return cmp.Or(t.bindings[peer].conn, t.bindings[own].conn)
}

func dataKey(p *dissect.Packet) key {
	if p.Opcode.Service() == roce.ServiceUD {
		return key{p.Header.Src, p.Header.Dst, byDatagram, p.DestQP, p.SrcQP}
	}
	return key{src: p.Header.Src, dst: p.Header.Dst, id: p.DestQP}
}

// Add takes the next packet.
func (t *Tracker) Add(p *dissect.Packet) Sighting {
	var b binding
	var absorbed *Flow
	switch {
	case messageOf(p) != nil:
		b = t.findByMessage(p)
	case p.Opcode.Service() == roce.ServiceUD:
		b = t.find(p, dataKey(p))
	default:
		b, absorbed = t.findByQP(p)
	}
	c := b.conn
	t.recent.MoveToBack(c.place)
	c.latest = Sighting{Flow: c, Side: b.side, Absorbed: absorbed}
	t.Advance(p.Time)
	c.checkStall(b.side, p)
	c.touch(b.side, p)
	c.LastFrame = p.Frame
	c.Packets++
	if p.ICRC == dissect.ICRCBad {
		c.BadICRCs++
		c.fault(p, "%v sent a packet with a %s", p.Header.Src, p.BadICRC())
	}
	if p.Malformed != "" {
		c.fault(p, "%v sent a malformed packet: %s", p.Header.Src, p.Malformed)
	}
	if messageOf(p) != nil {
		t.addMessage(b, p)
	} else {
		c.addData(b.side, p)
	}
	if p.CutCM == mad.AttrREJ && c.latest.Fault == "" {
		c.latest.Fatal = true
		c.fault(p, "%v rejected a connection, for a reason that the snap length has cut off", p.Header.Src)
	}
	c.Failed = c.Failed || c.latest.Fatal
	seen := c.latest
	c.latest = Sighting{}
	return seen
}

// Connections returns those that have not been evicted, in order of appearance.
func (t *Tracker) Connections() []Connection {
	var all []Connection
	for e := t.recent.Front(); e != nil; e = e.Next() {
		all = append(all, e.Value.(*Flow).Summary())
	}
	slices.SortStableFunc(all, func(a, b Connection) int { return cmp.Compare(a.FirstFrame, b.FirstFrame) })
	return all
}

// find returns the connection with a key, which p starts if there is none.
func (t *Tracker) find(p *dissect.Packet, k key) binding {
	if b, ok := t.bindings[k]; ok {
		return b
	}
	if t.recent.Len() == maxConnections {
		idle := t.recent.Front().Value.(*Flow)
		if t.remove(idle); t.Evicted != nil {
			t.Evicted(idle)
		}
	}
	c := &Flow{tracker: t, Connection: Connection{
		Transport: p.Opcode.Service().String(), FirstFrame: p.Frame,
		From: Endpoint{p.Header.Src, p.SrcQP}, To: Endpoint{p.Header.Dst, p.DestQP},
	}}
	if !p.HasBTH {
		c.Transport = "UDP"
	}
	c.place = t.recent.PushBack(c)
	t.bind(k, binding{c, 0})
	return binding{c, 0}
}

func (t *Tracker) bind(k key, b binding) {
	const maxKeys = 8 // two IDs and two QPs, unless a peer changes its mind
	if t.bindings == nil {
		t.bindings = map[key]binding{}
	}
	if t.bindings[k] != b && len(b.conn.keys) < maxKeys {
		t.bindings[k], b.conn.keys = b, append(b.conn.keys, k)
	}
}

func (t *Tracker) remove(c *Flow) {
	t.recent.Remove(c.place)
	for _, k := range c.keys {
		if t.bindings[k].conn == c {
			delete(t.bindings, k)
		}
	}
}

// End returns From for side 0, and To for side 1.
func (c *Flow) End(side int) *Endpoint {
	if side == 0 {
		return &c.From
	}
	return &c.To
}

// Whole returns the connection that c is, or has turned out to be one direction of.
func (c *Flow) Whole() *Flow { return cmp.Or(c.partOf, c) }
