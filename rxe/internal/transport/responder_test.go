package transport_test

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

func TestResponderReportsAGapOnce(t *testing.T) {
	s := newScript(t)
	write := func(psn roce.PSN) roce.Packet { return at(data(roce.WriteOnly, psn, 1), int(psn), 1) }
	s.buf[2] = 0
	s.send(write(1), write(2))
	s.expectWire("NAK 0x60 0")
	s.send(write(0), write(2))
	s.expectWire("ACK 0", "NAK 0x60 1")
	if s.buf[2] != 0 {
		t.Error("a packet ahead of its turn was executed")
	}
	s.expectDrops(drop.OutOfSequence, 3)
}

func TestResponderReportsWhatReorderingInABatchHasCost(t *testing.T) {
	s := newScript(t)
	write := func(psn roce.PSN) roce.Packet { return at(data(roce.WriteOnly, psn, 1), int(psn), 1) }
	s.sendBatch(write(1), write(0))
	s.expectWire("NAK 0x60 1")
	s.sendBatch(write(1))
	s.expectWire("ACK 1")
	s.sendBatch(write(3), write(4), write(2), write(3))
	s.expectWire("NAK 0x60 4")
	s.sendBatch(write(4), write(6), write(5), write(6))
	s.expectWire("ACK 6")
}

func TestResponderIsNotReady(t *testing.T) {
	s := newScript(t, func(q *transport.QP) { q.MinRNRTimer = 20 })
	s.send(data(roce.SendFirst, 0, 256), data(roce.SendLast, 1, 1))
	s.expectWire("RNR 0")
	if timer := s.packet(0).Syndrome.RNRTimer(); timer != 20 {
		t.Errorf("the NAK has timer %d", timer)
	}
	// A WRITE with immediate data needs its receive only at the end.
	s.send(at(data(roce.WriteFirst, 0, 256), 0, 257), data(roce.WriteLastImm, 1, 1))
	s.expectWire("RNR 1")
	s.postRecv(1, 0, 0)
	s.send(data(roce.WriteLastImm, 1, 1))
	s.expectWire("ACK 1")
	s.expect(1, transport.Success)
}

func TestDuplicatesAreAnsweredButNotExecuted(t *testing.T) {
	s := newScript(t, func(q *transport.QP) { q.MaxDestRdAtomic = 2 })
	clear(s.buf[:16])
	write, read := at(data(roce.WriteOnly, 0, 1), 8, 1), at(data(roce.ReadRequest, 2, 0), 1024, 600)
	add := at(roce.Packet{Opcode: roce.FetchAdd, PSN: 1, SwapAdd: 5}, 0, 0)
	s.send(write, add, read)
	s.expectWire("ACK 0", "ATOMIC_ACK 1", "READ_RESPONSE_FIRST 2 [256]", "READ_RESPONSE_MIDDLE 3 [256]", "READ_RESPONSE_LAST 4 [88]")

	s.buf[8], write.AckReq = 99, false
	s.send(write, add, at(data(roce.ReadRequest, 3, 0), 1280, 344))
	s.expectWire("ACK 0", "ATOMIC_ACK 1", "READ_RESPONSE_FIRST 3 [256]", "READ_RESPONSE_LAST 4 [88]")
	if sum := binary.NativeEndian.Uint64(s.buf); s.buf[8] != 99 || sum != 5 || s.packet(1).Original != 0 {
		t.Errorf("after duplicates the byte is %d, the sum %d, the earlier value %d", s.buf[8], sum, s.packet(1).Original)
	}
	if !bytes.Equal(s.packet(2).Payload, s.buf[1280:1536]) {
		t.Error("the repeated READ returned other bytes")
	}

	// Outside the remembered READ, or pushed out of memory by later ones.
	s.send(at(data(roce.ReadRequest, 3, 0), 1280, 345), at(data(roce.ReadRequest, 3, 0), 0, 344))
	s.send(at(data(roce.ReadRequest, 5, 0), 0, 0), add)
	s.expectWire("READ_RESPONSE_ONLY 5")
}

func TestReadSeesMemoryAsItWasBeforeALaterWrite(t *testing.T) {
	s := newScript(t)
	s.buf[0] = 77
	s.sendBatch(at(data(roce.ReadRequest, 0, 0), 0, 1), at(data(roce.WriteOnly, 1, 1), 0, 1))
	s.expectWire("READ_RESPONSE_ONLY 0 [1]", "ACK 1")
	if got := s.packet(0).Payload[0]; got != 77 || s.buf[0] != 2 {
		t.Errorf("read %d, and memory has %d", got, s.buf[0])
	}
}

func TestLongReadIsAnsweredBeforeLaterAcks(t *testing.T) {
	s := newScript(t)
	s.sendBatch(at(data(roce.ReadRequest, 0, 0), 0, 1<<20), data(roce.WriteOnly, 4096, 0))
	if lines := s.drain(); len(lines) != 4097 || lines[4095] != "READ_RESPONSE_LAST 4095 [256]" || lines[4096] != "ACK 4096" {
		t.Errorf("%d packets, ending in %q", len(lines), lines[len(lines)-2:])
	}
}

