package conntrack

import (
	"fmt"
	"time"

	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/roce/mad"
)

// connected is the state from the RTU on.
const connected = "still connected"

// handshake follows the CM messages of one connection.
type handshake struct {
	sent [2][mad.AttrAPR - mad.AttrREQ + 1]struct {
		times int
		last  time.Time
		again suspect // the second time
	}
	// pending is the message that has not been answered, if any, and who sent it.
	pending     mad.Attribute
	pendingSide int
	state       string
	ended       bool
}

// messageOf returns a packet's CM message, as far as it was captured, or nil.
func messageOf(p *dissect.Packet) mad.Message {
	if p.CM != nil {
		return p.CM
	}
	return p.StartOfCM
}

// messageKeys returns the keys of the IDs that a message's sender and receiver chose.
func messageKeys(p *dissect.Packet) (own, peer key) {
	m, kind := messageOf(p), byCommID
	switch m.(type) {
	case *mad.SIDRREQ, *mad.SIDRREP:
		kind = bySIDRID
	}
	local, remote := cmports.CommIDs(m)
	return key{src: p.Header.Src, dst: p.Header.Dst, kind: kind, id: local}, key{src: p.Header.Dst, dst: p.Header.Src, kind: kind, id: remote}
}

func (t *Tracker) findByMessage(p *dissect.Packet) binding {
	own, peer := messageKeys(p)
	local, remote := own.id, peer.id
	b, found := t.bindings[peer]
	if found = found && remote != 0; found {
		b.side = 1 - b.side
	} else if dreq, ok := messageOf(p).(*mad.DREQ); ok && t.bindings[own].conn == nil { // the capture began after the handshake
		b, found = t.bindings[key{src: own.src, dst: own.dst, id: dreq.RemoteQPN}]
	}
	if !found {
		if b = t.find(p, own); b.conn.Packets == 0 {
			b.conn.Transport, b.conn.From.QP, b.conn.To.QP = "CM", 0, 0
		}
	}
	if local != 0 {
		t.bind(own, b)
		b.conn.CommIDs[b.side] = local
	}
	if remote != 0 {
		t.bind(peer, binding{b.conn, 1 - b.side})
	}
	return b
}

func (t *Tracker) addMessage(b binding, p *dissect.Packet) {
	c, h, attr := b.conn, &b.conn.handshake, messageOf(p).Attribute()
	sent := &h.sent[b.side][attr-mad.AttrREQ]
	since := p.Time.Sub(sent.last)
	if sent.times, sent.last = sent.times+1, p.Time; sent.times > 1 {
		c.Retransmits++
		c.latest.Repeat = true
		why := "its answer was lost or late"
		if h.pending == attr {
			why = "no answer came in time"
		}
		s := c.suspect(p, "%v sent its %v again after %v: %s", p.Header.Src, attr, rounded(since), why)
		if sent.times == 2 {
			sent.again = s
		}
		if since >= quick || sent.times >= hopeless {
			c.blame(sent.again)
		}
		return
	}
	switch m := messageOf(p).(type) {
	case *mad.REQ:
		if c.Service, c.mtu = serviceOf(p, m.ServiceID), m.PathMTU; !p.Cut || m.PathMTU != 0 { // which comes after the transport
			c.Transport = m.Transport.String()
		}
		t.bindQP(b, m.QPN)
		h.await(attr, b.side)
	case *mad.REP:
		t.bindQP(b, m.QPN)
		h.await(attr, b.side)
	case *mad.SIDRREQ:
		c.Transport, c.Service = "SIDR", serviceOf(p, m.ServiceID)
		h.await(attr, b.side)
	case *mad.DREQ:
		if !h.ended {
			h.state = fmt.Sprintf("disconnected by %v", p.Header.Src)
		}
		h.await(attr, b.side)
	case *mad.RTU:
		if h.pending != mad.AttrDREQ && !h.ended {
			h.pending, h.state = 0, connected
		}
	case *mad.DREP:
		h.finish(h.state)
	case *mad.REJ:
		if c.latest.Fatal = true; p.Cut && m.Reason == 0 {
			h.finish(fmt.Sprintf("rejected by %v", p.Header.Src))
			break
		}
		c.fault(p, "%v rejected the connection: %v (reason %d)%s", p.Header.Src, m.Reason, m.Reason, dissect.QuotePrivateData(m.PrivateData[:]))
		h.finish(fmt.Sprintf("rejected by %v: %v", p.Header.Src, m.Reason))
	case *mad.SIDRREP:
		if h.finish("resolved"); m.Status != mad.SIDRSuccess {
			c.fault(p, "%v refused the SIDR request: %v (status %d)", p.Header.Src, m.Status, m.Status)
			h.state, c.latest.Fatal = "refused", true
		}
		c.End(b.side).QP = m.QPN
	}
}

func serviceOf(p *dissect.Packet, id mad.ServiceID) string {
	if p.Cut && id == 0 {
		return ""
	}
	return id.String()
}

// bindQP records the QP of b's side.
func (t *Tracker) bindQP(b binding, qpn uint32) {
	own, peer := b.conn.End(b.side), b.conn.End(1-b.side)
	own.QP = qpn
	// A request that is refused must not take a live connection's packets.
	if own.QP != 0 && peer.QP != 0 {
		t.bind(key{src: peer.Addr, dst: own.Addr, id: own.QP}, binding{b.conn, 1 - b.side})
		t.bind(key{src: own.Addr, dst: peer.Addr, id: peer.QP}, b)
	}
}

func (h *handshake) await(attr mad.Attribute, side int) {
	if !h.ended {
		h.pending, h.pendingSide = attr, side
	}
}

func (h *handshake) finish(state string) { h.pending, h.state, h.ended = 0, state, true }

// vainTries returns how often the message that is unanswered has been sent.
func (h *handshake) vainTries() int {
	if h.pending == 0 {
		return 0
	}
	return h.sent[h.pendingSide][h.pending-mad.AttrREQ].times
}

func (h *handshake) outcome() string {
	if h.pending == 0 {
		return h.state
	}
	return "no answer to " + plural.Count(h.vainTries(), h.pending.String())
}
