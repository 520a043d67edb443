package transport_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

func TestRequestsAreCutAtTheMTU(t *testing.T) {
	for _, c := range []struct {
		op     transport.Op
		length int
		want   []string
	}{
		{transport.OpSend, 0, []string{"SEND_ONLY 0!"}},
		{transport.OpSend, 256, []string{"SEND_ONLY 0 [256]!"}},
		{transport.OpSend, 513, []string{"SEND_FIRST 0 [256]", "SEND_MIDDLE 1 [256]", "SEND_LAST 2 [1]!"}},
		{transport.OpSendImm, 3, []string{"SEND_ONLY_IMM 0 [3]!"}},
		{transport.OpSendImm, 257, []string{"SEND_FIRST 0 [256]", "SEND_LAST_IMM 1 [1]!"}},
		{transport.OpSendInvalidate, 2, []string{"SEND_ONLY_INV 0 [2]!"}},
		{transport.OpSendInvalidate, 512, []string{"SEND_FIRST 0 [256]", "SEND_LAST_INV 1 [256]!"}},
		{transport.OpWrite, 5, []string{"WRITE_ONLY 0 [5]!"}},
		{transport.OpWrite, 600, []string{"WRITE_FIRST 0 [256]", "WRITE_MIDDLE 1 [256]", "WRITE_LAST 2 [88]!"}},
		{transport.OpWriteImm, 0, []string{"WRITE_ONLY_IMM 0!"}},
		{transport.OpWriteImm, 257, []string{"WRITE_FIRST 0 [256]", "WRITE_LAST_IMM 1 [1]!"}},
		{transport.OpRead, 600, []string{"READ_REQUEST 0 for 600!"}},
		{transport.OpFetchAdd, 8, []string{"FETCH_ADD 0!"}},
		{transport.OpCompareSwap, 8, []string{"COMPARE_SWAP 0!"}},
		{transport.OpAtomicWrite, 8, []string{"ATOMIC_WRITE 0 [8]!"}},
	} {
		t.Run(fmt.Sprint(c.op, c.length), func(t *testing.T) {
			s := newScript(t)
			s.post(request(0, c.op, c.length))
			s.expectWire(c.want...)
			for i := range s.got {
				if s.packet(i).DestQP != scriptQPN || s.got[i].header.ID != s.got[0].header.ID+uint16(i) {
					t.Errorf("packet %d goes to QP %#x with IP ID %d", i, s.packet(i).DestQP, s.got[i].header.ID)
				}
			}
			s.expectNothing()
		})
	}
}

func TestAcknowledgementsAreCumulative(t *testing.T) {
	s := newScript(t)
	quiet := request(2, transport.OpWrite, 1)
	quiet.Signaled = false
	s.post(request(1, transport.OpSend, 1), quiet, request(3, transport.OpWrite, 300), request(4, transport.OpSend, 1))
	s.drain()
	s.send(ack(5)) // for a packet that was never sent
	s.expectNothing()
	s.send(nak(0, 2)) // a credit count of 0, as Mellanox sends
	s.expect(1, transport.Success)
	s.expectNothing()
	s.send(ack(0), ack(4))
	s.expect(3, transport.Success)
	s.expect(4, transport.Success)
	s.expectDrops(drop.UnexpectedResponse, 1)
	s.expectDrops(drop.StaleResponse, 1)
	s.sleep(time.Hour)
	s.expectWire()
}

func TestSequenceNakGoesBackOnce(t *testing.T) {
	s := newScript(t)
	s.post(request(1, transport.OpWrite, 1000))
	s.drain()
	s.send(nak(roce.NakSequence, 2))
	s.expectWire("WRITE_MIDDLE 2 [256]", "WRITE_LAST 3 [232]!")
	if !bytes.Equal(s.packet(0).Payload, s.buf[1<<12+512:][:256]) {
		t.Error("the resent packet has other bytes")
	}
	s.send(nak(roce.NakSequence, 2))
	s.expectWire()
	s.send(ack(3))
	s.expect(1, transport.Success)
	if n := s.qp.Counters.Retransmits.Load(); n != 2 {
		t.Errorf("%d retransmits counted, want 2", n)
	}
}

