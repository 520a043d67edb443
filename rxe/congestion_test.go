package rxe_test

import (
	"bytes"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// burst checks how many packets the device has sent, and returns the last one's PSN.
func (s *script) burst(want int) roce.PSN {
	s.t.Helper()
	if n := len(s.drain()); n != want || !s.packet(n-1).AckReq {
		s.t.Fatalf("a burst of %d packets, want %d with AckReq on the last", n, want)
	}
	return roce.PSN(s.packet(want - 1).PSN.Since(outPSN))
}

func TestWindowFollowsLossMarksAndDelay(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(0, rxe.OpWrite, 1<<20))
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
		time.Sleep(8 * time.Millisecond) // a queue of 6 ms would hold three quarters
		s.send(ack(last))
		last = s.burst(40)
		time.Sleep(ackTimeout)
		s.burst(2) // the oldest and the newest
		s.send(ack(last))
		s.burst(1)
	})
}

func TestTimeoutAsksBeforeItGoesBack(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(1, rxe.OpWrite, 1024))
		s.drain()
		time.Sleep(ackTimeout)
		s.expectWire("WRITE_FIRST 0 [256]!", "WRITE_LAST 3 [256]!")
		s.send(nak(roce.NakSequence, 1))
		s.expectWire("WRITE_MIDDLE 1 [256]!")
		s.send(ack(1))
		s.expectWire("WRITE_MIDDLE 2 [256]!", "WRITE_LAST 3 [256]!")
	})
}

// answer sends the READ responses from one PSN up to another.
func (s *script) answer(from, to roce.PSN) {
	for psn := from; psn < to; psn++ {
		s.send(data(roce.ReadResponseMiddle, psn, scriptMTU))
	}
}

func TestLongReadIsAskedForInPieces(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(0, rxe.OpRead, 40*scriptMTU))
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
		s.expect(0, rxe.StatusSuccess)
	})
}

func TestPiecesOverlapAsFarAsTheProgramsReadsDo(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, s.request(0, rxe.OpRead, 1<<16), s.request(1, rxe.OpRead, 1<<16))
		s.expectWire("READ_REQUEST 0 for 1536!", "READ_REQUEST 6 for 1280!")
	})
}

func TestProbeOfAReadAsksForSinglePackets(t *testing.T) {
	probing(t, func(s *script) {
		s.post(s.qp, s.request(2, rxe.OpRead, 8*scriptMTU))
		s.expectWire("READ_REQUEST 1 for 2048!")
		time.Sleep(time.Millisecond)
		s.expectWire("READ_REQUEST 8 for 256!")
		s.answer(1, 3)
		time.Sleep(2 * time.Millisecond)
		s.expectWire("READ_REQUEST 3 for 256!", "READ_REQUEST 8 for 256!")
	})
}

func TestOneReadAtATimeNeedsOneResource(t *testing.T) {
	for _, noProbes := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			network, cfg := link.NewNetwork(), rxe.Config{NoProbes: noProbes}
			network.SetLatency(50 * time.Microsecond)
			a, b := newHost(t, network, 1, cfg), newHost(t, network, 2, cfg)
			qa, _ := connect(a, b, rxe.RC, func(attr *rxe.QPAttr) { attr.MaxDestRdAtomic = 1 })
			a.inject("drop rate=1% seed=1")
			for range 10 {
				clear(a.buf)
				a.post(qa, rxe.SendWR{Op: rxe.OpRead, SGL: a.sgl(0, len(a.buf)), Remote: b.mr.Remote(0)})
				if a.expect(0, rxe.StatusSuccess); !bytes.Equal(a.buf, b.buf) {
					t.Fatal("the data differs")
				}
			}
		})
	}
}

// onFastEthernet runs body with two hosts whose window has found the link's rate.
func onFastEthernet(t *testing.T, body func(network *link.Network, a, b *host, bulk rxe.SendWR)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		network := link.NewNetwork()
		network.SetLatency(100 * time.Microsecond)
		network.SetBandwidth(100e6)
		a, b := newHost(t, network, 1, rxe.Config{}), newHost(t, network, 2, rxe.Config{})
		bulk := rxe.SendWR{ID: 1, SGL: a.sgl(0, 256<<10), Remote: b.mr.Remote(0)}
		qa, _ := connect(a, b, rxe.RC)
		a.post(qa, bulk)
		a.expect(1, rxe.StatusSuccess)
		body(network, a, b, bulk)
	})
}

func TestSharedWindowServesEveryQP(t *testing.T) {
	onFastEthernet(t, func(_ *link.Network, a, b *host, bulk rxe.SendWR) {
		for range 20 { // their other ends are gone, and they never give up
			qa, qb := connect(a, b, rxe.RC, func(attr *rxe.QPAttr) { attr.Timeout = 0 })
			check(t, qb.Close())
			a.post(qa, bulk)
		}
		start := time.Now()
		for range 40 {
			qa, _ := connect(a, b, rxe.RC)
			a.post(qa, bulk)
		}
		time.Sleep(300 * time.Millisecond)
		small, _ := connect(a, b, rxe.RC)
		posted := time.Now()
		a.post(small, rxe.SendWR{ID: 2, SGL: a.sgl(0, 4096), Remote: b.mr.Remote(0)})
		if a.expect(2, rxe.StatusSuccess); time.Since(posted) > 10*time.Millisecond {
			t.Errorf("a small message waited %v behind bulk transfers", time.Since(posted))
		}
		for range 40 {
			a.expect(1, rxe.StatusSuccess)
		}
		if took, n := time.Since(start), a.dev.Counters().Retransmits; took > 1100*time.Millisecond || n != 0 {
			t.Errorf("0.9 s of data took %v and %d retransmissions", took, n)
		}
	})
}

func TestQPsThatWaitForADeadPeerFailSoon(t *testing.T) {
	onFastEthernet(t, func(network *link.Network, a, b *host, bulk rxe.SendWR) {
		var qps []*rxe.QP
		for range 300 {
			qa, _ := connect(a, b, rxe.RC)
			qps = append(qps, qa)
		}
		network.Partition(b.wire)
		start := time.Now()
		for _, qp := range qps {
			a.post(qp, bulk)
		}
		for range qps {
			a.expect(1, rxe.StatusRetryExceeded, "8 tries", "no reply")
		}
		if took := time.Since(start); took > 1200*time.Millisecond {
			t.Errorf("the last QP failed after %v", took)
		}
	})
}

func TestWindowAdaptsToALongerRoute(t *testing.T) {
	onFastEthernet(t, func(network *link.Network, a, b *host, bulk rxe.SendWR) {
		qa, _ := connect(a, b, rxe.RC)
		network.SetLatency(20 * time.Millisecond)
		start := time.Now()
		a.post(qa, slices.Repeat([]rxe.SendWR{bulk}, 40)...)
		for range 40 {
			a.expect(1, rxe.StatusSuccess)
		}
		if took := time.Since(start); took > 3*time.Second {
			t.Errorf("0.9 s of data took %v", took)
		}
	})
}
