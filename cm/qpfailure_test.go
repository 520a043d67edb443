package cm_test

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

func TestConnEndsWhenItsQPFails(t *testing.T) {
	type ends struct {
		a, b           *host
		client, server *cm.Conn
	}
	post := func(wr rxe.SendWR) func(ends) { return func(e ends) { check(e.client.QP().PostSend(wr)) } }
	modify := func(to rxe.State) func(ends) {
		return func(e ends) { check(e.client.QP().Modify(e.a.t.Context(), rxe.QPAttr{State: to}, rxe.AttrState)) }
	}
	badKey := rxe.SendWR{Op: rxe.OpSend, SGL: []rxe.SGE{{Addr: 8, Length: 8, LKey: 0x1234}}}
	for name, c := range map[string]struct {
		qp     rxe.QPType
		fail   func(ends)
		status rxe.Status // of the request to blame, if there is one
		words  string
		both   bool // the server's QP fails too
	}{
		"no acknowledgement": {status: rxe.StatusRetryExceeded, fail: func(e ends) {
			e.a.fault("drop op=rc")
			post(rxe.SendWR{Op: rxe.OpWrite})(e)
		}},
		"no receive":      {status: rxe.StatusRNRRetryExceeded, fail: post(rxe.SendWR{Op: rxe.OpSend})},
		"a bad local key": {status: rxe.StatusLocalProtection, fail: post(badKey)},
		"the same on UC":  {status: rxe.StatusLocalProtection, fail: post(badKey), qp: rxe.UC},
		"a bad remote key": {
			status: rxe.StatusRemoteAccess, both: true,
			fail: post(rxe.SendWR{Op: rxe.OpWrite, Inline: []byte("x"), Remote: rxe.Remote{Addr: 8, RKey: 0x1234}}),
		},
		"a short receive": {status: rxe.StatusRemoteInvalid, both: true, fail: func(e ends) {
			check(e.server.QP().PostRecv(rxe.RecvWR{}))
			post(rxe.SendWR{Op: rxe.OpSend, Inline: []byte("x")})(e)
		}},
		"a full CQ": {words: "overflow", fail: func(e ends) {
			for range 65 {
				post(rxe.SendWR{Op: rxe.OpWrite})(e)
			}
		}},
		"moved to ERR": {words: "moved to the error state", fail: modify(rxe.StateError)},
		"reset":        {words: "was reset", fail: modify(rxe.StateReset)},
		"drained":      {words: "drained", fail: func(e ends) { check(e.client.QP().Drain(e.a.t.Context())) }},
		"closed":       {words: "was destroyed", fail: func(e ends) { check(e.client.QP().Close()) }},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world, a, b *host) {
				a.untidy = true // some cases misuse the QP
				pd, qp := a.verbs()
				qp.Type = c.qp
				client, server := pair(a, b, "192.0.2.2:7174",
					cm.ConnConfig{PD: pd, QP: qp}, cm.ConnConfig{QP: rxe.QPConfig{Type: c.qp}, RNRRetryCount: 1})
				c.fail(ends{a, b, client, server})
				w.awaitEnd(client, server)

				fails(w.t, client.Err(), cm.ErrQPFailed, c.words)
				if cause, _ := errors.AsType[*rxe.CompletionError](client.Err()); c.words == "" && (cause == nil || cause.Status != c.status) {
					w.t.Errorf("the cause is %v, want %v", client.Err(), c.status)
				}
				want := cm.ErrDisconnected
				if c.both {
					want = cm.ErrQPFailed
				}
				fails(w.t, server.Err(), want, "")
				check(client.Disconnect(w.t.Context()))
				info := client.Info()
				equal(w.t, "the state and its error", [2]any{info.State, info.Err}, [2]any{"TIMEWAIT", client.Err()})
			})
		})
	}
}

func (w *world) awaitEnd(conns ...*cm.Conn) {
	w.t.Helper()
	for _, c := range conns {
		select {
		case <-c.Done():
		case <-time.After(time.Minute):
			w.t.Fatalf("the connection of %v is still open", c.LocalAddr())
		}
	}
}

func TestFailedConnRepeatsItsDREQ(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		client, server := pair(a, b, "192.0.2.2:7174", cm.ConnConfig{}, cm.ConnConfig{})
		a.fault("carrier-loss for=6s")
		check(client.QP().PostSend(rxe.SendWR{Op: rxe.OpWrite}))
		cause := completion(w.t, client.CQ()).Err
		fails(w.t, client.Err(), cause, "")
		equal(w.t, "the server's error while the cable is out", server.Err(), nil)

		start := time.Now()
		check(client.Disconnect(w.t.Context()))
		equal(w.t, "the wait for the confirmation", time.Since(start), activeRetry)
		fails(w.t, server.Err(), cm.ErrDisconnected, "")
	})
}

func TestQPFailsBeforeTheConfirmation(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		a.fault("drop op=rtu")
		l := must(b.Listen(":7174", cm.ListenConfig{}))
		defer l.Close()
		active := a.connecting(b.at(port))
		go func() {
			a.next(cm.EventEstablished)
			check(active.QP().PostSend(rxe.SendWR{Op: rxe.OpWrite, Inline: []byte("x"), Remote: rxe.Remote{RKey: 0x1234}}))
		}()
		server := must(l.Accept(w.t.Context()))
		defer server.Close()
		fails(w.t, server.Err(), cm.ErrQPFailed, "0x1234")
		a.after(0, cm.EventDisconnected, 0)
	})
}

func TestQPFailsDuringDial(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		_, err := h.Dial(h.t.Context(), p.at().String(), cm.ConnConfig{Setup: func(c *cm.Conn) error {
			time.AfterFunc(time.Second, func() { check(c.QP().Drain(h.t.Context())) })
			return nil
		}})
		fails(h.t, err, cm.ErrQPFailed, "drained")
		expect[*mad.REQ](p)
		expect[*mad.REJ](p)
	})
}

// As in Linux, an ID hears nothing and sends nothing.
func TestIDWhoseQPFails(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		b.listen(b.id())
		active, passive := connect(a, b)
		equal(w.t, "the error of a sound connection", active.Info().Err, nil)
		check(active.QP().Drain(w.t.Context()))
		check(passive.DestroyQP())
		a.silent()
		b.silent()
		equal(w.t, "the states", active.Info().State+" "+passive.Info().State, "ESTABLISHED ESTABLISHED")
		fails(w.t, a.IDs()[0].Err, cm.ErrQPFailed, "drained")
		fails(w.t, passive.Info().Err, cm.ErrQPFailed, "has no QP")
	})
}

func TestStaleConnEndsThoughItCannotSendADREQ(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		l := must(h.Listen(":7174", cm.ListenConfig{}))
		defer l.Close()
		p.send(p.req())
		go func() {
			time.Sleep(time.Second)
			p.send(&mad.RTU{LocalID: peerID, RemoteID: expect[*mad.REP](p).LocalID})
		}()
		conn := must(l.Accept(h.t.Context()))
		defer conn.Close()
		time.Sleep(time.Second)
		h.fault("addr-remove for=1s")
		time.Sleep(2 * time.Second) // the address is back, as another GID
		again := p.req()
		again.LocalID++
		p.send(again)
		equal(h.t, "the reason", expect[*mad.REJ](p).Reason, mad.RejectStaleConnection)
		time.Sleep(timewait)
		synctest.Wait()
		fails(h.t, conn.Err(), cm.ErrDisconnected, "")
	})
}
