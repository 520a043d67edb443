package vswitch

import (
	"container/list"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/link"
)

// maxLooseRows bounds a member's rows that are asked, and those that have ended. The oldest
// go first, and a request that is repeated gets a new one.
const maxLooseRows = 8192

// linger is how long an ended row stays at least, and half of how long it stays at most.
const linger = 30 * time.Second

// rowKey names a connection as each of its peer's messages does.
type rowKey struct {
	peer     netip.Addr
	remoteID uint32
}

// remoteQP is a QP of the device with that GUID.
type remoteQP struct {
	guid uint64
	qpn  uint32
}

// target is a QP as the packets for it name it. One of this host's has only its number.
type target struct {
	peer  netip.Addr
	iface int
	qpn   uint32
}

func (s *Switch) targetOf(peer netip.Addr, iface int, qpn uint32) target {
	if s.addresses.Load().isLocal(peer) {
		return target{qpn: qpn}
	}
	return target{peer, iface, qpn}
}

type rowState uint8

const (
	asked       rowState = iota // the owner has a REQ, REP or SIDR_REQ to answer
	accepted                    // it has sent a REP
	established                 // an RTU has passed
	closing                     // the peer has sent a DREQ
	ended
)

// row is what the switch knows of a connection, from the messages that it has carried.
type row struct {
	rowKey
	owner   *member
	state   rowState
	request mad.Attribute // the message that made the row
	localID uint32        // 0 until the owner has named it
	qp      remoteQP
	target  target
	tid     uint64
	way     way
	aged    bool          // it has ended, and a sweep has passed over it
	place   *list.Element // in one of the owner's lists
}

func (r *row) live() bool { return r.state == accepted || r.state == established || r.state == closing }

// teardown returns what the owner would have sent in closing the connection, or nil.
func (r *row) teardown() mad.Message {
	reject := &mad.REJ{LocalID: r.localID, RemoteID: r.remoteID, Subject: mad.SubjectOther, Reason: mad.RejectConsumer}
	switch {
	case r.state == ended:
		return nil
	case r.state == established:
		return &mad.DREQ{LocalID: r.localID, RemoteID: r.remoteID, RemoteQPN: r.qp.qpn}
	case r.state == closing:
		return &mad.DREP{LocalID: r.localID, RemoteID: r.remoteID}
	case r.request == mad.AttrSIDRREQ:
		return &mad.SIDRREP{RequestID: r.remoteID, Status: mad.SIDRRejected}
	case r.request == mad.AttrREP:
		reject.Subject = mad.SubjectREP
	case r.state == asked:
		reject.Subject = mad.SubjectREQ
	}
	return reject
}

// memberRows are a member's rows, oldest first.
type memberRows struct{ live, asked, ended list.List }

func (m *memberRows) listOf(r *row) *list.List {
	switch r.state {
	case asked:
		return &m.asked
	case ended:
		return &m.ended
	default:
		return &m.live
	}
}

func (m *memberRows) all() (all []*row) {
	for _, l := range []*list.List{&m.live, &m.asked, &m.ended} {
		for e := l.Front(); e != nil; e = e.Next() {
			all = append(all, e.Value.(*row))
		}
	}
	return all
}

// rows is the table of connections. The live ones are also in byQP, which finds stale
// connections, and in byTarget, which says who may send to a QP.
type rows struct {
	byKey    map[rowKey]*row
	byQP     map[remoteQP]*row
	byTarget map[target]*row
	sweep    chans.Alarm
	sweeping bool // sweep is set, which it is while any row has ended
}

func newRows(sweep func()) rows {
	return rows{byKey: map[rowKey]*row{}, byQP: map[remoteQP]*row{}, byTarget: map[target]*row{}, sweep: chans.Alarm{Ring: sweep}}
}

// add enters a row that is asked, in place of any with its key.
func (t *rows) add(r *row) {
	if old := t.byKey[r.rowKey]; old != nil {
		t.remove(old)
	}
	t.link(r)
}

func (t *rows) link(r *row) {
	t.byKey[r.rowKey] = r
	l := r.owner.rows.listOf(r)
	if r.place = l.PushBack(r); r.live() {
		t.byQP[r.qp], t.byTarget[r.target] = r, r
	} else if l.Len() > maxLooseRows {
		t.remove(l.Front().Value.(*row))
	}
	if r.state == ended {
		t.sweepLater()
	}
}

func (t *rows) sweepLater() {
	if !t.sweeping {
		t.sweeping = true
		t.sweep.Set(linger)
	}
}

func (t *rows) remove(r *row) {
	delete(t.byKey, r.rowKey)
	r.owner.rows.listOf(r).Remove(r.place)
	if r.live() {
		r.owner.user.give(connections)
	}
	if t.byQP[r.qp] == r {
		delete(t.byQP, r.qp)
	}
	if t.byTarget[r.target] == r {
		delete(t.byTarget, r.target)
	}
}

// advance moves a row on to a later state. It reports false if its owner has too many connections.
func (t *rows) advance(r *row, to rowState) bool {
	next := row{state: to}
	switch {
	case to <= r.state:
	case next.live() && r.live():
		r.state = to
	case next.live() && r.owner.user.take(connections) != nil:
		return false
	default:
		t.remove(r)
		r.state = to
		t.link(r)
	}
	return true
}

// end follows a member's word that a connection is over. The row lingers, since the
// member's last messages may still be in its ring.
func (s *Switch) end(m *member, key rowKey) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r := s.rows.byKey[key]; r != nil && r.owner == m {
		s.rows.advance(r, ended)
	}
}

// sweepRows removes the rows that had ended at the sweep before.
func (s *Switch) sweepRows() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.rows.sweeping = false
	for _, r := range s.rows.byKey {
		switch {
		case r.aged:
			s.rows.remove(r)
		case r.state == ended:
			r.aged = true
			s.rows.sweepLater()
		}
	}
}

// way leads back to the sender of a packet.
type way struct {
	header roce.Header
	iface  int
}

func wayBack(p *link.Packet) way {
	h := &p.Header
	back := roce.Header{
		Src: h.Dst, Dst: h.Src, SrcMAC: h.DstMAC, DstMAC: h.SrcMAC, VLAN: h.VLAN, SrcPort: h.SrcPort,
		TrafficClass: h.TrafficClass &^ roce.ECNMask, HopLimit: 64, FlowLabel: h.FlowLabel,
	}
	if back.Dst.Is4() {
		back.IPFlags = roce.DontFragment
	}
	return way{back, p.Interface}
}

// packet returns a CM message from QP1 to QP1.
func (w way) packet(tid uint64, m mad.Message) link.Packet {
	p := roce.Packet{
		Opcode: roce.SendOnly.In(roce.ServiceUD), PKey: roce.DefaultPKey, DestQP: roce.GSIQPN, SrcQP: roce.GSIQPN, QKey: roce.GSIQKey,
		Payload: mad.MAD{TID: tid, Message: m}.Append(nil),
	}
	return link.Packet{Header: w.header, Data: p.Append(nil, &w.header), Interface: w.iface}
}
