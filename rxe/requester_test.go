package rxe_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestRequestsAreCutAtTheMTU(t *testing.T) {
	for _, c := range []struct {
		op     rxe.Op
		length int
		want   []string
	}{
		{rxe.OpSend, 0, []string{"SEND_ONLY 0!"}},
		{rxe.OpSend, 256, []string{"SEND_ONLY 0 [256]!"}},
		{rxe.OpSend, 513, []string{"SEND_FIRST 0 [256]", "SEND_MIDDLE 1 [256]", "SEND_LAST 2 [1]!"}},
		{rxe.OpSendImm, 3, []string{"SEND_ONLY_IMM 0 [3]!"}},
		{rxe.OpSendImm, 257, []string{"SEND_FIRST 0 [256]", "SEND_LAST_IMM 1 [1]!"}},
		{rxe.OpSendInvalidate, 2, []string{"SEND_ONLY_INV 0 [2]!"}},
		{rxe.OpSendInvalidate, 512, []string{"SEND_FIRST 0 [256]", "SEND_LAST_INV 1 [256]!"}},
		{rxe.OpWrite, 5, []string{"WRITE_ONLY 0 [5]!"}},
		{rxe.OpWrite, 600, []string{"WRITE_FIRST 0 [256]", "WRITE_MIDDLE 1 [256]", "WRITE_LAST 2 [88]!"}},
		{rxe.OpWriteImm, 0, []string{"WRITE_ONLY_IMM 0!"}},
		{rxe.OpWriteImm, 257, []string{"WRITE_FIRST 0 [256]", "WRITE_LAST_IMM 1 [1]!"}},
		{rxe.OpRead, 600, []string{"READ_REQUEST 0 for 600!"}},
		{rxe.OpFetchAdd, 8, []string{"FETCH_ADD 0!"}},
		{rxe.OpCompareSwap, 8, []string{"COMPARE_SWAP 0!"}},
		{rxe.OpAtomicWrite, 8, []string{"ATOMIC_WRITE 0 [8]!"}},
	} {
		t.Run(fmt.Sprint(c.op, c.length), func(t *testing.T) {
			scripted(t, rxe.RC, func(s *script) {
				s.post(s.qp, s.request(0, c.op, c.length))
				s.expectWire(c.want...)
				for i := range s.got {
					if s.packet(i).DestQP != scriptQPN || s.got[i].Header.ID != s.got[0].Header.ID+uint16(i) {
						s.t.Errorf("packet %d goes to QP %#x with IP ID %d", i, s.packet(i).DestQP, s.got[i].Header.ID)
					}
				}
				s.expectNothing()
			})
		})
	}
}

func TestPathFieldsReachTheWire(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, rxe.SendWR{Op: rxe.OpSendImm, Imm: 0xdeadbeef, Flags: rxe.SendSolicited})
		s.expectWire("SEND_ONLY_IMM 0!")
		// The port is the kernel's for this label, as in its capture of the same path.
		if h := s.got[0].Header; h.TrafficClass != 0x68 || h.HopLimit != 9 || h.SrcPort != 0xe341 || h.IPFlags != roce.DontFragment {
			s.t.Errorf("header is %+v", h)
		}
		if p := s.packet(0); p.Imm != 0xdeadbeef || !p.Solicited || p.PKey != 0xffff {
			s.t.Errorf("packet is %+v", p)
		}
	}, func(a *rxe.QPAttr) { a.AH.TrafficClass, a.AH.HopLimit, a.AH.FlowLabel = 0x68, 9, 0x12345 })
}

func TestAcknowledgementsAreCumulative(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		quiet := s.request(2, rxe.OpWrite, 1)
		quiet.Flags = rxe.SendUnsignaled
		s.post(s.qp, s.request(1, rxe.OpSend, 1), quiet, s.request(3, rxe.OpWrite, 300), s.request(4, rxe.OpSend, 1))
		s.drain()
		s.send(ack(5)) // for a packet that was never sent
		s.expectNothing()
		s.send(nak(0, 2)) // a credit count of 0, as Mellanox sends
		s.expect(1, rxe.StatusSuccess)
		s.expectNothing()
		s.send(ack(0), ack(4))
		s.expect(3, rxe.StatusSuccess)
		s.expect(4, rxe.StatusSuccess)
		s.expectDrops("unexpected_response", 1)
		s.expectDrops("stale_response", 1)
		time.Sleep(time.Hour)
		s.expectWire()
	})
}

