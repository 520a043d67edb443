package transport_test

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

func keeping(budget *transport.ReorderBudget) func(*transport.QP) {
	return func(q *transport.QP) { q.Reorder = budget }
}

// longWrite returns the packets of a WRITE to address 0, and the bytes that they carry.
func longWrite(packets int) (all []roce.Packet, payload []byte) {
	for psn := range roce.PSN(packets) {
		all = append(all, data(roce.WriteMiddle, psn, scriptMTU))
	}
	all[0] = at(data(roce.WriteFirst, 0, scriptMTU), 0, packets*scriptMTU)
	all[packets-1] = data(roce.WriteLast, roce.PSN(packets-1), scriptMTU)
	for _, p := range all {
		payload = append(payload, p.Payload...)
	}
	return all, payload
}

func TestFillingAGapAcknowledgesWhatFollowed(t *testing.T) {
	s := newScript(t, keeping(new(transport.ReorderBudget)))
	w, payload := longWrite(20)
	s.sendBatch(slices.Concat(w[:3], w[4:9], w[11:])...)
	s.expectWire("NAK 0x60 3")
	if bytes.Equal(s.buf[4*scriptMTU:][:scriptMTU], w[4].Payload) {
		t.Error("a packet ahead of its turn was executed")
	}
	s.send(w[3])
	s.expectWire("NAK 0x60 9")
	s.sendBatch(w[9:14]...) // as from a requester that goes back
	s.expectWire("ACK 19")
	if !bytes.Equal(s.buf[:len(payload)], payload) || s.qp.Deadline() != 0 {
		t.Errorf("the memory differs, or a timer runs until %v", s.qp.Deadline())
	}
	s.expectDrops(drop.OutOfSequence, 0)
	s.expectDrops(drop.DuplicateRequest, 3)
}

// Each NAK would have the peer go back once more.
func TestLongGapThatIsBeingFilledDrawsNoMoreNAKs(t *testing.T) {
	s := newScript(t, keeping(new(transport.ReorderBudget)))
	w, _ := longWrite(20)
	s.sendBatch(slices.Concat(w[:1], w[9:12], w[13:])...)
	s.expectWire("NAK 0x60 1")
	s.send(w[1:5]...)
	s.expectWire()
	s.send(w[6]) // the one before it is lost again
	s.expectWire("NAK 0x60 5")
	s.send(w[5:9]...)
	s.expectWire("NAK 0x60 12")
}

func TestKeptPacketsPassEveryCheck(t *testing.T) {
	send := func(psn roce.PSN) roce.Packet { return data(roce.SendOnly, psn, 8) }
	t.Run("no receive", func(t *testing.T) {
		s := newScript(t, keeping(new(transport.ReorderBudget)))
		s.postRecv(1, 0, 8)
		s.postRecv(2, 8, 8)
		s.send(send(1), send(2), send(3), send(0), send(4))
		s.expectWire("NAK 0x60 0", "RNR 2")
		s.expect(1, transport.Success)
		s.expect(2, transport.Success)
		s.expectDrops(drop.NoReceive, 1)
		s.expectDrops(drop.OutOfSequence, 2)
	})
	t.Run("no access", func(t *testing.T) {
		s := newScript(t, keeping(new(transport.ReorderBudget)))
		s.postRecv(1, 0, 8)
		s.postRecv(2, 8, 8)
		s.send(at(data(roce.WriteOnly, 1, 8), len(s.buf), 8), send(2), send(0))
		s.expectWire("NAK 0x60 0", "NAK 0x62 1")
		s.expect(1, transport.Success)
		s.expectNothing()
		s.expectDrops(drop.AccessDenied, 1)
		s.expectDrops(drop.OutOfSequence, 1)
	})
	t.Run("a READ is asked for again", func(t *testing.T) {
		s := newScript(t, keeping(new(transport.ReorderBudget)))
		read, write := at(data(roce.ReadRequest, 1, 0), 0, 1), func(psn roce.PSN) roce.Packet { return at(data(roce.WriteOnly, psn, 1), 0, 1) }
		s.send(read, write(2), write(0), read)
		s.expectWire("NAK 0x60 0", "ACK 0", "READ_RESPONSE_ONLY 1 [1]", "ACK 2")
		if got := s.packet(2).Payload[0]; got != 1 || s.buf[0] != 3 {
			t.Errorf("the READ saw %d and the memory has %d, want 1 and 3", got, s.buf[0])
		}
	})
}

