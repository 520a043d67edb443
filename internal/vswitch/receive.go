package vswitch

import (
	"encoding/binary"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

const (
	// maxForeignBatches bounds the batches for clients alone between two turns of the own device.
	maxForeignBatches = 16
	// noQP is the destination of a packet that is too short to have one.
	noQP = 0
)

// destQP returns the QP that a packet is for.
func destQP(p *link.Packet) uint32 {
	if len(p.Data) < 8 {
		return noQP
	}
	return binary.BigEndian.Uint32(p.Data[4:]) & roce.MulticastQPN
}

// Receive implements [link.Link]. It puts the clients' packets in their rings, and returns the rest.
func (s *Switch) Receive() []link.Packet { return s.receive(s.Link.Receive) }

// ReceiveRuns implements [link.RunCarrier].
func (s *Switch) ReceiveRuns() []link.Packet { return s.receive(s.runs.ReceiveRuns) }

// Self implements [link.RunCarrier].
func (s *Switch) Self() link.Link { return s }

func (s *Switch) receive(next func() []link.Packet) []link.Packet {
	for range maxForeignBatches {
		packets := next()
		own := s.dispatch(packets)
		if len(own) < len(packets) && s.spinner != nil {
			s.spins.Store(0)
		}
		if len(own) > 0 || len(packets) == 0 {
			return own
		}
	}
	s.Wake()
	return nil
}

// Wait implements [link.Link]. After packets for a client it stays a moment for the
// next, as the own device does for its own.
func (s *Switch) Wait() error {
	if try := s.spins.Load(); try >= 0 {
		if s.spinner.Spin(int(try)) {
			s.spins.Add(1)
			return nil
		}
		s.spins.Store(-1)
	}
	return s.Link.Wait()
}

// dispatch moves the own device's packets to the front, and returns them.
func (s *Switch) dispatch(packets []link.Packet) []link.Packet {
	kept, shared := 0, s.attached.Load() > 0
	for next := 0; next < len(packets); {
		start, qpn := next, destQP(&packets[next])
		verdict, dst := packets[start].Verdict, packets[start].Header.Dst
		for next++; next < len(packets) && qpn != roce.GSIQPN; next++ {
			if p := &packets[next]; destQP(p) != qpn || p.Verdict != verdict || qpn == roce.MulticastQPN && p.Header.Dst != dst {
				break
			}
		}
		run, own := packets[start:next], true
		switch {
		case verdict != link.VerdictAdmitted: // the own device counts it
		case qpn == roce.GSIQPN:
			own = s.dispatchMAD(run)
		case shared:
			own = s.dispatchRun(qpn, run)
		}
		if own && kept != start {
			copy(packets[kept:], run)
		}
		if own {
			kept += len(run)
		}
	}
	return packets[:kept]
}

// dispatchMAD handles one packet for QP1, and reports whether it is the own device's.
func (s *Switch) dispatchMAD(packet []link.Packet) (own bool) {
	to, answer := s.routeMAD(&packet[0])
	switch to {
	case s.own:
		return true
	case nil:
		s.traffic.received(packet)
		s.transmit([]link.Packet{answer})
	default:
		s.mu.RLock()
		defer s.mu.RUnlock()
		if _, there := s.clients[to]; there {
			s.deliverLocked(to, packet)
		}
	}
	return false
}

// dispatchRun handles packets for one QP or group, and reports whether the own device gets them.
func (s *Switch) dispatchRun(qpn uint32, run []link.Packet) (own bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if group := run[0].Header.Dst; qpn == roce.MulticastQPN {
		for m := range s.groups[group] {
			if m != s.own {
				s.deliverLocked(m, run)
			}
		}
		return len(s.groups[group]) == 0 || s.groups[group][s.own] > 0
	}
	to := s.blocks[attach.Block(qpn)]
	if to == nil || to == s.own {
		return true
	}
	s.deliverLocked(to, run)
	return false
}

func (s *Switch) deliverLocked(to *member, packets []link.Packet) {
	n, wake := to.files.FromDaemon.Write(packets)
	if wake {
		to.files.Bell.Ring()
	}
	s.traffic.received(packets[:n])
	s.traffic.ringFull.add(link.Count(packets[n:]), &packets[len(packets)-1])
}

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