func TestSequenceNakGoesBackOnce(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(1, rxe.OpWrite, 1000))
		s.drain()
		s.send(nak(roce.NakSequence, 2))
		s.expectWire("WRITE_MIDDLE 2 [256]", "WRITE_LAST 3 [232]!")
		if !bytes.Equal(s.packet(0).Payload, s.buf[1<<12+512:][:256]) {
			s.t.Error("the resent packet has other bytes")
		}
		s.send(nak(roce.NakSequence, 2))
		s.expectWire()
		s.send(ack(3))
		s.expect(1, rxe.StatusSuccess)
		if n := s.dev.Counters().Retransmits; n != 2 {
			s.t.Errorf("%d retransmits counted, want 2", n)
		}
	})
}

func TestRetriesRunOut(t *testing.T) {
	for _, count := range []int{0, 3, 7} {
		scripted(t, rxe.RC, func(s *script) {
			s.post(s.qp, s.request(1, rxe.OpSend, 8), s.request(2, rxe.OpSend, 8))
			s.postRecv(s.qp, 3, 0, 8)
			for range count + 1 {
				s.expectWire("SEND_ONLY 0 [8]!", "SEND_ONLY 1 [8]!")
				time.Sleep(ackTimeout - 1)
				s.expectWire()
				s.expectNothing()
				time.Sleep(time.Nanosecond)
			}
			s.expectWire()
			s.expect(1, rxe.StatusRetryExceeded, "no reply from 192.0.2.2")
			s.expect(2, rxe.StatusFlushed, "retry count exceeded")
			s.expect(3, rxe.StatusFlushed)
			expectState(s.t, s.qp, rxe.StateError)
		}, func(a *rxe.QPAttr) { a.RetryCount = count })
	}
}

func TestProgressRefillsRetries(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(1, rxe.OpWrite, 1024))
		for psn := range roce.PSN(4) {
			time.Sleep(ackTimeout)
			s.send(ack(psn))
		}
		s.expect(1, rxe.StatusSuccess)
	}, func(a *rxe.QPAttr) { a.RetryCount = 1 })
}

func TestTimeoutZeroWaitsForEver(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(1, rxe.OpSend, 8))
		time.Sleep(24 * time.Hour)
		s.expectWire("SEND_ONLY 0 [8]!")
		s.expectNothing()
	}, func(a *rxe.QPAttr) { a.Timeout = 0 })
}

func TestRNRWaits(t *testing.T) {
	for timer, wait := range map[roce.RNRTimer]time.Duration{0: 655360 * time.Microsecond, 1: 10 * time.Microsecond, 12: 640 * time.Microsecond} {
		scripted(t, rxe.RC, func(s *script) {
			s.post(s.qp, s.request(1, rxe.OpSend, 300))
			for range 20 {
				s.expectWire("SEND_FIRST 0 [256]", "SEND_LAST 1 [44]!")
				s.send(nak(roce.RNRNak(timer), 0), nak(roce.NakSequence, 0)) // as rxe does
				time.Sleep(wait - 1)
				s.expectWire()
				time.Sleep(time.Nanosecond)
			}
			s.send(nak(roce.RNRNak(timer), 0))
			check(s.t, s.qp.Close())
			s.drain()
			time.Sleep(time.Hour)
			s.expectWire()
		})
	}
}

func TestRNRRetriesRunOut(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(1, rxe.OpSend, 8))
		for range 3 {
			time.Sleep(time.Millisecond)
			s.expectWire("SEND_ONLY 0 [8]!")
			s.send(nak(roce.RNRNak(12), 0))
		}
		s.expect(1, rxe.StatusRNRRetryExceeded, "3 tries", "192.0.2.2 has no receive posted")
	}, func(a *rxe.QPAttr) { a.RNRRetry = 2 })
}

func TestFatalNaks(t *testing.T) {
	for syndrome, status := range map[roce.Syndrome]rxe.Status{
		roce.NakInvalidRequest: rxe.StatusRemoteInvalid, roce.NakRemoteAccess: rxe.StatusRemoteAccess,
		roce.NakRemoteOperation: rxe.StatusRemoteOperation, 0x64: rxe.StatusRemoteOperation,
	} {
		scripted(t, rxe.RC, func(s *script) {
			s.post(s.qp, s.request(1, rxe.OpWrite, 8), s.request(2, rxe.OpWrite, 300), s.request(3, rxe.OpWrite, 8))
			s.send(nak(syndrome, 2))
			s.expect(1, rxe.StatusSuccess)
			s.expect(2, status, "192.0.2.2")
			s.expect(3, rxe.StatusFlushed)
			expectState(s.t, s.qp, rxe.StateError)
		})
	}
}