func TestProgressRefillsRetries(t *testing.T) {
	s := newScript(t, func(q *transport.QP) { q.RetryCount = 1 })
	s.post(request(1, transport.OpWrite, 1024))
	for psn := range roce.PSN(4) {
		s.sleep(ackTimeout)
		s.send(ack(psn))
	}
	s.expect(1, transport.Success)
}

func TestTimeoutZeroWaitsForEver(t *testing.T) {
	s := newScript(t, func(q *transport.QP) { q.Timeout = 0 })
	s.post(request(1, transport.OpSend, 8))
	s.sleep(24 * time.Hour)
	s.expectWire("SEND_ONLY 0 [8]!")
	s.expectNothing()
}

func TestRNRWaits(t *testing.T) {
	for timer, wait := range map[roce.RNRTimer]time.Duration{0: 655360 * time.Microsecond, 1: 10 * time.Microsecond, 12: 640 * time.Microsecond} {
		s := newScript(t)
		s.post(request(1, transport.OpSend, 300))
		for range 20 {
			s.expectWire("SEND_FIRST 0 [256]", "SEND_LAST 1 [44]!")
			s.send(nak(roce.RNRNak(timer), 0), nak(roce.NakSequence, 0)) // as rxe does
			s.sleep(wait - 1)
			s.expectWire()
			s.sleep(time.Nanosecond)
		}
	}
}

func TestRNRRetriesRunOut(t *testing.T) {
	s := newScript(t, func(q *transport.QP) { q.RNRRetry = 2 })
	s.post(request(1, transport.OpSend, 8))
	for range 3 {
		s.sleep(time.Millisecond)
		s.expectWire("SEND_ONLY 0 [8]!")
		s.send(nak(roce.RNRNak(12), 0))
	}
	s.expect(1, transport.RNRRetryExceeded, "3 tries", "192.0.2.2 has no receive posted")
}

func TestFatalNaks(t *testing.T) {
	for syndrome, status := range map[roce.Syndrome]transport.Status{
		roce.NakInvalidRequest: transport.RemoteInvalid, roce.NakRemoteAccess: transport.RemoteAccess,
		roce.NakRemoteOperation: transport.RemoteOperation, 0x64: transport.RemoteOperation,
	} {
		s := newScript(t)
		s.post(request(1, transport.OpWrite, 8), request(2, transport.OpWrite, 300), request(3, transport.OpWrite, 8))
		s.send(nak(syndrome, 2))
		s.expect(1, transport.Success)
		s.expect(2, status, "192.0.2.2")
		s.expect(3, transport.Flushed)
		s.expectState(transport.Error)
	}
}

func TestFatalNakBehindAnUnansweredRead(t *testing.T) {
	s := newScript(t)
	s.post(request(1, transport.OpRead, 8), request(2, transport.OpWrite, 8))
	s.send(nak(roce.NakRemoteAccess, 1))
	s.expect(1, transport.Flushed, "refused a later request")
	s.expect(2, transport.RemoteAccess, "key 0x77")
}

func TestReadAsksAgainForWhatIsMissing(t *testing.T) {
	s := newScript(t)
	s.post(request(1, transport.OpRead, 1000))
	s.drain()
	s.send(data(roce.ReadResponseFirst, 0, 256), data(roce.ReadResponseMiddle, 2, 256), data(roce.ReadResponseLast, 3, 232))
	s.expectWire("READ_REQUEST 1 for 744!")
	if addr := s.packet(0).Addr; addr != 0x1100 {
		t.Errorf("asked again from %#x", addr)
	}
	// rxe starts such an answer with Middle.
	s.send(data(roce.ReadResponseMiddle, 1, 256), data(roce.ReadResponseMiddle, 2, 256), data(roce.ReadResponseLast, 3, 232))
	s.expect(1, transport.Success)
	for i, b := range s.buf[1<<12:][:1000] {
		if b != byte(i/256+1) {
			t.Fatalf("byte %d is %d", i, b)
		}
	}
}

