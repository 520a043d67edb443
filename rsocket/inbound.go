package rsocket

import "github.com/gorxe/gorxe/rxe"

// endlessReceives has a receive for every message. They hold no data, and a message only
// changes counters, so no number of them costs memory.
type endlessReceives struct{}

func (endlessReceives) Take(*rxe.RecvWR) bool { return true }

// Len leaves nothing to flush.
func (endlessReceives) Len() int { return 0 }

// inbound is a connection as the sink of its CQ.
type inbound Conn

// Complete implements [rxe.CompletionSink]. A failure stops the QP, of which package cm tells.
func (c *inbound) Complete(wc rxe.WC) bool {
	if wc.Err != nil {
		return true
	}
	c.mu.Lock()
	s := &c.state
	var reader, writer bool
	if wc.Op.IsRecv() {
		reader, writer = s.receive(&wc)
	} else {
		s.completed, reader, writer = wc.ID, s.readerStalled, true
	}
	c.mu.Unlock()
	if reader {
		c.reading.wake()
	}
	if writer {
		c.writing.wake()
	}
	return true
}

// receive applies a message, and reports whom it concerns.
func (s *state) receive(wc *rxe.WC) (reader, writer bool) {
	switch kind, value := wc.Imm&kindMask, wc.Imm&^kindMask; {
	case s.violation != nil || s.peerClosed:
		return false, false
	case wc.Op != rxe.WCRecvWriteImm:
		s.violation = violation("the peer sent a SEND, where every message is an RDMA WRITE with immediate data")
	case kind == kindData:
		if s.violation = s.checkData(value, wc.ByteLen); s.violation == nil {
			s.received += uint64(value)
			s.messages++
			return true, false
		}
	case kind == kindCredit:
		s.credit, s.credited = uint16(value), true
		return false, true
	case wc.Imm == msgDisconnect:
		s.peerClosed, s.peerWriteClosed = true, true
	case wc.Imm == msgShutdown:
		s.peerWriteClosed = true
	case kind == kindControl, kind == kindIOMap:
		return false, false
	default:
		s.violation = violation("the peer sent a message of the reserved type %d", kind>>29)
	}
	return true, true
}

func (s *state) checkData(announced uint32, written int) error {
	switch {
	case s.peerWriteClosed:
		return violation("the peer sent data after the end of its stream")
	case int(announced) != written:
		return violation("the peer announced %d bytes with a WRITE of %d", announced, written)
	case uint64(announced) > s.room-s.received:
		return violation("the peer sent %d bytes, and had room for %d", announced, s.room-s.received)
	}
	return nil
}
