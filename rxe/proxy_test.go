package rxe_test

import (
	"errors"
	"net"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

func TestPostFailureFailsInItsTurn(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		cause := errors.New("no such address handle")
		wantError(t, private.Of(a.newQP(rxe.QPConfig{})).PostFailure(1, cause), rxe.ErrInvalid, "needs RTS")

		qp, _ := connect(a, b, rxe.RC)
		write := rxe.SendWR{ID: 1, Op: rxe.OpWrite, SGL: a.sgl(0, 5000), Remote: b.mr.Remote(0)}
		a.post(qp, write)
		check(t, private.Of(qp).PostFailure(2, cause))
		write.ID = 3
		a.post(qp, write)
		a.expect(1, rxe.StatusSuccess)
		wantError(t, a.expect(2, rxe.StatusLocalQPOperation).Err, cause)
		a.expect(3, rxe.StatusFlushed)

		datagrams := a.newQP(rxe.QPConfig{Type: rxe.UD})
		check(t, datagrams.Activate(1))
		check(t, private.Of(datagrams).PostFailure(4, cause))
		a.expect(4, rxe.StatusLocalQPOperation)

		for words, c := range map[string]struct {
			wr     rxe.SendWR
			status rxe.Status
		}{
			"needs an MR":   {rxe.SendWR{Op: rxe.OpBindMW, Bind: &rxe.Binding{MW: must(a.pd.AllocMW(rxe.MWType1)), Length: 8}}, rxe.StatusBindFailed},
			"not 9":         {rxe.SendWR{Op: rxe.OpFetchAdd, SGL: a.sgl(0, 9)}, rxe.StatusLocalLength},
			"message has":   {rxe.SendWR{SGL: a.sgl(0, -1)}, rxe.StatusLocalLength},
			"Inline data":   {rxe.SendWR{Inline: make([]byte, rxe.MaxInline+1)}, rxe.StatusLocalLength},
			"multiple of 8": {rxe.SendWR{Op: rxe.OpAtomicWrite, SGL: a.sgl(0, 8), Remote: b.mr.Remote(4)}, rxe.StatusRemoteInvalid},
			"unknown Op":    {rxe.SendWR{Op: 10}, rxe.StatusLocalQPOperation},
		} {
			qp, _ = connect(a, b, rxe.RC)
			check(t, private.Of(qp).PostFailure(5, qp.PostSend(c.wr)))
			a.expect(5, c.status, words)
		}
	})
}

func TestAbandonTracesALeak(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, _ *host) {
		var names []trace.Name
		defer a.dev.Tracer().Attach(trace.RecorderFunc(func(e trace.Event) { names = append(names, e.Name) }))()
		private.Of(a.dev).Abandon(a.pd) // which the MR uses
		private.Of(a.dev).Abandon(a.pd, a.mr, a.mr)
		if want := []trace.Name{trace.ObjectLeak, trace.ObjectDestroy, trace.ObjectLeak, trace.ObjectDestroy}; !slices.Equal(names, want) {
			t.Errorf("traced %v, want %v", names, want)
		}
	})
}

// asleep is a link that never wakes the device's goroutine.
type asleep struct {
	link.Link
	closed chan struct{}
}

func (l asleep) Wait() error {
	<-l.closed
	return net.ErrClosed
}

func (l asleep) Close() error {
	close(l.closed)
	return l.Link.Close()
}

func TestProgressDoesTheDevicesWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev := must(rxe.New(asleep{link.NewLoopback(gidtable.Interface{}), make(chan struct{})}, rxe.Config{}))
		defer dev.Close()
		cq := must(dev.CreateCQ(1))
		qp := must(must(dev.AllocPD()).CreateQP(rxe.QPConfig{SendCQ: cq, RecvCQ: cq}))
		self := must(qp.Endpoint(ipv4Index))
		check(t, qp.Connect(t.Context(), self, self))
		synctest.Wait()
		check(t, qp.PostSend(rxe.SendWR{Op: rxe.OpWrite}))
		rounds := 0
		for dev.Progress() {
			rounds++
		}
		if n := must(cq.Poll(make([]rxe.WC, 1))); rounds != 2 || n != 1 {
			t.Errorf("%d completions after %d rounds, want 1 after the request and its ACK", n, rounds)
		}
	})
}

// altered is a link whose received packets have lost their IP IDs, as after GRO.
type altered struct {
	link.Link
	offBy uint16 // of the other ID that it offers
}

func (l altered) Receive() []link.Packet {
	packets := l.Link.Receive()
	for i := range packets {
		p := &packets[i]
		p.Header.ID, p.AltID, p.HasAltID = p.Header.ID+100, p.Header.ID+l.offBy, true
	}
	return packets
}

func TestOtherIPIDMustPassTheICRCToo(t *testing.T) {
	for offBy, status := range []rxe.Status{rxe.StatusSuccess, rxe.StatusRetryExceeded} {
		synctest.Test(t, func(t *testing.T) {
			network := link.NewNetwork()
			a, b := newHost(t, network, 1, rxe.Config{}), &host{t: t}
			b.start(altered{plugIn(network, 2), uint16(offBy)}, rxe.Config{})
			defer func() { check(t, b.dev.Close()) }()
			qp, _ := connect(a, b, rxe.RC)
			a.post(qp, rxe.SendWR{ID: 1})
			a.expect(1, status)
		})
	}
}
