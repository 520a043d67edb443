//go:build interop && linux

package interop

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/test/rig"
)

// The kernel still has the connection of a process that crashed, and rejects the
// first request of a successor with the same QP number as stale. It also answers keep-alives.
func TestDialAfterACrash(t *testing.T) {
	r := rig.Shared(t)
	dial := func(m *managedEnd, port int) *cm.Conn {
		r.Guest.Start(t, "rping -s -a %v -p %d", rig.GuestIPv4, port)
		r.WaitListening(t, port)
		conn, err := m.mgr.Dial(m.ctx, fmt.Sprintf("%v:%d", rig.GuestIPv4, port), cm.ConnConfig{PD: m.pd, QP: rxe.QPConfig{SendCQ: m.cq, RecvCQ: m.cq}})
		orFatal(t, err)
		return conn
	}
	reuse := func(cfg *rxe.Config) { cfg.LowestQPN = true }
	crashed := newManagedEnd(t, r, reuse)
	old := dial(crashed, 7003)
	emptyWrite(crashed, old)
	orFatal(t, crashed.dev.Close()) // before its manager, so that no farewell leaves

	m := newManagedEnd(t, r, reuse)
	conn := dial(m, 7004)
	// One handshake is a REQ and an RTU. A stale one adds a REQ and a DREP.
	if sent := m.mgr.Counters().Sent; conn.QP().Num() != old.QP().Num() || sent < 3 {
		t.Errorf("QP %d after QP %d sent %d messages, so it was not stale", conn.QP().Num(), old.QP().Num(), sent)
	}
	keepsAlive(t, r, m, conn)
	orFatal(t, errors.Join(conn.Disconnect(m.ctx), conn.Close()))
}

func emptyWrite(m *managedEnd, conn *cm.Conn) {
	m.t.Helper()
	orFatal(m.t, conn.QP().PostSend(rxe.SendWR{ID: 7, Op: rxe.OpWrite}))
	if c := m.poll(); c.status != rxe.StatusSuccess || c.id != 7 {
		m.t.Fatalf("a WRITE: %+v", c)
	}
}

// keepsAlive has the kernel answer more keep-alives than a silent peer would get, before the
// first request and after one. It must take them for duplicates, and execute none.
func keepsAlive(t *testing.T, r *rig.Rig, m *managedEnd, conn *cm.Conn) {
	const rounds, answers = 2, 10
	duplicates := func() (n int) {
		_, err := fmt.Sscan(r.Guest.Run(t, "cat /sys/class/infiniband/*/ports/1/hw_counters/duplicate_request"), &n)
		orFatal(t, err)
		return n
	}
	accepted := func() uint64 {
		c := m.dev.Counters()
		for _, d := range c.Drops {
			c.PacketsReceived -= min(d.Count, c.PacketsReceived)
		}
		return c.PacketsReceived
	}
	before := duplicates()
	for range rounds {
		want := accepted() + answers
		rig.Eventually(t, "answers to keep-alives", func() bool {
			orFatal(t, conn.SetKeepAlive(time.Millisecond)) // again and again, so that a slow guest fails nothing
			return accepted() >= want
		})
		orFatal(t, errors.Join(conn.SetKeepAlive(-1), conn.Err()))
		emptyWrite(m, conn)
	}
	if n := duplicates() - before; n < answers { // a message of the CM may have passed for an answer
		t.Errorf("the kernel has counted %d duplicates", n)
	}
}
