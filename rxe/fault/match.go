package fault

import (
	"cmp"
	"math/rand/v2"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

const (
	bthLen = 12
	// reorderWait is how long Reorder waits for other packets by default.
	reorderWait = time.Millisecond
)

// installed is a rule on a link.
type installed struct {
	Rule
	id    ID
	ops   *opSet
	onHit func()
	rng   [2]*rand.Rand // by direction

	selected, hits int
	// start and end bound the time in which a packet action applies, or are the
	// next changes of an outage. Zero is none.
	start, end time.Time
	inForce    bool // of an outage
}

func install(r Rule, id ID, onHit func(), now time.Time) *installed {
	r.Peer, r.Addr = plain(r.Peer), plain(r.Addr)
	in := &installed{Rule: r, id: id, onHit: onHit}
	in.ops, _ = parseOps(r.Op)
	for d := range in.rng {
		// Rules with one seed and different actions must not hit the same packets.
		in.rng[d] = rand.New(rand.NewPCG(r.Seed, uint64(r.Action)<<1|uint64(d)))
	}
	if !r.Action.isOutage() || !r.selects() {
		in.schedule(now)
	}
	return in
}

func (r *installed) schedule(now time.Time) {
	if r.start = now.Add(r.After); r.For != 0 {
		r.end = r.start.Add(r.For)
	}
}

// spent reports whether the rule will hit nothing more.
func (r *installed) spent(now time.Time) bool {
	if r.Action.isOutage() {
		return r.hits >= max(r.Count, 1)
	}
	return r.Count != 0 && r.hits >= r.Count || !r.end.IsZero() && !now.Before(r.end)
}

// listening reports whether the rule looks at packets now.
func (r *installed) listening(now time.Time) bool {
	if r.Action.isOutage() {
		return !r.inForce && r.start.IsZero() && !r.spent(now)
	}
	return !now.Before(r.start) && !r.spent(now)
}

// facts is what rules select by.
type facts struct {
	direction  link.Direction
	header     *roce.Header
	kind       kind
	qp         uint32
	psn, round int // round is 0 if neither is known
}

func (r *installed) hit(f *facts) bool {
	peer := f.header.Dst
	if f.direction == link.Received {
		peer = f.header.Src
	}
	switch {
	case r.Direction != 0 && r.Direction != f.direction,
		r.Peer.IsValid() && r.Peer != peer,
		r.QP != 0 && r.QP != f.qp,
		r.ops != nil && !r.ops[f.kind],
		r.HasPSN && (f.round == 0 || r.PSN != f.psn),
		r.Round != 0 && r.Round != f.round:
		return false
	}
	r.selected++
	return r.selected > r.Skip && (r.Rate == 0 || r.rng[f.direction-1].Float64() < r.Rate)
}

// verdict is what the rules together do to one packet.
type verdict struct {
	touched bool
	drop    bool
	ecn     bool
	copies  int // besides the packet itself
	flip    int // the bit to flip, or 0
	delay   time.Duration
	behind  int
	wait    time.Duration // the longest to wait for behind
	calls   []func()
}

// judgeLocked shows a packet to every rule, whatever the others do to it.
func (l *Link) judgeLocked(d link.Direction, p *link.Packet, now time.Time) (v verdict) {
	var parsed roce.Packet
	f := facts{direction: d, header: &p.Header, kind: classify(&parsed, p.Data), qp: parsed.DestQP}
	if l.flows != nil && f.kind != kindMalformed && parsed.Opcode != roce.CNP {
		f.psn, f.round = l.flows.observe(&p.Header, &parsed, f.kind)
	}
	outage := false
	for _, r := range l.rules {
		switch {
		case !r.listening(now) || !r.hit(&f):
		case r.Action.isOutage():
			r.schedule(now)
			outage = true
		default:
			r.act(&v, d, len(p.Data))
		}
	}
	if outage {
		v.touched = true
		v.calls = append(v.calls, l.advanceLocked(now)...)
	}
	return v
}

func (r *installed) act(v *verdict, d link.Direction, size int) {
	r.hits++
	v.touched = true
	if r.onHit != nil {
		v.calls = append(v.calls, r.onHit)
	}
	switch r.Action {
	case Drop:
		v.drop = true
	case Delay:
		v.delay = min(v.delay+r.Delay, maxTime)
	case Duplicate:
		v.copies++
	case Reorder:
		v.behind, v.wait = max(v.behind, r.Behind, 1), max(v.wait, cmp.Or(r.Delay, reorderWait))
	case Corrupt:
		// Sparing the BTH makes the damage count as a bad ICRC, and as nothing else.
		if size > bthLen {
			v.flip = 8*bthLen + r.rng[d-1].IntN(8*(size-bthLen))
		}
	case MarkECN:
		v.ecn = true
	}
}
