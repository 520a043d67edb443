package rxe_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// probing runs body with a QP that probes, and that has measured a short round trip.
func probing(t *testing.T, body func(s *script), adjust ...func(*rxe.QPAttr)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		s := newScript(t, rxe.Config{}, rxe.QPConfig{}, adjust...)
		s.post(s.qp, s.request(1, rxe.OpSend, 8))
		time.Sleep(100 * time.Microsecond)
		s.send(ack(0))
		s.expect(1, rxe.StatusSuccess)
		s.drain()
		body(s)
	})
}

func TestProbeThatCannotLeaveFailsNothing(t *testing.T) {
	probing(t, func(s *script) {
		s.post(s.qp, s.request(2, rxe.OpSend, 8))
		s.expectWire("SEND_ONLY 1 [8]!")
		s.wire.SetUp(false)
		time.Sleep(ackTimeout / 2)
		s.expectNothing()
		s.wire.SetUp(true)
		s.send(ack(1))
		s.expect(2, rxe.StatusSuccess)
	})
}

func TestProbeThatCannotReadItsDataFailsNothing(t *testing.T) {
	probing(t, func(s *script) {
		s.post(s.qp, s.request(2, rxe.OpSend, 8))
		s.expectWire("SEND_ONLY 1 [8]!")
		check(s.t, s.mr.Close())
		time.Sleep(ackTimeout / 2)
		s.expectWire()
		s.send(ack(1))
		s.expect(2, rxe.StatusSuccess)
	})
}

// A peer that was slow answers the request and then each probe of it.
func TestRNRNaksThatProbesDrewAreFree(t *testing.T) {
	probing(t, func(s *script) {
		s.post(s.qp, s.request(2, rxe.OpSend, 8))
		time.Sleep(7 * time.Millisecond)
		s.expectWire("SEND_ONLY 1 [8]!", "SEND_ONLY 1 [8]!", "SEND_ONLY 1 [8]!", "SEND_ONLY 1 [8]!")
		for range 4 {
			s.send(nak(roce.RNRNak(1), 1))
			time.Sleep(50 * time.Microsecond)
		}
		s.expectNothing()
		s.send(nak(roce.RNRNak(1), 1))
		s.expect(2, rxe.StatusRNRRetryExceeded)
	}, func(a *rxe.QPAttr) { a.RNRRetry = 1 })
}
