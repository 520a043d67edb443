package transport

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/roce"
)

// A super-frame may not survive the way to a peer. Some receivers lose it whole. A NIC
// that segments it and numbers the IPv4 IDs differently from the kernel spoils the ICRC
// of every packet but the first. Neither can be asked, so each side of an RC QP keeps
// one probe going: a packet that left as the second of its frame. The probe passes if
// the peer gets it, and fails if the peer misses that very packet or the one before it.

const (
	// A peer is refused once so many more probes have failed than passed. Random loss
	// fails a few, so it takes more after a super-frame has arrived.
	maxUntriedFailures   = 3
	maxConfirmedFailures = 12
	// A refusal ends after a pause, which is four times as long each time.
	firstGSOPause = time.Second
	maxGSOPause   = 1024 * time.Second
)

// The states of a [gsoSupport].
const (
	gsoUntried = iota // repeats and acknowledgements leave in single frames
	gsoConfirmed
	gsoRefused // everything leaves in single frames
)

// gsoSupport is what the probes have shown of a peer. It is safe for concurrent use.
type gsoSupport struct {
	// These change under mu.
	state  atomic.Int32
	excess atomic.Int32  // of failures over passes
	round  atomic.Uint32 // the failures that have counted
	until  atomic.Int64  // the end of a refusal, or 0 if that is yet to be set

	mu    sync.Mutex
	pause time.Duration
}

func (g *gsoSupport) confirmed() bool { return g.state.Load() == gsoConfirmed }
func (g *gsoSupport) refused() bool   { return g.state.Load() == gsoRefused }

// pass records a probe that arrived. A repeated one confirms nothing, as the peer may
// have had it already.
func (g *gsoSupport) pass(repeated bool) {
	if g.confirmed() && g.excess.Load() == 0 {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.confirmed():
		g.excess.Store(max(g.excess.Load()-1, 0))
	case !g.refused() && !repeated:
		g.excess.Store(0)
		g.state.Store(gsoConfirmed)
	}
}

// fail records a probe that was lost, and reports whether that caused the first refusal.
// The probes of one round count once, since one outage loses those of all QPs.
func (g *gsoSupport) fail(round uint32) (first bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.refused() || !g.round.CompareAndSwap(round, round+1) {
		return false
	}
	if n := g.excess.Add(1); n < maxUntriedFailures || g.confirmed() && n < maxConfirmedFailures {
		return false
	}
	g.pause = min(max(4*g.pause, firstGSOPause), maxGSOPause)
	g.until.Store(0)
	g.state.Store(gsoRefused)
	return g.pause == firstGSOPause
}

// expire times a refusal. After it, one more failure starts the next.
func (g *gsoSupport) expire(now Time) {
	if !g.refused() || now < Time(g.until.Load()) {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.refused() && !g.until.CompareAndSwap(0, int64(now+g.pause)) && now >= Time(g.until.Load()) {
		g.excess.Store(maxUntriedFailures - 1)
		g.state.Store(gsoUntried)
	}
}

// gsoProbe is a packet that left as the second of a super-frame.
type gsoProbe struct {
	psn      roce.PSN
	round    uint32
	active   bool
	repeated bool // it had been sent before
	missed   bool // the peer lacked it, and it is being sent again
}

// start makes a probe of one of the packets that were last added to out, from psn on, if any will do.
func (p *gsoProbe) start(q *QP, psn roce.PSN, repeated bool, out *Batch) {
	if out.second >= 0 && !p.active {
		*p = gsoProbe{psn: psn.Add(out.second), round: q.share.peer.gso.round.Load(), active: true, repeated: repeated}
	}
}

// repeatFrom notes that the peer gets the packets from psn on again. If those begin
// before the probe's frame, its arrival would no longer prove anything.
func (p *gsoProbe) repeatFrom(psn roce.PSN) {
	if p.active && !p.missed {
		p.missed = p.psn.Since(psn) <= 1
		p.active = p.missed
	}
}

// finish records the probe's outcome.
func (p *gsoProbe) finish(q *QP) {
	if g := &q.share.peer.gso; !p.missed {
		g.pass(p.repeated)
	} else if g.fail(p.round) {
		q.Host.Raise(GSORefused, nil)
	}
	*p = gsoProbe{}
}

// acknowledged finishes a requester's probe if it lies before una. A miss counts only
// then, since a peer that has gone misses everything. A repeat that was not missed shows
// nothing, as the peer may have kept the first copy behind a gap.
func (p *gsoProbe) acknowledged(q *QP, una roce.PSN) {
	switch {
	case !p.active || una.Sub(p.psn) <= 0:
	case p.repeated && !p.missed:
		*p = gsoProbe{}
	default:
		p.finish(q)
	}
}

// askedAgain settles a responder's probe when the peer wants a from psn on again.
func (p *gsoProbe) askedAgain(q *QP, a *answer, psn roce.PSN) {
	switch {
	case !p.active:
	case psn.Sub(p.psn) <= 0:
		if p.repeatFrom(psn); p.missed {
			p.finish(q)
		}
	default:
		p.received(q, a)
	}
}

// received passes a responder's probe if it is in a, which the peer is known to have.
func (p *gsoProbe) received(q *QP, a *answer) {
	if p.active && p.psn.Since(a.psn) < a.packets {
		p.finish(q)
	}
}

// avoidsGSO reports whether all the QP's packets must leave in single frames. A QP that
// has no retry to spend leaves it to others to try a NIC.
func (q *QP) avoidsGSO() bool {
	if q.share == nil {
		return q.QPN == roce.GSIQPN
	}
	return q.share.peer.gso.refused() || q.NICSegments && (q.RetryCount == 0 || q.Timeout == 0) && q.gsoInDoubt()
}

// gsoInDoubt reports whether packets that recovery depends on must leave in single frames.
func (q *QP) gsoInDoubt() bool { return !q.share.peer.gso.confirmed() }