// lateMemory queues its stores, as that of another process does.
type lateMemory struct {
	*script
	stores       []func()
	beforeCommit func()
}

func (m *lateMemory) Copy(parts [][]byte, key uint32, addr uint64, access transport.Access, store bool) (bool, error) {
	parts = slices.Clone(parts)
	m.stores = append(m.stores, func() { _, _ = m.script.Copy(parts, key, addr, access, store) })
	return true, nil
}

func (m *lateMemory) Commit() (int, error) {
	m.beforeCommit()
	for _, store := range m.stores {
		store()
	}
	m.stores = nil
	return 0, nil
}

func TestKeptPacketsAreStoredBeforeAnotherQPGetsTheirMemory(t *testing.T) {
	budget := new(transport.ReorderBudget)
	s := newScript(t, keeping(budget))
	s.qp.Memory = &lateMemory{script: s, beforeCommit: func() {
		other := at(data(roce.WriteOnly, 1, scriptMTU), 0, scriptMTU)
		other.Payload = bytes.Repeat([]byte{0xee}, scriptMTU)
		newScript(t, keeping(budget)).send(other)
	}}
	w, payload := longWrite(4)
	s.sendBatch(w[1:]...)
	s.send(w[0])
	s.expectWire("NAK 0x60 0", "ACK 3")
	if !bytes.Equal(s.buf[:len(payload)], payload) {
		t.Error("the memory has another QP's bytes")
	}
}

func TestKeptPacketsAreBounded(t *testing.T) {
	write := func(psn int) roce.Packet { return at(data(roce.WriteOnly, roce.PSN(psn), scriptMTU), 0, scriptMTU) }
	budget := new(transport.ReorderBudget)
	keeps := func(psn int) (*script, bool) {
		s := newScript(t, keeping(budget))
		s.send(write(psn))
		return s, s.dropped[drop.OutOfSequence] == 0
	}
	if _, kept := keeps(129); kept {
		t.Error("a packet was kept after a gap of 129")
	}

	const flood = 20000
	s, _ := keeps(128)
	for psn := 129; psn < flood; psn++ {
		s.send(write(psn))
	}
	if kept := flood - 128 - s.dropped[drop.OutOfSequence]; kept < 1000 || kept*scriptMTU > 2<<20 {
		t.Errorf("one QP keeps %d packets", kept)
	}
	s.sleep(time.Second)
	s.expectDrops(drop.OutOfSequence, flood-128)

	var holders []*script
	for s, kept := keeps(1); kept && len(holders) < 200; s, kept = keeps(1) {
		holders = append(holders, s)
	}
	if len(holders) != 128 {
		t.Fatalf("%d QPs keep a packet, want 128", len(holders))
	}
	for i, state := range []transport.State{transport.Reset, transport.Error} {
		holders[i].qp.SetState(state)
		if _, kept := keeps(1); !kept {
			t.Errorf("state %d gives no memory back", state)
		}
	}
}

func TestNAKsAreDoubledOnlyForAPeerThatDoublesItsRepairs(t *testing.T) {
	s := newScript(t, keeping(new(transport.ReorderBudget)))
	w, _ := longWrite(20)
	s.sendBatch(w[0], w[2], w[3], w[5], w[6], w[8], w[9], w[11])
	s.sendBatch(w[1:3]...)
	s.expectWire("NAK 0x60 1", "NAK 0x60 4")
	s.sendBatch(w[4], w[4])
	s.expectWire("NAK 0x60 7", "NAK 0x60 7")
	s.send(w[7], w[8], w[10], w[13])
	s.expectWire("NAK 0x60 10", "NAK 0x60 10", "ACK 9", "ACK 11", "NAK 0x60 12")
}

