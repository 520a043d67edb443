package rxe_test

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// endless is memory of any size that reads as whatever the buffer held.
type endless struct{}

func (endless) ReadAt(p []byte, _ int64) (int, error)  { return len(p), nil }
func (endless) WriteAt(p []byte, _ int64) (int, error) { return len(p), nil }

func TestRepeatedAtomicIsNotMistakenForOneALapAgo(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		clear(s.buf[:8])
		add := s.at(roce.Packet{Opcode: roce.FetchAdd, SwapAdd: 1}, 0, 0)
		s.send(add)
		// Four READs use up the other sequence numbers. Each is cut short by a repeat.
		key := must(s.pd.RegisterMemory(endless{}, 0, 1<<30, allAccess)).Key()
		for psn := 1; psn < 1<<24; psn += 1 << 22 {
			read := roce.Packet{Opcode: roce.ReadRequest, PSN: roce.PSN(psn), RKey: key, Length: uint32(min(1<<22, 1<<24-psn) * scriptMTU)}
			short := read
			short.Length = 1
			s.sendRaw(s.encode(read), s.encode(short))
			s.drain()
		}
		s.send(add, add)
		s.expectWire("ATOMIC_ACK 0", "ATOMIC_ACK 0")
		if first, again := s.packet(0).Original, s.packet(1).Original; first != 1 || again != 1 {
			s.t.Errorf("the answers are %d and %d, want 1 both times", first, again)
		}
	})
}

func TestResponsesToWhatWasNeverSentAreDropped(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(1, rxe.OpRead, 8))
		s.drain()
		s.send(ack(1), nak(roce.RNRNak(1), 1), nak(roce.NakSequence, 2), data(roce.ReadResponseOnly, 1, 8))
		s.expectDrops("unexpected_response", 4)
		s.expectWire()
		s.expectNothing()
	})
}

// Lengths from 2³¹ up are negative where an int has 32 bits.
func TestLongestLengths(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		read := s.at(roce.Packet{Opcode: roce.ReadRequest}, 0, 512)
		s.send(read)
		s.drain()
		read = s.at(roce.Packet{Opcode: roce.ReadRequest, PSN: 1}, 256, 0)
		for _, read.Length = range []uint32{1<<31 - 256, 1 << 31, math.MaxUint32} {
			s.send(read)
			s.expectWire()
		}

		s.postRecv(s.qp, 1, 0, -1)
		s.send(data(roce.SendOnly, 2, 8))
		s.expect(1, rxe.StatusSuccess)

		read.PSN, read.Length = 3, 1<<31
		s.send(read)
		expectState(s.t, s.qp, rxe.StateError)
	})
}

func TestFailedQPFallsSilent(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(1, rxe.OpSend, 8))
		s.drain()
		// The READ is too long for one turn, and the request behind it is invalid.
		const packets = 4096
		s.sendRaw(s.encode(s.at(roce.Packet{Opcode: roce.ReadRequest}, 0, packets*scriptMTU)), s.encode(data(roce.SendLast, packets, 8)))
		if wire := s.drain(); len(wire) >= packets || wire[len(wire)-1] != "NAK 0x61 4096" {
			s.t.Errorf("%d packets that end in %s, want part of the answer and the NAK", len(wire), wire[len(wire)-1])
		}
		s.expect(1, rxe.StatusFlushed)
		time.Sleep(time.Minute)
		s.expectWire()
		if s.expectNothing(); s.dev.Counters().Timeouts != 0 {
			s.t.Error("the ACK timer outlived the flush")
		}
	})
}

func TestLongAnswerDoesNotHoldBackOwnRequests(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(1, rxe.OpSend, 8))
		s.drain()
		const packets = 2048
		s.sendRaw(s.encode(s.at(roce.Packet{Opcode: roce.ReadRequest}, 0, packets*scriptMTU)), s.encode(nak(roce.NakSequence, 0)))
		wire := s.drain()
		if at := slices.Index(wire, "SEND_ONLY 0 [8]!"); at < 0 || at >= packets || len(wire) != packets+1 {
			s.t.Errorf("the SEND is packet %d of %d, want it before the end of the answer's %d", at, len(wire), packets)
		}
	})
}

// The requester may have had its answer long ago, and the program its memory back.
func TestLateRepeatOfAReadSparesTheQP(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		read := s.at(roce.Packet{Opcode: roce.ReadRequest}, 0, 300)
		s.send(read)
		s.drain()
		check(s.t, s.mr.Close())
		s.send(read, data(roce.WriteOnly, 2, 0))
		s.expectWire("NAK 0x62 0", "ACK 2")
		expectState(s.t, s.qp, rxe.StateRTS)
	})
}

func TestFatalNakOutranksAGap(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.mr = must(s.pd.RegisterMemory(&foreignMemory{}, 0, 8, allAccess))
		s.sendRaw(s.encode(data(roce.WriteOnly, 1, 0)), s.encode(s.at(roce.Packet{Opcode: roce.ReadRequest}, 0, 8)))
		s.expectWire("ACK -1", "NAK 0x62 0")
	})
}
