package rxe_test

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// expectFlushes checks the ICRCs of the FLUSHes that the device has sent since the last call.
func (s *script) expectFlushes(want ...string) {
	s.t.Helper()
	synctest.Wait()
	var got []string
	for _, p := range s.peer.Receive() {
		switch {
		case roce.Verify(&p.Header, p.Data):
			got = append(got, "right")
		case roce.VerifyRxeFlush(&p.Header, p.Data):
			got = append(got, "kernel's")
		default:
			got = append(got, "bad")
		}
	}
	if !slices.Equal(got, want) {
		s.t.Fatalf("the device sent the ICRCs %q, want %q", got, want)
	}
}

func (s *script) postFlush(want ...string) {
	s.t.Helper()
	s.post(s.qp, flushOf(1, rxe.Remote{}, rxe.Flush{Placement: rxe.FlushGlobal}))
	s.expectFlushes(want...)
}

func (s *script) repeatFlush(want ...string) {
	s.t.Helper()
	for before := s.dev.Counters().Timeouts; s.dev.Counters().Timeouts == before; {
		time.Sleep(time.Millisecond)
	}
	s.expectFlushes(want...)
}

func (s *script) answerFlush(psn roce.PSN, times int) {
	s.t.Helper()
	for range times {
		s.send(data(roce.ReadResponseOnly, psn, 0))
	}
	s.expect(1, rxe.StatusSuccess)
}

func TestFlushGetsACopyForKernelRxeOnlyWhileThePeerMayNeedIt(t *testing.T) {
	const right, kernels = "right", "kernel's"
	for name, play := range map[string]func(s *script){
		"kernel rxe": func(s *script) {
			s.postFlush(right)
			s.repeatFlush(right, kernels)
			s.answerFlush(0, 1)
			s.postFlush(right, kernels)
			s.answerFlush(1, 1)
			s.postFlush(right, kernels)
		},
		"a peer that answers at once": func(s *script) {
			s.postFlush(right)
			s.answerFlush(0, 1)
			s.postFlush(right)
			s.repeatFlush(right)
			s.answerFlush(1, 1)
			s.postFlush(right)
		},
		"a slow peer": func(s *script) {
			s.postFlush(right)
			s.repeatFlush(right, kernels)
			s.answerFlush(0, 2)
			s.postFlush(right)
		},
		"kernel rxe, and a duplicated answer": func(s *script) {
			s.postFlush(right)
			s.repeatFlush(right, kernels)
			s.answerFlush(0, 2)
			s.postFlush(right)
			s.repeatFlush(right)
			s.repeatFlush(right, kernels)
			s.answerFlush(1, 1)
			s.postFlush(right, kernels)
		},
	} {
		t.Run(name, func(t *testing.T) { scripted(t, rxe.RC, play) })
	}
	for _, noRepeats := range []func(*rxe.QPAttr){func(a *rxe.QPAttr) { a.Timeout = 0 }, func(a *rxe.QPAttr) { a.RetryCount = 0 }} {
		scripted(t, rxe.RC, func(s *script) { s.postFlush(right, kernels) }, noRepeats)
	}
}

func TestOnlyAFlushMayHaveKernelRxesICRC(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.mr = must(s.pd.RegisterMR(s.buf, allAccess|rxe.AccessFlushGlobal))
		flush := s.encode(s.at(roce.Packet{Opcode: roce.Flush, FlushType: roce.FlushGlobal}, 0, 8))
		write := s.encode(s.at(data(roce.WriteOnly, 1, 4), 0, 4)) // of the same size
		roce.SealRxeFlush(&flush.Header, flush.Data)
		roce.SealRxeFlush(&write.Header, write.Data)
		s.sendRaw(flush, write)
		s.expectWire("READ_RESPONSE_ONLY 0")
		s.expectDrops("bad_icrc", 1)
	})
}

func TestFlushThatKernelRxeRepeatsWithoutItsAddressIsAnswered(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.mr = must(s.pd.RegisterMR(s.buf, rxe.AccessFlushGlobal))
		p := s.at(roce.Packet{Opcode: roce.Flush, FlushType: roce.FlushGlobal}, 0, 8)
		s.send(p)
		p.Addr = 0
		s.send(p)
		s.expectWire("READ_RESPONSE_ONLY 0", "READ_RESPONSE_ONLY 0")
	})
}
