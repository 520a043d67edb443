package fault

import (
	"cmp"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/internal/loopback"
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

	// Of a QPError: it has yet to fail the QPs that it selects at its start; or the engines
	// are failing some, for a packet of stream unless that is zero.
	dueAtStart, failing bool
	stream              stream
}

func install(r Rule, id ID, onHit func(), now time.Time) *installed {
	r.Peer, r.Addr = plain(r.Peer), plain(r.Addr)
	in := &installed{Rule: r, id: id, onHit: onHit, dueAtStart: r.failsAtStart()}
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
	return (r.Count != 0 || r.Action == QPError) && r.hits >= max(r.Count, 1) || !r.end.IsZero() && !now.Before(r.end)
}

// listening reports whether the rule looks at packets now.
func (r *installed) listening(now time.Time) bool {
	if r.Action.isOutage() {
		return !r.inForce && r.start.IsZero() && !r.spent(now)
	}
	return r.Action != Fail && r.applies(now)
}

// applies reports whether a rule that is no outage is within its time and its count.
func (r *installed) applies(now time.Time) bool { return !now.Before(r.start) && !r.spent(now) }

// noteHit counts a hit, and appends the hook that is then to be called.
func (r *installed) noteHit(calls []func()) []func() {
	if r.hits++; r.onHit != nil {
		calls = append(calls, r.onHit)
	}
	return calls
}

// facts is what rules select by.
type facts struct {
	direction  link.Direction
	header     *roce.Header
	kind       kind
	qp         uint32
	ports      portPair
	psn, round int // round is 0 if neither is known
}

func (f *facts) peer() netip.Addr {
	if f.direction == link.Received {
		return f.header.Src
	}
	return f.header.Dst
}

// selectsEndLocked applies a rule's peer and port.
func (l *Link) selectsEndLocked(r *installed, peer netip.Addr, ports portPair) bool {
	// A connection to a loopback address has one of the device's own in its packets.
	return (r.Port == 0 || r.Port == ports[0] || r.Port == ports[1]) &&
		(!r.Peer.IsValid() || r.Peer == peer || loopback.Is(r.Peer) && peer.IsValid() && l.isLocalLocked(peer))
}

func (l *Link) hitLocked(r *installed, f *facts) bool {
	switch {
	case r.Direction != 0 && r.Direction != f.direction,
		!l.selectsEndLocked(r, f.peer(), f.ports),
		r.QP != 0 && r.QP != f.qp,
		r.ops != nil && !r.ops[f.kind],
		r.HasPSN && (f.round == 0 || r.PSN != f.psn),
		r.Round != 0 && r.Round != f.round:
		return false
	}
	return r.draw(int(f.direction - 1))
}

// draw applies a rule's skip and rate to something that it selects.
func (r *installed) draw(generator int) bool {
	r.selected++
	return r.selected > r.Skip && (r.Rate == 0 || r.rng[generator].Float64() < r.Rate)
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
	if l.ports != nil && f.kind != kindMalformed {
		f.ports = l.portsLocked(&p.Header, &parsed, f.kind)
	}
	outage := false
	for _, r := range l.rules {
		switch {
		case r.Action == QPError:
			if l.judgeForQPLocked(r, &f, &parsed, now) {
				v.touched, v.drop = true, true
			}
		case !r.listening(now) || !l.hitLocked(r, &f):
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
	v.touched, v.calls = true, r.noteHit(v.calls)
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
