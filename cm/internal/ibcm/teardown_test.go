package ibcm

import (
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/cm/internal/timer"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/trace"
)

// silentWire takes every message, and holds it until it is cancelled.
type silentWire struct{ held int }

func (*silentWire) Prepare(gsi.Path, mad.MAD) (*gsi.Send, error) { return new(gsi.Send), nil }
func (*silentWire) Extend(*gsi.Send, time.Duration)              {}

func (w *silentWire) Post(*gsi.Send) error {
	w.held++
	return nil
}

func (w *silentWire) Cancel(s *gsi.Send) {
	w.held--
	s.Owner.SendDone(s, gsi.Result{})
}

func TestOldestLingeringConnectionMakesRoom(t *testing.T) {
	wire := new(silentWire)
	e := New(Config{Wire: wire, Timers: new(timer.Set), Tracer: new(trace.Tracer)})
	conns := make([]*Conn, maxLingering+1)
	for i := range conns {
		c := e.NewConn(gsi.Path{})
		conns[i], c.state = c, Established
		if err := c.SendDREQ(); err != nil {
			t.Fatal(err)
		}
		c.Linger()
	}
	if wire.held != maxLingering || !conns[0].destroyed() || conns[1].destroyed() {
		t.Errorf("%d DREQs are repeated, and the two oldest connections are in %v and %v", wire.held, conns[0].state, conns[1].state)
	}
}
