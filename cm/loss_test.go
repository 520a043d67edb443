package cm_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
)

func TestEachMessageLostDuplicatedAndLate(t *testing.T) {
	for _, op := range []string{"req", "rep", "rtu", "dreq", "drep"} {
		for _, action := range []string{"drop count=1", "drop count=3", "duplicate", "delay by=1s", "delay by=6s count=1", "delay by=40s count=1"} {
			t.Run(action+" "+op, func(t *testing.T) {
				inWorld(t, func(w *world, a, b *host) {
					sender := a
					if op == "rep" || op == "drep" {
						sender = b
					}
					sender.fault(action + " dir=sent op=" + op)
					listener := b.listen(b.id())
					active, passive := connect(a, b)
					check(listener.Close()) // a request that comes after the end would be a new one
					talk(w.t, active.QP(), passive.QP())
					check(active.Disconnect())
					equal(w.t, "b's status", b.next(cm.EventDisconnected).Status, 0)
					check(passive.Disconnect())
					equal(w.t, "a's status", a.next(cm.EventDisconnected).Status, 0)
					for _, h := range []*host{a, b} {
						h.next(cm.EventTimewaitExit)
						h.silent()
					}
					if sender.faults.List()[0].Hits == 0 {
						w.t.Error("the fault never struck")
					}
				})
			})
		}
	}
}

// These messages have no timer of their own: the request's timer makes up for them.
func TestAnswersLostDuplicatedAndLate(t *testing.T) {
	for _, op := range []string{"mra", "rej", "sidr_req", "sidr_rep"} {
		for _, action := range []string{"drop count=1", "duplicate", "delay by=6s count=1"} {
			t.Run(action+" "+op, func(t *testing.T) {
				inWorld(t, func(w *world, a, b *host) {
					b.fault(action + " op=" + op)
					switch op {
					case "mra":
						b.listen(b.id())
						a.connecting(b.at(port))
						time.Sleep(2 * tries * activeRetry)
						b.accepting()
						a.after(0, cm.EventEstablished, 0)
					case "rej":
						a.connecting(b.at(port))
						equal(w.t, "the reason", a.next(cm.EventRejected).Status, 8)
					default:
						b.listen(b.udID())
						ctx, cancel := context.WithCancel(context.Background())
						defer cancel()
						go answerLookups(ctx, b.queue)
						check(a.route(a.udID(), b.at(port)).Connect(nil))
						equal(w.t, "the QPN", a.next(cm.EventEstablished).UD.QPN, 9)
					}
					a.silent()
					if b.faults.List()[0].Hits == 0 {
						w.t.Error("the fault never struck")
					}
				})
			})
		}
	}
}

func answerLookups(ctx context.Context, q *cm.Queue) {
	for e, err := q.Get(ctx); err == nil; e, err = q.Get(ctx) {
		check(errors.Join(e.ID.Accept(&cm.ConnParam{QPN: 9}), e.ID.Close()))
	}
}
