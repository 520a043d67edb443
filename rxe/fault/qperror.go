package fault

import (
	"net/netip"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/inject"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// stream is the packets for one QP in one direction.
type stream struct {
	direction link.Direction
	peer      netip.Addr
	qp        uint32
}

// failsAtStart reports whether a rule is a [QPError] that waits for no packet.
func (r Rule) failsAtStart() bool {
	return r.Action == QPError && !r.selectsTraffic() && r.Skip == 0 && r.Rate == 0
}

// failSelectedLocked fails the QPs that r selects now.
func (l *Link) failSelectedLocked(r *installed) {
	r.dueAtStart = false
	l.failQPsLocked(r, stream{}, func(e engines) int {
		qps := inject.QPs{Peer: r.Peer, Most: r.Count, Rule: r.String()}
		if r.Port != 0 {
			for _, c := range e.Conns(e.ctx) {
				if (c.Local.Port() == r.Port || c.Remote.Port() == r.Port) && (r.QP == 0 || r.QP == c.QPN) {
					qps.Numbers = append(qps.Numbers, c.QPN)
				}
			}
			if qps.Numbers == nil {
				return 0
			}
		} else if r.QP != 0 {
			qps.Numbers = []uint32{r.QP}
		}
		return e.FailQPs(e.ctx, qps)
	})
}

// judgeForQPLocked fails the QP that sends or receives a packet if r hits it. It reports whether to
// lose the packet, as all of its stream are until then, lest their request complete.
func (l *Link) judgeForQPLocked(r *installed, f *facts, p *roce.Packet, now time.Time) (lose bool) {
	s := stream{f.direction, f.peer(), f.qp}
	switch {
	case f.kind >= kindMalformed || f.qp == roce.GSIQPN || f.direction == link.Received && f.header.Dst.IsMulticast():
		return false
	case r.failing:
		return r.stream == s
	case !r.applies(now) || r.dueAtStart || !l.hitLocked(r, f):
		return false
	}
	qps := inject.QPs{Most: 1, Rule: r.String()}
	switch {
	case f.direction == link.Received:
		qps.Numbers = []uint32{f.qp}
	case p.Opcode.Service() == roce.ServiceUD:
		qps.Numbers = []uint32{p.SrcQP}
	default:
		qps.Peer, qps.RemoteQPN = s.peer, f.qp
	}
	l.failQPsLocked(r, s, func(e engines) int { return e.FailQPs(e.ctx, qps) })
	return true
}

// failQPsLocked gives r a hit for each QP that fail reports.
func (l *Link) failQPsLocked(r *installed, s stream, fail func(engines) int) {
	r.failing, r.stream = true, s
	l.askEnginesLocked(func(e engines) {
		failed := fail(e)
		var calls []func()
		l.mu.Lock()
		for range failed {
			calls = r.noteHit(calls)
		}
		r.failing = false
		calls = slices.Concat(calls, l.advanceLocked(time.Now()))
		l.mu.Unlock()
		run(calls)
	})
}
