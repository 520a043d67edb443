package vswitch

import (
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// Stray reports whether a packet is for a QP number that no member has, or had until lately.
func (s *Switch) Stray(p *link.Packet) bool {
	qpn := destQP(p)
	if qpn == noQP || qpn == roce.GSIQPN || qpn == roce.MulticastQPN {
		return false
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	_, leased := s.blocks[attach.Block(qpn)]
	return !leased
}
