//go:build interop && linux

package interop

import (
	"errors"
	"fmt"
	"testing"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/test/rig"
)

// The kernel still has the connection of a process that crashed, and rejects the
// first request of a successor with the same QP number as stale.
func TestDialAfterACrash(t *testing.T) {
	r := rig.Shared(t)
	dial := func(m *managedEnd, port int) *cm.Conn {
		r.Guest.Start(t, "rping -s -a %v -p %d", rig.GuestIPv4, port)
		r.WaitListening(t, port)
		conn, err := m.mgr.Dial(m.ctx, fmt.Sprintf("%v:%d", rig.GuestIPv4, port), cm.ConnConfig{PD: m.pd, QP: rxe.QPConfig{SendCQ: m.cq, RecvCQ: m.cq}})
		orFatal(t, err)
		orFatal(t, conn.QP().PostSend(rxe.SendWR{Op: rxe.OpWrite}))
		if c := m.poll(); c.status != rxe.StatusSuccess {
			t.Fatalf("a WRITE: %+v", c)
		}
		return conn
	}
	reuse := func(cfg *rxe.Config) { cfg.LowestQPN = true }
	crashed := newManagedEnd(t, r, reuse)
	old := dial(crashed, 7003)
	orFatal(t, crashed.dev.Close()) // before its manager, so that no farewell leaves

	m := newManagedEnd(t, r, reuse)
	conn := dial(m, 7004)
	// One handshake is a REQ and an RTU. A stale one adds a REQ and a DREP.
	if sent := m.mgr.Counters().Sent; conn.QP().Num() != old.QP().Num() || sent < 3 {
		t.Errorf("QP %d after QP %d sent %d messages, so it was not stale", conn.QP().Num(), old.QP().Num(), sent)
	}
	orFatal(t, errors.Join(conn.Disconnect(m.ctx), conn.Close()))
}
