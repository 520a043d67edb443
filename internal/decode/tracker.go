package decode

import (
	"cmp"
	"container/list"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// maxConnections is how many connections a Tracker follows at once.
const maxConnections = 8192

// Endpoint is one end of a connection. QP is 0 if no packet has named it.
type Endpoint struct {
	Addr netip.Addr `json:"addr"`
	QP   uint32     `json:"qp,omitempty"`
}

func (e Endpoint) String() string {
	if e.QP == 0 {
		return e.Addr.String()
	}
	return fmt.Sprintf("%v qp %#x", e.Addr, e.QP)
}

// Connection sums up the traffic between two QPs, with the CM messages about them.
type Connection struct {
	// Transport is "RC", "UC", "UD" or "SIDR", or the service of a stray packet.
	Transport string `json:"transport"`
	// From sent the first packet.
	From Endpoint `json:"from"`
	To   Endpoint `json:"to"`
	// Service is what the CM's request asked for, such as "tcp/7174".
	Service string `json:"service,omitempty"`

	FirstFrame  int `json:"first_frame"`
	LastFrame   int `json:"last_frame"`
	Packets     int `json:"packets"`
	Bytes       int `json:"bytes"` // of payload, repeats included and CM messages not
	Retransmits int `json:"retransmits"`
	NAKs        int `json:"naks"`
	BadICRCs    int `json:"bad_icrcs"`
	CNPs        int `json:"cnps"`

	// Fault is the first thing that went wrong, if anything did, in FaultFrame.
	Fault      string `json:"fault,omitempty"`
	FaultFrame int    `json:"fault_frame,omitempty"`
	// Outcome is how things stood after the last packet, if there is something to say.
	Outcome string `json:"outcome,omitempty"`
}

// Lines describes the connection: a heading, then details.
func (c *Connection) Lines() []string {
	head := fmt.Sprintf("%s %v to %v", c.Transport, c.From, c.To)
	if c.Service != "" {
		head += ", service " + c.Service
	}
	counts := []string{fmt.Sprintf("frames %d-%d: %s, %s", c.FirstFrame, c.LastFrame, count(c.Packets, "packet"), count(c.Bytes, "byte"))}
	for i, n := range []int{c.Retransmits, c.NAKs, c.BadICRCs, c.CNPs} {
		if n > 0 {
			counts = append(counts, count(n, []string{"retransmission", "NAK", "bad ICRC", "congestion notification"}[i]))
		}
	}
	lines := []string{head, strings.Join(counts, ", ")}
	if c.Fault != "" {
		lines = append(lines, fmt.Sprintf("first fault, frame %d: %s", c.FaultFrame, c.Fault))
	}
	if c.Outcome != "" {
		lines = append(lines, "at the end: "+c.Outcome)
	}
	return lines
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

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

// tracked is a Connection and the state that it is worked out from. Side 0 is
// From, and side 1 is To.
type tracked struct {
	Connection
	keys      []key
	place     *list.Element
	mtu       roce.MTU
	requests  [2]requests
	handshake handshake
}

// binding says which connection a key belongs to, and which side its src is.
type binding struct {
	conn *tracked
	side int
}

// Tracker sorts packets into connections. The zero value is ready for use.
type Tracker struct {
	// Evicted, if set, receives the longest idle connection whenever there are
	// too many to follow.
	Evicted func(Connection)

	bindings map[key]binding
	recent   list.List // of *tracked, the longest idle first
}

// Add takes the next packet.
func (t *Tracker) Add(p *Packet) {
	var b binding
	switch {
	case p.CM != nil:
		b = t.findByMessage(p)
	case p.Opcode.Service() == roce.ServiceUD:
		b = t.find(p, key{p.Header.Src, p.Header.Dst, byDatagram, p.DestQP, p.SrcQP})
	default:
		b = t.findByQP(p)
	}
	c := b.conn
	t.recent.MoveToBack(c.place)
	c.LastFrame = p.Frame
	c.Packets++
	if p.ICRC == ICRCBad {
		c.BadICRCs++
		c.fault(p, "%v sent a packet with a %s", p.Header.Src, p.badICRC())
	}
	if p.Malformed != "" {
		c.fault(p, "%v sent a malformed packet: %s", p.Header.Src, p.Malformed)
	}
	if p.CutCM == mad.AttrREJ {
		c.fault(p, "%v rejected a connection, for a reason that the snap length has cut off", p.Header.Src)
	}
	if p.CM != nil {
		t.addMessage(b, p)
	} else {
		c.addData(b.side, p)
	}
}

// Connections returns those that have not been evicted, in order of appearance.
func (t *Tracker) Connections() []Connection {
	var all []Connection
	for e := t.recent.Front(); e != nil; e = e.Next() {
		all = append(all, e.Value.(*tracked).summary())
	}
	slices.SortStableFunc(all, func(a, b Connection) int { return cmp.Compare(a.FirstFrame, b.FirstFrame) })
	return all
}

// find returns the connection with a key, which p starts if there is none.
func (t *Tracker) find(p *Packet, k key) binding {
	if b, ok := t.bindings[k]; ok {
		return b
	}
	if t.recent.Len() == maxConnections {
		idle := t.recent.Front().Value.(*tracked)
		if t.remove(idle); t.Evicted != nil {
			t.Evicted(idle.summary())
		}
	}
	c := &tracked{Connection: Connection{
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

func (t *Tracker) remove(c *tracked) {
	t.recent.Remove(c.place)
	for _, k := range c.keys {
		if t.bindings[k].conn == c {
			delete(t.bindings, k)
		}
	}
}

func (c *tracked) fault(p *Packet, format string, args ...any) {
	if c.Fault == "" {
		c.Fault, c.FaultFrame = fmt.Sprintf(format, args...), p.Frame
	}
}

func (c *tracked) end(side int) *Endpoint {
	if side == 0 {
		return &c.From
	}
	return &c.To
}

func (c *tracked) summary() Connection {
	s := c.Connection
	parts := []string{c.requests[0].outcome(c.From), c.requests[1].outcome(c.To), c.handshake.outcome()}
	s.Outcome = strings.Join(slices.DeleteFunc(parts, func(s string) bool { return s == "" }), "; ")
	return s
}
