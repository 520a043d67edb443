package rsocket

import (
	"context"
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
)

func TestListenFailures(t *testing.T) {
	inBubble(t, func(_ *testing.T, w *world) {
		w.listen(Config{})
		w.fails(second(Listen(w.server.CM(), port)), "listen", cm.ErrAddrInUse)
		w.fails(second(Listen(w.server.CM(), "7471")), "listen", cm.ErrInvalid)
		w.fails(second(Config{Backlog: -1}.Listen(w.server.CM(), ":1")), "listen", cm.ErrInvalid)
	})
}

func TestListenerRefusesOtherProtocols(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		if p, _ := w.script(Config{}, 0, func(h *hello) { h.table.length = 0 }); p != nil {
			t.Error("a peer without slots was accepted")
		}
		l := w.listen(Config{})
		_, err := w.client.CM().Dial(t.Context(), w.address(), cm.ConnConfig{})
		if _, refused := errors.AsType[*cm.RejectError](err); !refused {
			t.Errorf("a request without private data: %v", err)
		}
		w.dial(Config{})
		w.keep(l.Accept())
	})
}

func TestClosedListener(t *testing.T) {
	inBubble(t, func(_ *testing.T, w *world) {
		l := w.listen(Config{})
		accept := func() error { return second(l.Accept()) }
		a, b := later(accept), later(accept)
		w.must(l.Close())
		w.fails(<-a, "accept", net.ErrClosed)
		w.fails(<-b, "accept", net.ErrClosed)
		w.fails(l.Close(), "close", net.ErrClosed)

		l = w.listen(Config{})
		accepted, _ := w.dial(Config{}), w.keep(l.Accept())
		waiting := w.dial(Config{})
		time.Sleep(time.Second)
		w.must(l.Close())
		w.fails(second(io.ReadAll(waiting)), "read", syscall.ECONNRESET)
		time.Sleep(time.Second)
		w.must(second(accepted.Write([]byte("still open"))))
	})
}

func TestAcceptReportsALostDevice(t *testing.T) {
	inBubble(t, func(_ *testing.T, w *world) {
		bound, err := Listen(w.server.CM(), w.server.HostPort(1))
		w.must(err)
		defer bound.Close()
		wildcard := w.listen(Config{})
		w.server.RemoveDevice()
		for _, l := range []net.Listener{bound, bound, wildcard} {
			w.fails(second(l.Accept()), "accept", cm.ErrNoDevice)
		}
		waiting := later(func() error { return second(wildcard.Accept()) })
		wildcard.Close()
		w.fails(<-waiting, "accept", net.ErrClosed)
	})
}

func TestClientMayFinishBeforeAccept(t *testing.T) {
	inBubble(t, func(_ *testing.T, w *world) {
		l := w.listen(Config{})
		w.AddFault("drop op=rtu")
		c, data := w.dial(Config{}), noise(firstSegment)
		w.must(errors.Join(second(c.Write(data)), c.Close()))
		w.reads(w.keep(l.Accept()), data)
	})
}

func TestBacklog(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		const backlog, dials = 3, 10
		l, connected := w.listen(Config{Backlog: backlog}), make(chan net.Conn, dials)
		for range dials {
			w.client.Go(func(ctx context.Context) {
				c, err := Dial(ctx, w.client.CM(), w.address())
				if err != nil {
					t.Error(err)
				}
				connected <- c
			})
		}
		for accepted := range dials {
			time.Sleep(2 * slowHandshake)
			if want := min(accepted+backlog, dials); len(connected) != want || len(w.server.Device().QPs()) != 1+want {
				t.Fatalf("after %d Accepts, %d are connected, want %d", accepted, len(connected), want)
			}
			w.keep(l.Accept())
		}
		for range dials {
			w.keep(<-connected, nil)
		}
	})
}

func TestUnfinishedHandshakesGiveWay(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		l := w.listen(Config{Backlog: 2})
		stalling := w.AddHost("stalling")
		stalling.AddFault("drop op=rtu")
		for range 2 {
			w.keep(Dial(t.Context(), stalling.CM(), w.address()))
		}
		start := time.Now()
		c := w.dial(Config{})
		if from := w.keep(l.Accept()).RemoteAddr(); from.String() != c.LocalAddr().String() || time.Since(start) > 2*slowHandshake {
			t.Errorf("accepted %v after %v", from, time.Since(start))
		}
	})
}
