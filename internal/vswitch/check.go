package vswitch

import (
	"encoding/binary"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// admit returns those of a record's packets that the client may send, at the front of
// run. They have one header, which must be the host's.
func (s *Switch) admit(m *member, run []link.Packet) []link.Packet {
	h := &run[0].Header
	iface, ours := s.addresses.Load().interfaces[source{h.Src, run[0].Interface}]
	if !ours || h.Src.Is4() != h.Dst.Is4() || h.Dst.IsUnspecified() || h.IPFlags&^roce.DontFragment != 0 || h.Surplus != 0 {
		s.traffic.forbidden.add(link.Count(run), &run[0])
		return nil
	}
	kept, reached := 0, uint32(noQP)
	for i := range run {
		p := &run[i]
		if !s.admitPacket(m, p, &reached) {
			s.traffic.forbidden.add(p.Run().Len(), p)
			continue
		}
		p.Header.SrcMAC, p.Header.VLAN, p.Header.Checksum = iface.MAC, iface.VLAN, 0
		private.Set(p, m.tag)
		if kept != i {
			run[kept] = *p
		}
		kept++
	}
	return run[:kept]
}

// admitPacket checks the names in a packet or run. reached is the last connected QP that the
// client was found to have a right to, among packets with that header.
func (s *Switch) admitPacket(m *member, p *link.Packet, reached *uint32) bool {
	const srcQPOffset = 16 // in the datagram header, which follows the BTH
	if !p.ValidRun() || !wellFormed(p.Run()) {
		return false
	}
	op, dest := roce.Opcode(p.Data[0]), destQP(p)
	if op.Service() != roce.ServiceUD {
		if dest != *reached && (dest == roce.GSIQPN || !s.mayReach(m, p, dest)) {
			return false
		}
		*reached = dest
		return true
	}
	src := binary.BigEndian.Uint32(p.Data[srcQPOffset:]) & roce.MulticastQPN
	if src == roce.GSIQPN || dest == roce.GSIQPN {
		return src == dest && s.admitMAD(m, p)
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	// A QP's last datagrams may still be in the ring when its number comes back.
	_, ours := m.blocks[attach.Block(src)]
	return ours
}

// wellFormed reports whether each packet has a RoCE opcode, and a length that suits it.
func wellFormed(run roce.Run) bool {
	for more := true; more; more = len(run.Data) > 0 {
		data := run.First()
		if len(data) == 0 || len(data) > roce.MaxTransportLen {
			return false
		}
		if op := roce.Opcode(data[0]); !op.Valid() || len(data) < op.HeaderLen()+roce.ICRCLen {
			return false
		}
		run.Data = run.Data[len(data):]
	}
	return true
}

// mayReach reports whether a client may send to a connected QP, which cannot tell who does:
// RC and UC packets name no source QP. It may unless that is the far end of another's connection.
func (s *Switch) mayReach(m *member, p *link.Packet, qpn uint32) bool {
	to := s.targetOf(p.Header.Dst, p.Interface, qpn)
	s.mu.RLock()
	defer s.mu.RUnlock()
	r := s.rows.byTarget[to]
	switch {
	case r == nil || r.owner == m || r.state == closing:
		return true
	case to.peer.IsValid():
		// The row may be from before the peer restarted, which only a CM message would show.
		// So it does not hold up its own user.
		return r.owner.user.uid == m.user.uid
	}
	// The row counts only if the QP's owner offered it.
	owner := s.blocks[attach.Block(qpn)]
	return owner == nil || owner.tag != attach.Tag(r.remoteID)
}
