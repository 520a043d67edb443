package rxe_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

func TestSRQServesSeveralQPs(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		pd := must(b.dev.AllocPD()) // the buffers are in the SRQ's PD, not the QPs'
		mr, srq := must(pd.RegisterMR(b.buf, allAccess)), must(pd.CreateSRQ(rxe.SRQConfig{Depth: 2}))
		recvs := make([]rxe.RecvWR, 4)
		for i := range recvs {
			recvs[i] = rxe.RecvWR{ID: uint64(i), SGL: []rxe.SGE{mr.SGE(i, 1)}}
		}
		wantError(t, srq.PostRecv(recvs...), rxe.ErrQueueFull, "request 2")
		wantError(t, srq.Resize(1), rxe.ErrInvalid, "between 2 and")
		check(t, srq.Resize(4))
		check(t, srq.PostRecv(recvs[2:]...))
		wantError(t, srq.Arm(5), rxe.ErrInvalid)
		check(t, srq.Arm(3))

		for i, events := range [][]rxe.EventType{nil, {rxe.EventSRQLimitReached}, nil} {
			qa, qb := a.newQP(rxe.QPConfig{}), b.newQP(rxe.QPConfig{SRQ: srq})
			join(t, qa, qb, ipv4Index)
			wantError(t, qb.PostRecv(recvs[0]), rxe.ErrInvalid, "SRQ")
			a.post(qa, rxe.SendWR{Op: rxe.OpSend, Inline: []byte{byte(i)}})
			if wc := b.expect(uint64(i), rxe.StatusSuccess); wc.QP != qb || b.buf[i] != byte(i) {
				t.Errorf("message %d came from QP %d as %d", i, wc.QP.Num(), b.buf[i])
			}
			b.expectEvents(events...)
		}
		if attr := must(srq.Query()); attr != (rxe.SRQInfo{Depth: 4, Posted: 1}) {
			t.Errorf("the SRQ is %+v", attr)
		}
		wantError(t, srq.Close(), rxe.ErrBusy, "3 QPs")
	})
}

func TestDrainReturnsTheSRQBufferInHand(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		srq := must(s.pd.CreateSRQ(rxe.SRQConfig{}))
		check(s.t, srq.PostRecv(rxe.RecvWR{ID: 1, SGL: s.sgl(0, 512)}, rxe.RecvWR{ID: 2}))
		s.open(rxe.QPConfig{SRQ: srq})
		s.send(data(roce.SendFirst, 0, 256))
		check(s.t, s.qp.Drain(s.t.Context()))
		check(s.t, s.qp.Drain(s.t.Context()))
		moveTo(s.t, s.qp, rxe.StateError)
		s.expect(1, rxe.StatusFlushed, "drained")
		s.expectNothing()
		s.expectEvents(rxe.EventLastWQEReached)
		if posted := must(srq.Query()).Posted; posted != 1 {
			s.t.Errorf("the SRQ has %d receives, want the one that was never taken", posted)
		}
	})
}

func TestDrainWaitsForTheHandler(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		var handled []uint64
		cq := must(s.dev.CreateCQEx(rxe.CQConfig{Handler: func(wc rxe.WC) {
			time.Sleep(time.Second)
			handled = append(handled, wc.ID)
		}}))
		s.open(rxe.QPConfig{SendCQ: cq, RecvCQ: cq})
		s.post(s.qp, rxe.SendWR{ID: 1})
		s.postRecv(s.qp, 2, 0, 0)
		ctx, cancel := context.WithTimeout(s.t.Context(), 1500*time.Millisecond)
		defer cancel()
		wantError(s.t, s.qp.Drain(ctx), context.DeadlineExceeded, "1 completion")
		if check(s.t, s.qp.Drain(s.t.Context())); !slices.Equal(handled, []uint64{1, 2}) {
			s.t.Errorf("handled %v", handled)
		}
		_, err := cq.Poll(make([]rxe.WC, 1))
		wantError(s.t, err, rxe.ErrInvalid, "cannot be polled")
	})
}

