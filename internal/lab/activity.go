package lab

import (
	"context"
	"slices"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/verdict"
	"github.com/gorxe/gorxe/rxe"
)

// Activity is what the programs of a lab are in the middle of.
type Activity struct {
	// Programs counts those under gorxe exec that run.
	Programs int
	// Awaiting says that a CM ID waits for its peer's answer, or else for its own timer.
	Awaiting bool
	// Ending says that a connection or a QP has ended, and has not been destroyed.
	Ending bool
}

// Activity asks the hosts.
func (l *Lab) Activity(ctx context.Context) Activity {
	a := Activity{Programs: l.Programs()}
	for _, h := range l.hosts {
		in := h.life.Running()
		if in == nil {
			continue
		}
		// The calls fail only for a wrong interface.
		conns, _ := daemon.ConnsCall().On(ctx, in.Daemon, "", daemon.ConnsArgs{}, nil)
		for _, c := range conns {
			a.Awaiting = a.Awaiting || c.PID != 0 && verdict.AwaitsAnswer(c.State)
			a.Ending = a.Ending || c.PID != 0 && slices.Contains([]string{"DREQ_RCVD", "TIMEWAIT", "IDLE", daemon.StateSilent}, c.State)
		}
		qps, _ := daemon.QPsCall().On(ctx, in.Daemon, "", daemon.None{}, nil)
		a.Ending = a.Ending || slices.ContainsFunc(qps, func(q daemon.QP) bool { return q.State == rxe.StateError.String() })
	}
	return a
}

// Programs returns how many run under gorxe exec.
func (l *Lab) Programs() int { return len(l.programs.on("")) }

// ListensOnTCP reports whether one of those programs does.
func (l *Lab) ListensOnTCP() bool { return len(l.tcpListeners("")) > 0 }
