package vswitch

import (
	"encoding/binary"
	"net/netip"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/link"
)

// parseMAD returns the CM message in a packet for QP1, if an engine would accept one.
func parseMAD(packet *link.Packet) (mad.MAD, bool) {
	var p roce.Packet
	if p.Parse(packet.Data) != nil || p.Opcode != roce.SendOnly.In(roce.ServiceUD) || p.QKey != roce.GSIQKey {
		return mad.MAD{}, false
	}
	m, err := mad.Parse(p.Payload)
	return m, err == nil
}

// routeMAD returns the member that gets a packet for QP1, or nil and the switch's own answer.
// What nobody claims goes to the daemon's own engine.
func (s *Switch) routeMAD(packet *link.Packet) (*member, link.Packet) {
	m, ok := parseMAD(packet)
	if !ok || !intact(packet) || packet.Header.Dst.IsMulticast() {
		return s.own, link.Packet{}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	to, answer := s.routeLocked(packet, m)
	if answer != nil {
		return nil, wayBack(packet).packet(m.TID, answer)
	}
	return to, link.Packet{}
}

func intact(p *link.Packet) bool {
	alt := p.Header
	alt.ID = p.AltID
	return p.Unsealed || roce.Verify(&p.Header, p.Data) || p.HasAltID && roce.Verify(&alt, p.Data)
}

func (s *Switch) routeLocked(packet *link.Packet, m mad.MAD) (*member, mad.Message) {
	sender, receiver := cmports.CommIDs(m.Message)
	key := rowKey{packet.Header.Src, sender}
	r, named := s.rows.byKey[key], s.tags[attach.Tag(receiver)]
	fresh := &row{rowKey: key, request: m.Message.Attribute(), tid: m.TID, way: wayBack(packet)}
	switch msg := m.Message.(type) {
	case *mad.REQ:
		if r != nil && r.state != ended {
			return r.owner, nil
		}
		fresh.qp, fresh.target = remoteQP{msg.GUID, msg.QPN}, s.targetOf(key.peer, packet.Interface, msg.QPN)
		return s.routeRequestLocked(fresh, msg.ServiceID, msg.PrivateData[:])
	case *mad.SIDRREQ:
		return s.routeRequestLocked(fresh, msg.ServiceID, msg.PrivateData[:])
	case *mad.REP:
		fresh.owner, fresh.localID, fresh.qp = named, receiver, remoteQP{msg.GUID, msg.QPN}
		fresh.target = s.targetOf(key.peer, packet.Interface, msg.QPN)
		return s.routeREPLocked(fresh, r)
	case *mad.LAP, *mad.APR: // no engine has alternate paths
		return s.own, nil
	case *mad.REJ:
		if msg.Reason == mad.RejectTimeout && r != nil {
			named = r.owner // its sender may never have learnt our ID
		}
	}
	switch {
	case named == nil:
		return s.own, nil
	case r != nil && r.owner == named && (r.localID == receiver || fresh.request == mad.AttrREJ):
		s.followLocked(r, m)
	case fresh.request == mad.AttrDREQ && s.addresses.Load().isLocal(key.peer):
		// An engine compares only IDs, and that of a peer on another host may end in the sender's tag.
		return nil, &mad.DREP{LocalID: receiver, RemoteID: sender}
	}
	return named, nil
}

// followLocked notes a message from the peer of a connection.
func (s *Switch) followLocked(r *row, m mad.MAD) {
	switch m.Message.(type) {
	case *mad.RTU:
		if r.state == accepted {
			s.rows.advance(r, established)
		}
	case *mad.DREQ:
		if r.live() {
			r.tid = m.TID
			s.rows.advance(r, closing)
		}
	case *mad.REJ, *mad.DREP:
		s.rows.advance(r, ended)
	}
}

// routeRequestLocked finds the listener for a new REQ or SIDR_REQ.
func (s *Switch) routeRequestLocked(r *row, service mad.ServiceID, private []byte) (*member, mad.Message) {
	// The listener checks that the header's address is the packet's, or loopback.
	header, _, _ := mad.ParseIPHeader(private)
	listener, reason, shared := s.listenerLocked(service, s.asBound(header.Dst, source{r.way.header.Src, r.way.iface}))
	if r.owner = listener; listener == nil && !shared {
		r.owner = s.own
	}
	switch {
	case r.request == mad.AttrREQ && s.endStaleLocked(r):
		reason = mad.RejectStaleConnection
	case r.owner != nil:
		s.rows.add(r)
		return r.owner, nil
	case r.request == mad.AttrSIDRREQ && reason == mad.RejectInvalidServiceID:
		return nil, &mad.SIDRREP{RequestID: r.remoteID, Status: mad.SIDRUnsupported}
	case r.request == mad.AttrSIDRREQ:
		return nil, &mad.SIDRREP{RequestID: r.remoteID, Status: mad.SIDRRejected}
	}
	return nil, &mad.REJ{RemoteID: r.remoteID, Reason: reason}
}

// asBound returns an address from a request's header as a binding has it. at is the
// host's end of the request's path.
func (s *Switch) asBound(addr netip.Addr, at source) netip.Addr {
	if addr = addr.Unmap(); addr.IsLinkLocalUnicast() {
		return addr.WithZone(s.addresses.Load().interfaces[at].Name)
	}
	return addr
}

// listenerLocked returns who listens on a port and address, or else why nobody does and
// whether a client holds that port.
func (s *Switch) listenerLocked(service mad.ServiceID, local netip.Addr) (m *member, reason mad.RejectReason, shared bool) {
	m, reason = cmports.Listener(func(yield func(*member, cmports.Binding) bool) {
		for b := range s.ports[service] {
			if shared = shared || b.owner != s.own; !yield(b.owner, b.Binding) {
				return
			}
		}
	}, local)
	return m, reason, shared
}

// routeREPLocked passes a REP to the owner of its request. known is the row with its key, if any.
func (s *Switch) routeREPLocked(r, known *row) (*member, mad.Message) {
	reject := &mad.REJ{LocalID: r.localID, RemoteID: r.remoteID, Subject: mad.SubjectREP, Reason: mad.RejectConsumer}
	switch {
	case r.owner == nil: // it has died since it asked
		return nil, reject
	case known != nil && known.state != ended:
	case s.endStaleLocked(r):
		reject.Reason = mad.RejectStaleConnection
		return nil, reject
	default:
		s.rows.add(r)
	}
	return r.owner, nil
}

// endStaleLocked reports whether another member has a connection to the remote QP of r,
// and has it end that. A member finds its own stale connections.
func (s *Switch) endStaleLocked(r *row) bool {
	old := s.rows.byQP[r.qp]
	if old == nil || old.owner == r.owner || old.state == closing {
		return false
	}
	// A client may name any QP number that is nobody's, and so may two of them.
	if s.addresses.Load().isLocal(r.peer) && s.blocks[attach.Block(r.qp.qpn)] == nil {
		return false
	}
	delete(s.rows.byQP, r.qp)
	if old.owner.client != nil {
		old.owner.tell(attach.Message{Op: attach.OpStale, Number: old.localID})
	} else if manager := s.manager.Load(); manager != nil {
		manager.Stale(old.localID)
	}
	return true
}

// admitMAD reports whether a member's packet for QP1 is a CM message that is the
// member's to send, and notes what it does to its connection.
func (s *Switch) admitMAD(from *member, packet *link.Packet) bool {
	m, ok := parseMAD(packet)
	if !ok {
		return false
	}
	sender, receiver := cmports.CommIDs(m.Message)
	if sender != 0 && attach.Tag(sender) != from.tag {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.rows.byKey[rowKey{packet.Header.Dst, receiver}]
	owned := r != nil && r.owner == from
	switch msg := m.Message.(type) {
	case *mad.REQ:
		return sender != 0 && s.mayOfferLocked(from, msg.GUID, msg.QPN) && s.holdsSourceLocked(from, packet, msg.ServiceID, msg.PrivateData[:])
	case *mad.SIDRREQ:
		return sender != 0 && s.holdsSourceLocked(from, packet, msg.ServiceID, msg.PrivateData[:])
	case *mad.SIDRREP:
		return owned && r.request == mad.AttrSIDRREQ && s.mayOfferLocked(from, s.guid(), msg.QPN) && s.rows.advance(r, ended)
	case *mad.REP:
		if !owned || sender == 0 || r.request != mad.AttrREQ || !s.mayOfferLocked(from, msg.GUID, msg.QPN) {
			return false
		}
		r.localID = sender
		return s.rows.advance(r, accepted)
	case *mad.MRA:
		return owned
	case *mad.RTU:
		return owned && s.rows.advance(r, established)
	case *mad.REJ:
		// The receiver finds one for a timeout by the GUID in it and its sender's ID.
		timeout := msg.Reason == mad.RejectTimeout
		if timeout && binary.BigEndian.Uint64(msg.Info[:]) != s.guid() {
			return false
		}
		return owned && s.rows.advance(r, ended) || timeout && sender != 0
	case *mad.DREQ:
		// Its row may be gone already. A peer checks both IDs, so no other member's connection can match.
		return sender != 0 && (owned || r == nil)
	case *mad.DREP:
		return sender != 0 && (r == nil || owned && s.rows.advance(r, ended))
	}
	return false
}

func (s *Switch) guid() uint64 { return s.device.Load().GUID }

// mayOfferLocked reports whether a member may tell a peer of that QP. The peer would
// take an existing connection to it for stale.
func (s *Switch) mayOfferLocked(m *member, guid uint64, qpn uint32) bool {
	owner := s.blocks[attach.Block(qpn)]
	return guid == s.guid() && (owner == nil || owner == m)
}

// holdsSourceLocked reports whether a request comes from a port of the member's.
func (s *Switch) holdsSourceLocked(m *member, p *link.Packet, service mad.ServiceID, private []byte) bool {
	space, _, ok := service.Split()
	header, _, err := mad.ParseIPHeader(private)
	return ok && err == nil &&
		s.holdsLocked(m, mad.NewServiceID(space, header.Src.Port()), s.asBound(header.Src.Addr(), source{p.Header.Src, p.Interface}))
}
