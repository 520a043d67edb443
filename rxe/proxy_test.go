package rxe_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

func TestPostFailureFailsInItsTurn(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		cause := errors.New("no such address handle")
		wantError(t, a.newQP(rxe.QPConfig{}).PostFailure(1, cause), rxe.ErrInvalid, "needs RTS")

		qp, _ := connect(a, b, rxe.RC)
		write := rxe.SendWR{ID: 1, Op: rxe.OpWrite, SGL: a.sgl(0, 5000), Remote: b.mr.Remote(0)}
		a.post(qp, write)
		check(t, qp.PostFailure(2, cause))
		write.ID = 3
		a.post(qp, write)
		a.expect(1, rxe.StatusSuccess)
		wantError(t, a.expect(2, rxe.StatusLocalQPOperation).Err, cause)
		a.expect(3, rxe.StatusFlushed)

		datagrams := a.newQP(rxe.QPConfig{Type: rxe.UD})
		check(t, datagrams.Activate(1))
		check(t, datagrams.PostFailure(4, cause))
		a.expect(4, rxe.StatusLocalQPOperation)
	})
}

func TestAbandonTracesALeak(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		var names []trace.Name
		defer a.dev.Tracer().Attach(trace.RecorderFunc(func(e trace.Event) { names = append(names, e.Name) }))()
		wantError(t, b.dev.Abandon(a.mr), rxe.ErrInvalid)
		wantError(t, a.dev.Abandon(a.pd), rxe.ErrBusy)
		check(t, a.dev.Abandon(a.mr))
		check(t, a.dev.Abandon(a.mr))
		if want := []trace.Name{trace.ObjectLeak, trace.ObjectDestroy}; !slices.Equal(names, want) {
			t.Errorf("traced %v, want %v", names, want)
		}
	})
}
