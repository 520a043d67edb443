package decode

import (
	"cmp"
	"container/list"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// maxConnections is how many connections a tracker follows at once.
const maxConnections = 8192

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

// tracked is a connection and the state that it is worked out from. Side 0 is
// From, and side 1 is To.
type tracked struct {
	connection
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

// tracker sorts packets into connections. The zero value is ready for use.
type tracker struct {
	// evicted, if set, receives the longest idle connection whenever there are
	// too many to follow.
	evicted func(connection)

	bindings map[key]binding
	recent   list.List // of *tracked, the longest idle first
}

// add takes the next packet.
func (t *tracker) add(p *dissect.Packet) {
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
	if p.ICRC == dissect.ICRCBad {
		c.BadICRCs++
		c.fault(p, "%v sent a packet with a %s", p.Header.Src, p.BadICRC())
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

// connections returns those that have not been evicted, in order of appearance.
func (t *tracker) connections() []connection {
	var all []connection
	for e := t.recent.Front(); e != nil; e = e.Next() {
		all = append(all, e.Value.(*tracked).summary())
	}
	slices.SortStableFunc(all, func(a, b connection) int { return cmp.Compare(a.FirstFrame, b.FirstFrame) })
	return all
}

// find returns the connection with a key, which p starts if there is none.
func (t *tracker) find(p *dissect.Packet, k key) binding {
	if b, ok := t.bindings[k]; ok {
		return b
	}
	if t.recent.Len() == maxConnections {
		idle := t.recent.Front().Value.(*tracked)
		if t.remove(idle); t.evicted != nil {
			t.evicted(idle.summary())
		}
	}
	c := &tracked{connection: connection{
		Transport: p.Opcode.Service().String(), FirstFrame: p.Frame,
		From: endpoint{p.Header.Src, p.SrcQP}, To: endpoint{p.Header.Dst, p.DestQP},
	}}
	if !p.HasBTH {
		c.Transport = "UDP"
	}
	c.place = t.recent.PushBack(c)
	t.bind(k, binding{c, 0})
	return binding{c, 0}
}

func (t *tracker) bind(k key, b binding) {
	const maxKeys = 8 // two IDs and two QPs, unless a peer changes its mind
	if t.bindings == nil {
		t.bindings = map[key]binding{}
	}
	if t.bindings[k] != b && len(b.conn.keys) < maxKeys {
		t.bindings[k], b.conn.keys = b, append(b.conn.keys, k)
	}
}

func (t *tracker) remove(c *tracked) {
	t.recent.Remove(c.place)
	for _, k := range c.keys {
		if t.bindings[k].conn == c {
			delete(t.bindings, k)
		}
	}
}

func (c *tracked) fault(p *dissect.Packet, format string, args ...any) {
	if c.Fault == "" {
		c.Fault, c.FaultFrame = fmt.Sprintf(format, args...), p.Frame
	}
}

func (c *tracked) end(side int) *endpoint {
	if side == 0 {
		return &c.From
	}
	return &c.To
}

func (c *tracked) summary() connection {
	s := c.connection
	parts := []string{c.requests[0].outcome(c.From), c.requests[1].outcome(c.To), c.handshake.outcome()}
	s.Outcome = strings.Join(slices.DeleteFunc(parts, func(s string) bool { return s == "" }), "; ")
	return s
}
