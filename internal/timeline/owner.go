package timeline

import (
	"cmp"
	"time"

	"github.com/gorxe/gorxe/internal/conntrack"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/recent"
	"github.com/gorxe/gorxe/rxe/trace"
)

// subject is a QP, a CM ID or another object. Events name its process and packets its
// connection, in either order, so rows point to it and are resolved at the end.
type subject struct {
	process string // from an event
	sender  string // the process that its entries came from
	object  trace.Object
	conn    *conn
	side    int
}

// conn is a connection with what only a timeline knows of it. Its arrays are by side.
type conn struct {
	flow     *conntrack.Flow
	hosts    [2]string
	qps, ids [2]*subject
	lost     int
	order    int // of its first packet
	partOf   *conn
	last     time.Time // of its packets
	// failed is set once the connection's last packets have been kept for a failure.
	failed bool
}

// number is a QP number or a communication ID on a host.
type number struct {
	host string
	n    uint32
}

type objectKey struct {
	host   string
	stream int
	object trace.Object
}

// owners finds the connection and the process behind packets and events.
type owners struct {
	tracker  conntrack.Tracker
	objects  recent.Map[objectKey, *subject]
	qps, ids recent.Map[number, *subject]
	// conns has an entry for each flow that the tracker follows.
	conns map[*conntrack.Flow]*conn
	// seen counts the connections, and failed those that the tracker has let go of and that had failed.
	seen, failed int
	started      int
}

// ofEvent returns the subject of an event or a finding, or nil.
func (o *owners) ofEvent(e *Entry) *subject {
	var event trace.Event
	if e.Event != nil {
		event = *e.Event
	} else if e.Finding != nil {
		event.Object = e.Finding.Object
	}
	if event.Name == trace.PacketDrop && (event.Status == "send_failed" || event.Status == "send_queue_full" || event.Status == "no_route") {
		return nil // its QPN is the peer's
	}
	if event.Object == (trace.Object{}) {
		s, _ := o.qps.Get(number{e.Host, event.QPN})
		return s
	}
	key := objectKey{e.Host, e.stream, event.Object}
	s, known := o.objects.Get(key)
	if !known {
		s = &subject{object: event.Object}
	}
	switch {
	case event.Object.Kind == trace.KindQP && event.QPN != 0:
		adopt(&o.qps, number{e.Host, event.QPN}, s)
	case event.Object.Kind == trace.KindID && event.LocalID != 0:
		adopt(&o.ids, number{e.Host, event.LocalID}, s)
	}
	o.objects.Put(key, s)
	if s.process == "" && event.PID != 0 {
		s.process = ProcessName(event.Process, event.PID)
	}
	s.sender = e.Process
	return s
}

// adopt gives s a number, and the connection that packets have shown for it.
func adopt(numbers *recent.Map[number, *subject], n number, s *subject) {
	if old, _ := numbers.Get(n); old != nil && old.object == (trace.Object{}) {
		c := old.conn
		s.conn, s.side = c, old.side
		if c.qps[s.side] == old {
			c.qps[s.side] = s
		} else {
			c.ids[s.side] = s
		}
	}
	numbers.Put(n, s)
}

// ofPacket returns the connection of a packet between two hosts.
func (o *owners) ofPacket(p *dissect.Packet, from, to string) (*conn, conntrack.Sighting) {
	if o.conns == nil {
		o.conns = map[*conntrack.Flow]*conn{}
		o.tracker.Evicted = func(f *conntrack.Flow) {
			if delete(o.conns, f); f.Summary().Failed {
				o.failed++
			}
		}
	}
	seen := o.tracker.Add(p)
	c := o.conns[seen.Flow]
	if c == nil {
		o.started++
		c = &conn{flow: seen.Flow, order: o.started}
		o.conns[seen.Flow] = c
		o.seen++
	}
	if part := o.conns[seen.Absorbed]; part != nil {
		delete(o.conns, seen.Absorbed)
		part.partOf, c.lost = c, c.lost+part.lost
		o.seen--
	}
	c.last = p.Time
	c.hosts[seen.Side], c.hosts[1-seen.Side] = from, cmp.Or(to, c.hosts[1-seen.Side])
	for side, host := range c.hosts {
		if host == "" { // it has no events
			continue
		}
		if qp := c.flow.End(side).QP; c.qps[side] == nil && qp != 0 {
			c.qps[side] = c.claim(&o.qps, side, qp)
		}
		if id := c.flow.CommIDs[side]; c.ids[side] == nil && id != 0 {
			c.ids[side] = c.claim(&o.ids, side, id)
		}
	}
	return c, seen
}

// claim returns the subject that has a number at one end of c.
func (c *conn) claim(numbers *recent.Map[number, *subject], side int, n uint32) *subject {
	key := number{c.hosts[side], n}
	s, known := numbers.Get(key)
	if !known {
		s = new(subject)
	}
	s.conn, s.side = c, side
	numbers.Put(key, s)
	return s
}

// whole returns the connection that c is, or has turned out to be one direction of,
// and what a side of c is there.
func (c *conn) whole(side int) (*conn, int) {
	if c == nil || c.partOf == nil {
		return c, side
	}
	return c.partOf, 1 - side
}

// process returns the process at one end, or "".
func (c *conn) process(side int) string {
	qp, id := cmp.Or(c.qps[side], new(subject)), cmp.Or(c.ids[side], new(subject))
	return cmp.Or(qp.process, id.process, qp.sender, id.sender)
}
