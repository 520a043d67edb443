package rxe_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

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

func TestClosedQPSendsNothingAfterAnRNRWait(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(1, rxe.OpSend, 8))
		s.send(nak(roce.RNRNak(12), 0))
		check(s.t, s.qp.Close())
		time.Sleep(time.Hour)
		s.expectWire("SEND_ONLY 0 [8]!")
	})
}

func TestQueryTellsOfAPeerWithoutAReceive(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		expect := func(when string, want bool) {
			if info, err := s.qp.Query(); err != nil || info.PeerNotReady != want || info.Sends == 0 {
				s.t.Errorf("%s: %+v, %v", when, info, err)
			}
		}
		s.post(s.qp, s.request(1, rxe.OpSend, 8))
		s.post(s.qp, s.request(2, rxe.OpSend, 8))
		expect("at first", false)
		s.send(nak(roce.RNRNak(12), 0))
		time.Sleep(time.Millisecond)
		expect("after an RNR NAK", true)
		s.send(ack(0))
		expect("after an ACK", false)
		s.send(nak(roce.RNRNak(12), 1))
		expect("after another RNR NAK", true)
		time.Sleep(100 * time.Millisecond)
		expect("after a timeout", false)
	})
}

func TestDeviceProbesAndSurvivesALinkThatIsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScript(t, rxe.Config{}, rxe.QPConfig{})
		s.post(s.qp, s.request(1, rxe.OpSend, 8))
		s.send(ack(0))
		s.expect(1, rxe.StatusSuccess)
		s.post(s.qp, s.request(2, rxe.OpSend, 8))
		time.Sleep(time.Millisecond)
		s.expectWire("SEND_ONLY 0 [8]!", "SEND_ONLY 1 [8]!", "SEND_ONLY 1 [8]!")
		s.wire.SetUp(false)
		time.Sleep(ackTimeout / 2)
		s.expectNothing()
	})
}