// repairing returns a requester that has seen its peer keep packets, and has sent n
// WRITEs of one packet since. The first of those has the PSN base.
func repairing(t *testing.T, n int) (s *script, base roce.PSN) {
	s = newScript(t)
	writes := func(n int) []transport.Send {
		return slices.Repeat([]transport.Send{request(0, transport.OpWrite, 1)}, n)
	}
	s.post(writes(4)...)
	s.sendBatch(nak(roce.NakSequence, 0), ack(3)) // which passes the packets that went again: none
	s.post(writes(n)...)
	s.drain()
	s.done = nil
	return s, 4
}

func TestRequesterRepairsOnlyForAPeerThatKeepsPackets(t *testing.T) {
	s := newScript(t)
	s.post(slices.Repeat([]transport.Send{request(0, transport.OpWrite, 1)}, 3)...)
	s.drain()
	s.send(nak(roce.NakSequence, 1))
	s.expectWire("WRITE_ONLY 1 [1]!", "WRITE_ONLY 2 [1]!")

	s, base := repairing(t, 6)
	s.send(nak(roce.NakSequence, base+1), nak(roce.NakSequence, base+1))
	s.expectWire("WRITE_ONLY 5 [1]!", "WRITE_ONLY 5 [1]!")
	s.send(nak(roce.NakSequence, base+4))
	s.expectWire("WRITE_ONLY 8 [1]!", "WRITE_ONLY 8 [1]!")
	s.send(ack(base + 5))
	if s.expectWire(); len(s.done) != 6 {
		t.Errorf("%d requests completed, want 6", len(s.done))
	}
}

func TestRequesterGoesBackAfterAShortRepair(t *testing.T) {
	s, base := repairing(t, 7)
	s.send(nak(roce.NakSequence, base))
	s.drain()
	s.send(ack(base))
	if sent := s.drain(); len(sent) != 6 || sent[0] != "WRITE_ONLY 5 [1]!" {
		t.Fatalf("after a short repair the QP sent %v, want the other six", sent)
	}
	s.send(nak(roce.NakSequence, base+2))
	s.expectWire("WRITE_ONLY 6 [1]!", "WRITE_ONLY 6 [1]!")
	s.send(nak(roce.NakSequence, base+3))
	s.expectWire("WRITE_ONLY 7 [1]!", "WRITE_ONLY 8 [1]!", "WRITE_ONLY 9 [1]!", "WRITE_ONLY 10 [1]!")
	// After two in a row it no longer tries.
	s.send(nak(roce.NakSequence, base+5))
	s.expectWire("WRITE_ONLY 9 [1]!", "WRITE_ONLY 10 [1]!")
}

func TestRareLossesLeaveTheWindowAlone(t *testing.T) {
	for _, c := range []struct {
		every     int
		roundTrip time.Duration
		shrinks   bool
	}{{100, 0, false}, {20, 0, true}, {100, 900 * time.Microsecond, true}} {
		s, una := repairing(t, 0)
		s.post(transport.Send{Op: transport.OpWrite, Length: 1 << 30, SGL: []transport.SGE{{Length: 1 << 30, LKey: endlessKey}}})
		end := una
		flight := func(response roce.Packet) int {
			s.now += c.roundTrip
			if s.send(response); len(s.drain()) > 0 {
				end = max(end, roce.PSN(s.packet(len(s.got)-1).PSN.Since(outPSN)+1))
			}
			return int(end - una)
		}
		before := flight(ack(una - 1))
		for before < 1000 {
			una = end
			before = flight(ack(una - 1))
		}
		after := before
		for range 30 {
			una = min(una+roce.PSN(c.every), end-1)
			after = flight(nak(roce.NakSequence, una))
		}
		if after < before*9/10 != c.shrinks {
			t.Errorf("%+v: %d packets in flight, and then %d", c, before, after)
		}
	}
}

func TestProbeOfAREADLeavesTheAnswersUnderWayAlone(t *testing.T) {
	s := newScript(t)
	s.sendBatch(at(data(roce.ReadRequest, 0, 0), 0, 1000*scriptMTU), at(data(roce.ReadRequest, 1000, 0), 0, 10*scriptMTU),
		at(data(roce.ReadRequest, 0, 0), 0, scriptMTU))
	if sent := s.drain(); len(sent) != 1011 || !slices.Contains(sent, "READ_RESPONSE_ONLY 0 [256]") {
		t.Errorf("%d packets, want both answers and the probe's", len(sent))
	}
}
