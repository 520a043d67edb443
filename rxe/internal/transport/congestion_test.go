package transport_test

import (
	"testing"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// burst checks how many packets the QP has sent, and returns the last one's PSN.
func (s *script) burst(want int) roce.PSN {
	s.t.Helper()
	if n := len(s.drain()); n != want || !s.packet(n-1).AckReq {
		s.t.Fatalf("a burst of %d packets, want %d with AckReq on the last", n, want)
	}
	return roce.PSN(s.packet(want - 1).PSN.Since(outPSN))
}

func TestWindowFollowsLossMarksAndDelay(t *testing.T) {
	s := newScript(t)
	s.post(request(0, transport.OpWrite, 1<<20))
	s.send(ack(s.burst(11)))
	s.send(ack(s.burst(22)))
	s.send(ack(s.burst(43)))
	s.send(nak(roce.NakSequence, s.burst(86)-85))
	s.send(ack(s.burst(57))) // a third less
	last := s.burst(65)      // and then in steps
	cnp := roce.Packet{Opcode: roce.CNP, Payload: make([]byte, 16)}
	s.send(cnp, cnp, ack(last))
	s.send(ack(s.burst(44)))
	last = s.burst(52)
	s.sleep(8 * time.Millisecond) // a queue of 6 ms would hold three quarters
	s.send(ack(last))
	last = s.burst(40)
	s.sleep(ackTimeout)
	s.burst(2) // the oldest and the newest
	s.send(ack(last))
	s.burst(1)
}

func TestTimeoutAsksBeforeItGoesBack(t *testing.T) {
	s := newScript(t)
	s.post(request(1, transport.OpWrite, 1024))
	s.drain()
	s.sleep(ackTimeout)
	s.expectWire("WRITE_FIRST 0 [256]!", "WRITE_LAST 3 [256]!")
	s.send(nak(roce.NakSequence, 1))
	s.expectWire("WRITE_MIDDLE 1 [256]!")
	s.send(ack(1))
	s.expectWire("WRITE_MIDDLE 2 [256]!", "WRITE_LAST 3 [256]!")
}

// answer sends the READ responses from one PSN up to another.
func (s *script) answer(from, to roce.PSN) {
	for psn := from; psn < to; psn++ {
		s.send(data(roce.ReadResponseMiddle, psn, scriptMTU))
	}
}

func TestLongReadIsAskedForInPieces(t *testing.T) {
	s := newScript(t)
	s.post(request(0, transport.OpRead, 40*scriptMTU))
	s.expectWire("READ_REQUEST 0 for 2816!")
	s.answer(0, 10)
	s.expectWire() // the peer may have one resource, whatever MaxRdAtomic says
	s.answer(10, 11)
	s.expectWire("READ_REQUEST 11 for 5632!")
	s.answer(11, 13)
	s.answer(14, 15)
	s.expectWire("READ_REQUEST 13 for 3840!") // what the window now holds
	s.answer(13, 28)
	s.expectWire("READ_REQUEST 28 for 1280!") // a repeat ends where its piece does
	s.answer(28, 33)
	s.expectWire("READ_REQUEST 33 for 1792!")
	s.answer(33, 40)
	s.expect(0, transport.Success)
}

func TestPiecesOverlapAsFarAsTheProgramsReadsDo(t *testing.T) {
	s := newScript(t)
	s.post(request(0, transport.OpRead, 1<<16), request(1, transport.OpRead, 1<<16))
	s.expectWire("READ_REQUEST 0 for 1536!", "READ_REQUEST 6 for 1280!")
}