func TestEmptyRequestsNeedNoKey(t *testing.T) {
	s := newScript(t)
	s.send(data(roce.WriteOnly, 0, 0), data(roce.ReadRequest, 1, 0))
	s.expectWire("ACK 0", "READ_RESPONSE_ONLY 1")
}

func TestTooManyReadsAtOnce(t *testing.T) {
	s := newScript(t, func(q *transport.QP) { q.MaxDestRdAtomic = 1 })
	s.sendBatch(at(data(roce.ReadRequest, 0, 0), 0, 1<<20), at(data(roce.ReadRequest, 4096, 0), 0, 8))
	if lines := s.drain(); lines[len(lines)-1] != "NAK 0x61 4096" {
		t.Errorf("the last packet is %s", lines[len(lines)-1])
	}
}

func TestCongestionMarksDrawCNPs(t *testing.T) {
	s := newScript(t)
	s.header.TrafficClass = roce.ECNCongested
	s.send(data(roce.WriteOnly, 0, 0), data(roce.WriteOnly, 1, 0))
	s.expectWire("ACK 0", "CNP", "ACK 1")
	if p := s.packet(1); !p.BECN || p.DestQP != scriptQPN || !bytes.Equal(p.Payload, make([]byte, 16)) {
		t.Errorf("the CNP is %+v", p)
	}
	s.sleep(50 * time.Microsecond)
	s.send(data(roce.WriteOnly, 2, 0))
	s.expectWire("ACK 2", "CNP")
}

func TestRepeatedAtomicIsNotMistakenForOneALapAgo(t *testing.T) {
	s := newScript(t)
	clear(s.buf[:8])
	add := at(roce.Packet{Opcode: roce.FetchAdd, SwapAdd: 1}, 0, 0)
	s.send(add)
	// Four READs use up the other sequence numbers. Each is cut short by a repeat.
	for psn := 1; psn < 1<<24; psn += 1 << 22 {
		read := roce.Packet{Opcode: roce.ReadRequest, PSN: roce.PSN(psn), RKey: endlessKey, Length: uint32(min(1<<22, 1<<24-psn) * scriptMTU)}
		short := read
		short.Length = 2 * scriptMTU
		s.sendBatch(read, short)
		s.drain()
	}
	s.send(add, add)
	s.expectWire("ATOMIC_ACK 0", "ATOMIC_ACK 0")
	if first, again := s.packet(0).Original, s.packet(1).Original; first != 1 || again != 1 {
		t.Errorf("the answers are %d and %d, want 1 both times", first, again)
	}
}

// Lengths from 2³¹ up are negative where an int has 32 bits.
func TestLongestLengths(t *testing.T) {
	s := newScript(t)
	read := at(roce.Packet{Opcode: roce.ReadRequest}, 0, 512)
	s.send(read)
	s.drain()
	read = at(roce.Packet{Opcode: roce.ReadRequest, PSN: 1}, 256, 0)
	for _, read.Length = range []uint32{1<<31 - 256, 1 << 31, math.MaxUint32} {
		s.send(read)
		s.expectWire()
	}

	s.postRecv(1, 0, -1)
	s.send(data(roce.SendOnly, 2, 8))
	s.expect(1, transport.Success)

	read.PSN, read.Length = 3, 1<<31
	s.send(read)
	s.expectState(transport.Error)
}

func TestFailedQPFallsSilent(t *testing.T) {
	s := newScript(t)
	s.post(request(1, transport.OpSend, 8))
	s.drain()
	// The READ is too long for one batch, and the request behind it is invalid.
	const packets = 4096
	s.sendBatch(at(roce.Packet{Opcode: roce.ReadRequest}, 0, packets*scriptMTU), data(roce.SendLast, packets, 8))
	if wire := s.drain(); len(wire) >= packets || wire[len(wire)-1] != "NAK 0x61 4096" {
		t.Errorf("%d packets that end in %s, want part of the answer and the NAK", len(wire), wire[len(wire)-1])
	}
	s.expect(1, transport.Flushed)
	s.sleep(time.Minute)
	s.expectWire()
	if s.expectNothing(); s.qp.Counters.Timeouts.Load() != 0 {
		t.Error("the ACK timer outlived the flush")
	}
}

func TestLongAnswerDoesNotHoldBackOwnRequests(t *testing.T) {
	s := newScript(t)
	s.post(request(1, transport.OpSend, 8))
	s.drain()
	const packets = 2048
	s.sendBatch(at(roce.Packet{Opcode: roce.ReadRequest}, 0, packets*scriptMTU), nak(roce.NakSequence, 0))
	wire := s.drain()
	if at := slices.Index(wire, "SEND_ONLY 0 [8]!"); at < 0 || at >= packets || len(wire) != packets+1 {
		t.Errorf("the SEND is packet %d of %d, want it before the end of the answer's %d", at, len(wire), packets)
	}
}

// The requester may have had its answer long ago, and the program its memory back.
func TestLateRepeatOfAReadSparesTheQP(t *testing.T) {
	s := newScript(t)
	read := at(roce.Packet{Opcode: roce.ReadRequest}, 0, 300)
	s.send(read)
	s.drain()
	s.revoked = true
	s.send(read, data(roce.WriteOnly, 2, 0))
	s.expectWire("NAK 0x62 0", "ACK 2")
	s.expectState(transport.RTS)
}