func TestFatalNakBehindAnUnansweredRead(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(1, rxe.OpRead, 8), s.request(2, rxe.OpWrite, 8))
		s.send(nak(roce.NakRemoteAccess, 1))
		s.expect(1, rxe.StatusFlushed, "refused a later request")
		s.expect(2, rxe.StatusRemoteAccess, "key 0x77")
	})
}

func TestReadAsksAgainForWhatIsMissing(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(1, rxe.OpRead, 1000))
		s.drain()
		s.send(data(roce.ReadResponseFirst, 0, 256), data(roce.ReadResponseMiddle, 2, 256), data(roce.ReadResponseLast, 3, 232))
		s.expectWire("READ_REQUEST 1 for 744!")
		if addr := s.packet(0).Addr; addr != 0x1100 {
			s.t.Errorf("asked again from %#x", addr)
		}
		// rxe starts such an answer with Middle.
		s.send(data(roce.ReadResponseMiddle, 1, 256), data(roce.ReadResponseMiddle, 2, 256), data(roce.ReadResponseLast, 3, 232))
		s.expect(1, rxe.StatusSuccess)
		for i, b := range s.buf[1<<12:][:1000] {
			if b != byte(i/256+1) {
				s.t.Fatalf("byte %d is %d", i, b)
			}
		}
	})
}

func TestAckBeyondAReadMeansItsAnswerIsLost(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(1, rxe.OpFetchAdd, 8), s.request(2, rxe.OpSend, 8))
		s.drain()
		s.send(ack(1))
		s.expectWire("FETCH_ADD 0!", "SEND_ONLY 1 [8]!")
		s.expectNothing()
		s.send(roce.Packet{Opcode: roce.AtomicAck, Original: 42}, ack(1))
		s.expect(1, rxe.StatusSuccess)
		s.expect(2, rxe.StatusSuccess)
		if got := binary.NativeEndian.Uint64(s.buf[1<<12:]); got != 42 {
			s.t.Errorf("the earlier value is %d", got)
		}
	})
}

func TestBadAnswers(t *testing.T) {
	for words, c := range map[string]struct {
		op     rxe.Op
		answer roce.Packet
	}{
		"same path MTU":    {rxe.OpRead, data(roce.ReadResponseOnly, 0, 9)},
		"with RC_ATOMIC":   {rxe.OpRead, roce.Packet{Opcode: roce.AtomicAck}},
		"RC_FETCH_ADD":     {rxe.OpFetchAdd, data(roce.ReadResponseOnly, 0, 8)},
		"answered RC_SEND": {rxe.OpSend, data(roce.ReadResponseOnly, 0, 8)},
	} {
		scripted(t, rxe.RC, func(s *script) {
			before := slices.Clone(s.buf)
			s.post(s.qp, s.request(1, c.op, 8))
			s.send(c.answer)
			s.expect(1, rxe.StatusBadResponse, words)
			if !bytes.Equal(s.buf, before) {
				s.t.Error("a bad answer changed memory")
			}
		})
	}
}

func TestReadDepthAndFence(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		fenced := s.request(4, rxe.OpSend, 8)
		fenced.Flags = rxe.SendFence
		s.post(s.qp, s.request(1, rxe.OpRead, 8), s.request(2, rxe.OpRead, 8), s.request(3, rxe.OpRead, 8), fenced)
		s.expectWire("READ_REQUEST 0 for 8!", "READ_REQUEST 1 for 8!")
		s.send(data(roce.ReadResponseOnly, 0, 8))
		s.expectWire("READ_REQUEST 2 for 8!")
		s.send(data(roce.ReadResponseOnly, 1, 8))
		s.expectWire()
		s.send(data(roce.ReadResponseOnly, 2, 8))
		s.expectWire("SEND_ONLY 3 [8]!")
	}, func(a *rxe.QPAttr) { a.MaxRdAtomic = 2 })
}