func TestAckBeyondAReadMeansItsAnswerIsLost(t *testing.T) {
	s := newScript(t)
	s.post(request(1, transport.OpFetchAdd, 8), request(2, transport.OpSend, 8))
	s.drain()
	s.send(ack(1))
	s.expectWire("FETCH_ADD 0!", "SEND_ONLY 1 [8]!")
	s.expectNothing()
	s.send(roce.Packet{Opcode: roce.AtomicAck, Original: 42}, ack(1))
	s.expect(1, transport.Success)
	s.expect(2, transport.Success)
	if got := binary.NativeEndian.Uint64(s.buf[1<<12:]); got != 42 {
		t.Errorf("the earlier value is %d", got)
	}
}

func TestBadAnswers(t *testing.T) {
	for words, c := range map[string]struct {
		op     transport.Op
		answer roce.Packet
	}{
		"same path MTU":    {transport.OpRead, data(roce.ReadResponseOnly, 0, 9)},
		"with RC_ATOMIC":   {transport.OpRead, roce.Packet{Opcode: roce.AtomicAck}},
		"RC_FETCH_ADD":     {transport.OpFetchAdd, data(roce.ReadResponseOnly, 0, 8)},
		"answered RC_SEND": {transport.OpSend, data(roce.ReadResponseOnly, 0, 8)},
	} {
		s := newScript(t)
		before := slices.Clone(s.buf)
		s.post(request(1, c.op, 8))
		s.send(c.answer)
		s.expect(1, transport.BadResponse, words)
		if !bytes.Equal(s.buf, before) {
			t.Error("a bad answer changed memory")
		}
	}
}

func TestReadDepthAndFence(t *testing.T) {
	s := newScript(t, func(q *transport.QP) { q.MaxRdAtomic = 2 })
	fenced := request(4, transport.OpSend, 8)
	fenced.Fence = true
	s.post(request(1, transport.OpRead, 8), request(2, transport.OpRead, 8), request(3, transport.OpRead, 8), fenced)
	s.expectWire("READ_REQUEST 0 for 8!", "READ_REQUEST 1 for 8!")
	s.send(data(roce.ReadResponseOnly, 0, 8))
	s.expectWire("READ_REQUEST 2 for 8!")
	s.send(data(roce.ReadResponseOnly, 1, 8))
	s.expectWire()
	s.send(data(roce.ReadResponseOnly, 2, 8))
	s.expectWire("SEND_ONLY 3 [8]!")
}

func TestLocalErrorWaitsForEarlierRequests(t *testing.T) {
	s := newScript(t)
	bad := request(2, transport.OpSend, 8)
	bad.SGL, bad.Signaled = sgl(len(s.buf)-7, 8), false
	s.post(request(1, transport.OpSend, 8), bad, request(3, transport.OpSend, 8))
	s.expectWire("SEND_ONLY 0 [8]!")
	s.expectNothing()
	s.send(ack(0))
	s.expect(1, transport.Success)
	s.expect(2, transport.LocalProtection, "outside key")
	s.expect(3, transport.Flushed)
	s.expectWire()
}

func TestResponsesToWhatWasNeverSentAreDropped(t *testing.T) {
	s := newScript(t)
	s.post(request(1, transport.OpRead, 8))
	s.drain()
	s.send(ack(1), nak(roce.RNRNak(1), 1), nak(roce.NakSequence, 2), data(roce.ReadResponseOnly, 1, 8))
	s.expectDrops(drop.UnexpectedResponse, 4)
	s.expectWire()
	s.expectNothing()
}

func TestSuperFramesGoOnOnceOneHasArrived(t *testing.T) {
	for _, arrived := range []bool{false, true} {
		s, psn := newScript(t), roce.PSN(0)
		if arrived {
			s.post(request(1, transport.OpSend, 512))
			s.send(ack(1))
			psn = 2
		}
		s.post(request(1, transport.OpSend, 512))
		s.send(nak(roce.NakSequence, psn))
		if s.drain(); s.got[len(s.got)-1].alone == arrived {
			t.Errorf("a super-frame has arrived: %t, and a repeat leaves in a frame of its own: %[1]t", arrived)
		}
	}
}