func TestArming(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		psn := roce.PSN(0)
		receive := func(solicited, want bool) {
			s.t.Helper()
			p := data(roce.SendOnly, psn, 0)
			p.Solicited, psn = solicited, psn+1
			s.postRecv(s.qp, 0, 0, 0)
			if s.send(p); (len(s.cq.Notified()) == 1) != want {
				s.t.Fatalf("message %d: notified is %v", p.PSN, !want)
			}
			if want {
				<-s.cq.Notified()
			}
		}
		receive(true, false)
		check(s.t, s.cq.Arm(true))
		receive(false, false)
		receive(true, true)
		receive(true, false)
		check(s.t, s.cq.Arm(false))
		check(s.t, s.cq.Arm(true))
		receive(false, true)

		check(s.t, s.cq.Arm(true))
		s.postRecv(s.qp, 0, 0, 0)
		if moveTo(s.t, s.qp, rxe.StateError); len(s.cq.Notified()) != 1 {
			s.t.Error("a flush did not count as solicited")
		}
	})
}

func TestOverflow(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.cq = must(s.dev.CreateCQEx(rxe.CQConfig{Depth: 1, Timestamps: true}))
		check(s.t, s.cq.Resize(2))
		s.open(rxe.QPConfig{})
		s.post(s.qp, rxe.SendWR{ID: 1}, rxe.SendWR{ID: 2}, rxe.SendWR{ID: 3})
		time.Sleep(time.Millisecond)
		s.send(ack(1))
		wantError(s.t, s.cq.Resize(1), rxe.ErrInvalid, "between 2 and")
		s.send(ack(2))
		if e := s.expectEvents(rxe.EventCQError, rxe.EventQPFatal); e[0].CQ != s.cq || e[1].QP != s.qp {
			s.t.Error("the events name other objects")
		}
		wantError(s.t, expectState(s.t, s.qp, rxe.StateError).Err, rxe.ErrOverflow)
		if wc := s.expect(1, rxe.StatusSuccess); !wc.Time.Equal(time.Now()) {
			s.t.Errorf("completed at %v", wc.Time)
		}
		s.expect(2, rxe.StatusSuccess)
		<-s.cq.Ready()
		_, err := s.cq.Wait(s.t.Context(), make([]rxe.WC, 1))
		wantError(s.t, err, rxe.ErrOverflow, "make it deeper")
	})
}

func TestWaitsEndWithTheirContext(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, _ *host) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		wantError(t, second(a.cq.Wait(ctx, make([]rxe.WC, 1))), context.DeadlineExceeded)
		wantError(t, second(a.events.Get(ctx)), context.DeadlineExceeded)
	})
}

func TestEveryWaiterGetsItsTurn(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		done := make(chan uint64, 3)
		for range 3 {
			go func() { done <- s.next().ID }()
		}
		synctest.Wait()
		s.post(s.qp, rxe.SendWR{ID: 1}, rxe.SendWR{ID: 2}, rxe.SendWR{ID: 4})
		if s.send(ack(2)); len(done) != 3 || <-done+<-done+<-done != 7 {
			s.t.Error("a waiter slept through its completion")
		}
	})
}

// outside is a receive queue and a completion queue of the test's own.
type outside struct {
	recvs []rxe.RecvWR
	wcs   []rxe.WC
}

func (o *outside) Len() int { return len(o.recvs) }

func (o *outside) Take(wr *rxe.RecvWR) bool {
	if len(o.recvs) == 0 {
		return false
	}
	wr.ID, wr.SGL, o.recvs = o.recvs[0].ID, append(wr.SGL, o.recvs[0].SGL...), o.recvs[1:]
	return true
}

func (o *outside) Complete(wc rxe.WC) bool {
	o.wcs = append(o.wcs, wc)
	return true
}

func TestSourceAndSink(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		o := &outside{recvs: []rxe.RecvWR{{ID: 1, SGL: s.sgl(0, 8)}, {ID: 2}}}
		s.open(rxe.QPConfig{RecvSource: o, RecvCQ: must(s.dev.CreateCQEx(rxe.CQConfig{Sink: o}))})
		s.send(data(roce.SendOnly, 0, 8))
		moveTo(s.t, s.qp, rxe.StateError)
		o.recvs = []rxe.RecvWR{{ID: 3}}
		check(s.t, s.qp.PostRecv())
		if len(o.wcs) != 3 || o.wcs[0].ByteLen != 8 || o.wcs[1].Status != rxe.StatusFlushed || o.wcs[2].ID != 3 {
			s.t.Errorf("completions are %+v", o.wcs)
		}
	})
}
