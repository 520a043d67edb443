package vswitch

import (
	"encoding/binary"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// admit returns those of a record's packets that the client may send, at the front of
// run. They have one header, which must be the host's.
func (s *Switch) admit(m *member, run []link.Packet) []link.Packet {
	h := &run[0].Header
	iface, ours := s.addresses.Load().interfaces[source{h.Src, run[0].Interface}]
	if !ours || h.Src.Is4() != h.Dst.Is4() || h.Dst.IsUnspecified() || h.IPFlags&^roce.DontFragment != 0 || h.Surplus != 0 {
		s.traffic.forbidden.add(len(run), &run[0])
		return nil
	}
	kept := 0
	for i := range run {
		p := &run[i]
		if !s.admitPacket(m, p) {
			s.traffic.forbidden.add(1, p)
			continue
		}
		p.Header.SrcMAC, p.Header.VLAN, p.Header.Checksum, p.Mark = iface.MAC, iface.VLAN, 0, m.tag
		if kept != i {
			run[kept] = *p
		}
		kept++
	}
	return run[:kept]
}

// admitPacket checks the names in a packet. RC and UC packets name no source QP.
func (s *Switch) admitPacket(m *member, p *link.Packet) bool {
	const srcQPOffset = 16 // in the datagram header, which follows the BTH
	if len(p.Data) == 0 || len(p.Data) > roce.MaxTransportLen {
		return false
	}
	op, dest := roce.Opcode(p.Data[0]), destQP(p)
	if !op.Valid() || len(p.Data) < op.HeaderLen()+roce.ICRCLen {
		return false
	}
	if op.Service() != roce.ServiceUD {
		return dest != roce.GSIQPN
	}
	src := binary.BigEndian.Uint32(p.Data[srcQPOffset:]) & roce.MulticastQPN
	if src == roce.GSIQPN || dest == roce.GSIQPN {
		return src == dest && s.admitMAD(m, p)
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	// A QP's last datagrams may still be in the ring when its number comes back.
	block := attach.Block(src)
	return s.blocks[block] == m || s.blocks[block] == nil && block == m.lastReleased && block != 0
}
