package transport_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// probing returns a script whose QP probes, and has measured a short round trip.
func probing(t *testing.T, adjust ...func(*transport.QP)) *script {
	t.Helper()
	s := newScript(t, adjust...)
	s.qp.Probes = true
	s.post(request(1, transport.OpSend, 8))
	s.sleep(100 * time.Microsecond)
	s.send(ack(0))
	s.expect(1, transport.Success)
	s.drain()
	return s
}

func TestProbesRecoverALostTailAndCostNoRetries(t *testing.T) {
	s := probing(t, func(q *transport.QP) { q.RetryCount = 0 })
	s.post(request(2, transport.OpWrite, 1024))
	s.drain()
	s.sleep(time.Millisecond)
	s.expectWire("WRITE_FIRST 1 [256]!", "WRITE_LAST 4 [256]!")
	s.send(nak(roce.NakSequence, 3)) // which would end a QP that had to spend a retry
	s.expectWire("WRITE_MIDDLE 3 [256]", "WRITE_LAST 4 [256]!")

	s.sleep(ackTimeout - 1)
	if n := len(s.drain()); n != 2*6 {
		t.Errorf("%d probe packets before the timeout, want 6 probes of 2 at doubling intervals", n)
	}
	s.expectNothing()
	s.sleep(time.Nanosecond)
	s.expect(2, transport.RetryExceeded)
}

func TestProbeThatCannotLeaveFailsNothing(t *testing.T) {
	s := probing(t)
	s.post(request(2, transport.OpSend, 8))
	s.expectWire("SEND_ONLY 1 [8]!")
	s.linkErr = errors.New("down")
	s.sleep(ackTimeout / 2)
	s.expectNothing()
	s.linkErr = nil
	s.send(ack(1))
	s.expect(2, transport.Success)
}

func TestProbeThatCannotReadItsDataFailsNothing(t *testing.T) {
	s := probing(t)
	s.post(request(2, transport.OpSend, 8))
	s.expectWire("SEND_ONLY 1 [8]!")
	s.revoked = true
	s.sleep(ackTimeout / 2)
	s.expectWire()
	s.send(ack(1))
	s.expect(2, transport.Success)
}

// A peer that was slow answers the request and then each probe of it.
func TestRNRNaksThatProbesDrewAreFree(t *testing.T) {
	s := probing(t, func(q *transport.QP) { q.RNRRetry = 1 })
	s.post(request(2, transport.OpSend, 8))
	s.sleep(7 * time.Millisecond)
	s.expectWire("SEND_ONLY 1 [8]!", "SEND_ONLY 1 [8]!", "SEND_ONLY 1 [8]!", "SEND_ONLY 1 [8]!")
	for range 4 {
		s.send(nak(roce.RNRNak(1), 1))
		s.sleep(50 * time.Microsecond)
	}
	s.expectNothing()
	s.send(nak(roce.RNRNak(1), 1))
	s.expect(2, transport.RNRRetryExceeded)
}

// Kernel rxe would never again send packets 3 to 7 after a request for packet 8.
func TestProbeOfAReadAsksOnlyForTheFirstMissingPacket(t *testing.T) {
	s := probing(t)
	s.post(request(2, transport.OpRead, 8*scriptMTU))
	s.expectWire("READ_REQUEST 1 for 2048!")
	s.sleep(time.Millisecond)
	s.expectWire()
	s.answer(1, 3)
	s.sleep(2 * time.Millisecond)
	s.expectWire("READ_REQUEST 3 for 256!")
	s.send(roce.Packet{Opcode: roce.ReadResponseLast, PSN: 3, Payload: make([]byte, scriptMTU)})
	s.expectWire("READ_REQUEST 4 for 1280!")
}

func TestGapInRepeatedAnswersIsNoticedAtOnce(t *testing.T) {
	s := probing(t)
	s.post(request(2, transport.OpRead, 4*scriptMTU))
	s.expectWire("READ_REQUEST 1 for 1024!")
	s.answer(2, 5)
	s.expectWire("READ_REQUEST 1 for 1024!")
	s.answer(2, 3)
	s.expectWire("READ_REQUEST 1 for 1024!")
}

func TestAnswerToAProbeDoesNotDelayTheNextProbe(t *testing.T) {
	s := probing(t)
	for psn := roce.PSN(1); psn < 4; psn++ {
		s.post(request(2, transport.OpSend, 8))
		s.drain()
		s.sleep(time.Millisecond)
		s.expectWire(fmt.Sprintf("SEND_ONLY %d [8]!", psn))
		s.send(ack(psn))
	}
}

func TestProbeBeforeALongReadStillDrawsANak(t *testing.T) {
	s := probing(t)
	s.post(request(2, transport.OpWrite, 3*scriptMTU), request(3, transport.OpRead, 2*scriptMTU))
	s.drain()
	s.sleep(time.Millisecond)
	s.expectWire("WRITE_FIRST 1 [256]!", "WRITE_LAST 3 [256]!")
}

// Kernel rxe could answer a probe of either READ with a fatal NAK.
func TestEmptyRequestsAreKeptApartFromProbesOfReads(t *testing.T) {
	s := probing(t)
	s.post(request(2, transport.OpRead, scriptMTU), request(3, transport.OpRead, 0))
	s.expectWire("READ_REQUEST 1 for 256!")
	s.answer(1, 2)
	if n := len(s.drain()); n != 1 {
		t.Fatalf("%d packets follow the answer, want the empty READ", n)
	}
	s.sleep(ackTimeout - 1)
	s.expectWire()
}
