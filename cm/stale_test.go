package cm_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

func TestDialAfterARestart(t *testing.T) {
	for name, c := range map[string]struct {
		fault  string
		within time.Duration
	}{
		"at once":          {"", 20 * time.Millisecond},
		"the DREQ is lost": {"drop op=dreq count=1", activeRetry},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world, _, b *host) {
				const connections = 30
				a := w.host(func(h *host) { h.rxe.LowestQPN = true })
				a.untidy = true
				w.net.SetLatency(time.Millisecond)
				b.serve(":7174", cm.ListenConfig{})
				for range connections {
					must(a.Dial(w.t.Context(), "192.0.2.2:7174", cm.ConnConfig{}))
				}
				time.Sleep(time.Second)
				number := a.IDs()[0].QPN
				a.restart()
				if c.fault != "" {
					b.fault(c.fault)
				}

				setups, s, start := 0, session{receives: 2}, time.Now()
				conn := must(a.Dial(w.t.Context(), "192.0.2.2:7174", cm.ConnConfig{Setup: func(c *cm.Conn) error {
					setups++
					return s.setup(c)
				}}))
				if took := time.Since(start); took < 4*time.Millisecond || took > c.within {
					w.t.Errorf("Dial took %v, want two round trips and at most %v", took, c.within)
				}
				equal(w.t, "the calls of Setup", setups, 1)
				equal(w.t, "the QP's number", conn.QP().Num(), number)
				equal(w.t, "the flushed receives", must(conn.CQ().Poll(make([]rxe.WC, 2))), 0)
				check(conn.QP().PostSend(rxe.SendWR{Op: rxe.OpWrite}))
				check(completion(w.t, conn.CQ()).Err)
				equal(w.t, "b's IDs, with its listener", len(b.IDs()), connections+1)
				check(conn.Close())
			})
		})
	}
}

// alwaysStale rejects every request as stale, until the end of the test.
func (h *host) alwaysStale() {
	h.listen(h.id())
	go func() {
		for e, err := h.queue.Get(h.t.Context()); err == nil; e, err = h.queue.Get(h.t.Context()) {
			check(errors.Join(e.ID.RejectWithReason(mad.RejectStaleConnection, nil), e.ID.Close()))
		}
	}()
}

func TestDialStopsAskingAStalePeer(t *testing.T) {
	for name, c := range map[string]struct {
		interrupt func(*host)
		latency   time.Duration
		deadline  time.Duration
		took      time.Duration
		kind      error
		words     string
	}{
		"by itself": {deadline: time.Hour, took: 5116 * time.Millisecond, words: "still rejected by 192.0.2.2:7174: stale connection"},
		"over a slow path": {
			latency:  500 * time.Millisecond,
			deadline: time.Hour, took: 6124 * time.Millisecond, words: "still rejected",
		},
		"with ctx": {deadline: time.Second, took: time.Second, kind: context.DeadlineExceeded, words: "stale connection"},
		"with the device": {
			interrupt: func(h *host) { check(h.RemoveDevice(h.dev)) },
			deadline:  time.Hour, took: time.Second, kind: cm.ErrNoDevice,
		},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world, a, b *host) {
				b.alwaysStale()
				w.net.SetLatency(c.latency)
				if c.interrupt != nil {
					time.AfterFunc(time.Second, func() { c.interrupt(a) })
				}
				ctx, cancel := context.WithTimeout(w.t.Context(), c.deadline)
				defer cancel()
				start := time.Now()
				_, err := a.Dial(ctx, "192.0.2.2:7174", cm.ConnConfig{})
				fails(w.t, err, c.kind, c.words)
				equal(w.t, "whether it is a RejectError", errors.As(err, new(*cm.RejectError)), c.interrupt == nil)
				equal(w.t, "the time that it took", time.Since(start), c.took)
			})
		})
	}
}

func TestStaleRejectEndsAnEstablishedConn(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		dialled := make(chan *cm.Conn)
		go func() { dialled <- must(h.Dial(h.t.Context(), p.at().String(), cm.ConnConfig{})) }()
		synctest.Wait()
		req := expect[*mad.REQ](p)
		p.send(p.rep(req))
		conn := <-dialled
		defer conn.Close()
		p.send(&mad.REJ{LocalID: peerID, RemoteID: req.LocalID, Subject: mad.SubjectOther, Reason: mad.RejectStaleConnection})
		fails(h.t, conn.Err(), nil, "stale connection")
		equal(h.t, "the QP's state", qpState(conn.QP()), rxe.StateError)
	})
}
