package rxe_test

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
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
