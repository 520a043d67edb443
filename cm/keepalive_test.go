package cm_test

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

const serverAddress = "192.0.2.2:7174"

func TestKeepAliveEndsAConnectionToASilentPeer(t *testing.T) {
	for name, c := range map[string]struct {
		keepAlive, after time.Duration
		passive          bool
		fault            string
	}{
		"the default":      {after: 30 * time.Second, fault: "drop"},
		"the passive side": {after: 30 * time.Second, fault: "drop", passive: true},
		"longer":           {keepAlive: time.Minute, after: 2 * time.Minute, fault: "drop"},
		"very short":       {keepAlive: time.Millisecond, after: time.Second + time.Millisecond, fault: "drop"},
		"no link":          {after: 30 * time.Second, fault: "link-down"},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world, a, b *host) {
				own, other := cm.ConnConfig{KeepAlive: c.keepAlive}, cm.ConnConfig{KeepAlive: -1}
				var conn *cm.Conn
				if c.passive {
					_, conn = pair(b, a, "192.0.2.1:7174", other, own)
				} else {
					conn, _ = pair(a, b, serverAddress, own, other)
				}
				check(conn.QP().PostRecv(rxe.RecvWR{ID: 7}))
				start := time.Now()
				a.fault(c.fault)
				wc := completion(w.t, conn.CQ())
				equal(w.t, "the wait", time.Since(start), c.after)
				equal(w.t, "the receive", [2]any{wc.ID, wc.Status}, [2]any{uint64(7), rxe.StatusFlushed})
				<-conn.Done()
				fails(w.t, conn.Err(), cm.ErrQPFailed, "answered none of 8 keep-alives")
				for _, err := range []error{conn.Err(), wc.Err} {
					if e, ok := errors.AsType[net.Error](err); !ok || !e.Timeout() || !errors.Is(err, syscall.ETIMEDOUT) {
						w.t.Errorf("%v is no timeout", err)
					}
				}
			})
		})
	}
}

func TestKeepAliveDisturbsNothing(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		// One slot in each queue, and no right to read: none of that may matter.
		cfg := cm.ConnConfig{QP: rxe.QPConfig{SendDepth: 1, RecvDepth: 1}, ResponderResources: -1, InitiatorDepth: -1}
		client, server := pair(a, b, serverAddress, cfg, cfg)
		for range 2 { // before the first request, and after one
			before, sent := must(client.QP().Query()), a.dev.Counters().PacketsSent
			time.Sleep(10*time.Minute + time.Second)
			if n := a.dev.Counters().PacketsSent - sent; n < 40 || n > 80 {
				w.t.Errorf("%d packets in 40 periods", n)
			}
			after := must(client.QP().Query())
			equal(w.t, "the sequence numbers", [2]any{after.SQPSN, after.RQPSN}, [2]any{before.SQPSN, before.RQPSN})
			for _, c := range []*cm.Conn{client, server} {
				check(c.Err())
				equal(w.t, "the completions", must(c.CQ().Poll(make([]rxe.WC, 1))), 0)
			}
			talk(w.t, client.QP(), server.QP())
		}
		for _, h := range []*host{a, b} {
			counters := h.dev.Counters()
			equal(w.t, "the retransmissions", counters.Retransmits+counters.Probes+counters.Timeouts, 0)
			for _, d := range counters.Drops {
				equal(w.t, d.Reason, d.Count, 0)
			}
		}
	})
}

func TestKeepAliveOutlastsAShortOutage(t *testing.T) {
	for _, fault := range []string{"drop", "link-down"} {
		inWorld(t, func(w *world, a, b *host) {
			client, server := pair(a, b, serverAddress, cm.ConnConfig{}, cm.ConnConfig{})
			time.Sleep(14 * time.Second)
			a.fault(fault)
			time.Sleep(13 * time.Second)
			a.faults.Clear()
			time.Sleep(time.Minute)
			talk(w.t, client.QP(), server.QP())
		})
	}
}

func TestDefaultKeepAliveLeavesRetriesTheirTime(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		cfg := cm.ConnConfig{ACKTimeout: 23} // 34 s
		client, server := pair(a, b, serverAddress, cfg, cfg)
		a.fault("drop")
		check(client.QP().PostSend(rxe.SendWR{}))
		time.Sleep(3 * time.Minute)
		a.faults.Clear()
		check(completion(w.t, client.CQ()).Err)

		a.fault("drop")
		time.Sleep(10 * time.Minute)
		fails(w.t, server.Err(), syscall.ETIMEDOUT, "keep-alives")
		a.faults.Clear()
		check(errors.Join(client.Close(), server.Close()))
		time.Sleep(time.Hour) // the timewait is as patient
	})
}

// Otherwise synctest could not report a deadlock.
func TestKeepAlivesComeToAnEndInABubble(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		a, b := w.host(), w.host()
		client, _ := pair(a, b, serverAddress, cm.ConnConfig{KeepAlive: time.Second}, cm.ConnConfig{KeepAlive: -1})
		time.Sleep(3 * time.Hour)
		sent := a.dev.Counters().PacketsSent
		time.Sleep(time.Hour)
		equal(w.t, "the packets", a.dev.Counters().PacketsSent, sent)
		check(client.Err())
	})
}

func TestTrafficReplacesKeepAlives(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		client, _ := pair(a, b, serverAddress, cm.ConnConfig{}, cm.ConnConfig{})
		synctest.Wait()
		sent := a.dev.Counters().PacketsSent + b.dev.Counters().PacketsSent
		for range 10 {
			time.Sleep(14 * time.Second)
			check(client.QP().PostSend(rxe.SendWR{}))
			check(completion(w.t, client.CQ()).Err)
		}
		synctest.Wait()
		equal(w.t, "the packets", a.dev.Counters().PacketsSent+b.dev.Counters().PacketsSent-sent, 20)
	})
}

func TestSetKeepAlive(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		client, server := pair(a, b, serverAddress, cm.ConnConfig{}, cm.ConnConfig{KeepAlive: 1<<63 - 1})
		check(client.SetKeepAlive(-1))
		a.fault("drop")
		time.Sleep(time.Hour)
		check(errors.Join(client.Err(), server.Err()))

		start := time.Now()
		check(client.SetKeepAlive(4 * time.Second))
		<-client.Done()
		equal(w.t, "the wait", time.Since(start), 8*time.Second)
		check(client.Close())
		fails(w.t, client.SetKeepAlive(0), net.ErrClosed, "the connection")
	})
}

func TestUCHasNoKeepAlive(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		cfg := cm.ConnConfig{QP: rxe.QPConfig{Type: rxe.UC}}
		client, _ := pair(a, b, serverAddress, cfg, cfg)
		time.Sleep(time.Hour)
		check(client.Err())
		fails(w.t, client.SetKeepAlive(time.Second), cm.ErrInvalid, "needs RC")
		cfg.KeepAlive = time.Second
		_, err := b.Listen(":7", cm.ListenConfig{Conn: cfg})
		fails(w.t, err, cm.ErrInvalid, "needs RC")
	})
}