func TestLocalErrorWaitsForEarlierRequests(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		bad := s.request(2, rxe.OpSend, 8)
		bad.SGL, bad.Flags = s.sgl(len(s.buf)-7, 8), rxe.SendUnsignaled
		s.post(s.qp, s.request(1, rxe.OpSend, 8), bad, s.request(3, rxe.OpSend, 8))
		s.expectWire("SEND_ONLY 0 [8]!")
		s.expectNothing()
		s.send(ack(0))
		s.expect(1, rxe.StatusSuccess)
		s.expect(2, rxe.StatusLocalProtection, "outside key")
		s.expect(3, rxe.StatusFlushed)
		s.expectWire()
	})
}

func TestProbesRecoverALostTailAndCostNoRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(t, rxe.Config{}, rxe.QPConfig{}, func(a *rxe.QPAttr) { a.RetryCount = 0 })
		s.post(s.qp, s.request(1, rxe.OpSend, 8))
		time.Sleep(100 * time.Microsecond) // the round trip
		s.send(ack(0))
		s.expect(1, rxe.StatusSuccess)

		s.post(s.qp, s.request(2, rxe.OpWrite, 1024))
		s.drain()
		time.Sleep(time.Millisecond)
		s.expectWire("WRITE_FIRST 1 [256]!", "WRITE_LAST 4 [256]!")
		s.send(nak(roce.NakSequence, 3)) // which would end a QP that had to spend a retry
		s.expectWire("WRITE_MIDDLE 3 [256]", "WRITE_LAST 4 [256]!")

		time.Sleep(ackTimeout - 1)
		if n := len(s.drain()); n != 2*6 {
			t.Errorf("%d probe packets before the timeout, want 6 probes of 2 at doubling intervals", n)
		}
		s.expectNothing()
		time.Sleep(time.Nanosecond)
		s.expect(2, rxe.StatusRetryExceeded)
	})
}

// watchAlone returns a function that tells whether the latest packet asked for a frame of its own.
func (s *script) watchAlone() func() bool {
	var alone atomic.Bool
	s.tap.Attach(func(r link.Record) { alone.Store(r.Packet.Alone) })
	return func() bool {
		synctest.Wait()
		return alone.Load()
	}
}

// frameEater is a link that loses the packets which would share a frame.
type frameEater struct {
	link.Link
	eaten atomic.Int64
}

func (l *frameEater) Send(packets []link.Packet) (int, error) {
	packed := func(i int) bool {
		return i > 0 && i < len(packets) && !packets[i-1].Alone && !packets[i].Alone && len(packets[i].Data) <= len(packets[i-1].Data)
	}
	for i := range packets {
		if packed(i) || packed(i+1) {
			l.eaten.Add(1)
		} else if _, err := l.Link.Send(packets[i : i+1]); err != nil {
			return i, err
		}
	}
	return len(packets), nil
}

func TestSuperFramesStopForAPeerThatLosesThem(t *testing.T) {
	for _, op := range []rxe.Op{rxe.OpWrite, rxe.OpRead} {
		for _, noProbes := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				network, cfg := link.NewNetwork(), rxe.Config{NoProbes: noProbes}
				a, b := newHost(t, network, 1, cfg), newHost(t, network, 2, cfg)
				sender := map[rxe.Op]*host{rxe.OpWrite: a, rxe.OpRead: b}[op]
				check(t, sender.dev.Close())
				eater := &frameEater{Link: sender.wire.Reopen()}
				sender.start(eater, cfg)
				qa, _ := connect(a, b, rxe.RC)
				for range 3 {
					eater.eaten.Store(0)
					a.post(qa, rxe.SendWR{Op: op, SGL: a.sgl(0, 256<<10), Remote: b.mr.Remote(0)})
					a.expect(0, rxe.StatusSuccess)
				}
				if n := eater.eaten.Load(); n != 0 {
					t.Errorf("%v, NoProbes %t: the last message still had %d packets in super-frames", op, noProbes, n)
				}
			})
		}
	}
	scripted(t, rxe.RC, func(s *script) {
		alone := s.watchAlone()
		s.post(s.qp, s.request(1, rxe.OpSend, 512))
		s.send(ack(1))
		s.post(s.qp, s.request(1, rxe.OpSend, 512))
		s.send(nak(roce.NakSequence, 2))
		if alone() {
			s.t.Error("a peer that has taken a super-frame gets single frames after a loss")
		}
	})
}
