package transport

import "github.com/gorxe/gorxe/roce"

// A lost tail, a lost NAK or a lost retransmission leaves both ends silent until
// the ACK timeout, which is thousands of round trips away. So after a few round
// trips of silence the requester probes: it sends the oldest and the newest
// packet in flight again. If nothing was lost they are mere duplicates. Otherwise
// the oldest fills the gap or draws an ACK, and the newest draws a NAK for the
// next gap. Probes touch neither the ACK timeout nor the retry budgets, and one that
// cannot be made or cannot leave fails nothing.
//
// Of a READ, a probe asks for the first missing packet and no later one. Once kernel rxe
// has repeated a part of an answer, it ignores every request for an earlier part.
// An empty READ gets no probe, since rxe may refuse its repeat and fail.

const (
	// maxProbes bounds the probes of one silence. Each waits twice as long as the last.
	maxProbes = 8
	// wholePieceProbe is the first of them that may ask for a whole piece of a READ.
	wholePieceProbe = 4
)

// probeDeadline returns when the answer is overdue, or 0 if nothing is left to do then.
func (q *QP) probeDeadline() Time {
	r := &q.req
	switch {
	case r.flight.lost && !q.mayProbe():
		return 0
	case r.probeAt != 0:
		return r.probeAt
	}
	return r.waitingSince + r.flight.allowed.probeTimeout
}

func (q *QP) mayProbe() bool {
	return q.Probes && q.Timeout != 0 && q.req.probes < maxProbes && !q.req.timedOut
}

// overdue gives up the QP's part of the window if its packets have left the network,
// and has the next Transmit send a probe.
func (q *QP) overdue(now Time, overtaken bool) {
	r := &q.req
	probe, again := true, Time(0)
	if !overtaken {
		probe, again = q.share.silence(now)
	}
	if probe && q.mayProbe() {
		r.probes++
		r.probesDue, r.freeNaks = 2, min(r.freeNaks+1, maxProbes)
		r.markRepeated(now)
	}
	if r.probeAt = again; again == 0 {
		r.flight.lost, r.probeAt = true, now+r.flight.allowed.probeTimeout<<r.probes
	}
}

// noteGap follows an answer that is ahead of a missing one. If it is no further ahead than
// the last, the repeated answers have begun, and with a gap too. Asking once more then
// counts as a probe.
func (q *QP) noteGap(psn roce.PSN) {
	r := &q.req
	if r.recovering && psn.Sub(r.afterGap) <= 0 && r.psn != r.una && q.mayProbe() {
		r.probes++
		r.recovering, r.freeNaks = false, min(r.freeNaks+1, maxProbes)
	}
	r.afterGap = psn
}

// answersProbe reports whether p, which is at una, ends an answer before its piece
// ends. It is then a probe's answer, and has passed the rest, which must be lost.
func (r *requester) answersProbe(p *roce.Packet) bool {
	if r.probes == 0 && !r.timedOut || p.Opcode != roce.ReadResponseOnly && p.Opcode != roce.ReadResponseLast {
		return false
	}
	next := p.PSN.Add(1)
	return next != r.psn && next != r.reads.pieces.At(r.reads.pieces.Head()).to
}

// takeFreeNak reports whether a NAK may be a probe's doing, and so costs no retry.
func (r *recovery) takeFreeNak() bool {
	free := r.freeNaks > 0
	if free {
		r.freeNaks--
	}
	return free
}

// sendProbe adds the next packet of a probe to out.
func (q *QP) sendProbe(out *Batch) {
	r := &q.req
	r.probesDue--
	psn, count := r.una, 0
	if r.probesDue > 0 {
		if count = q.oldestProbe(); psn.Add(count) == r.psn {
			r.probesDue = 0 // the oldest is the newest too
		}
	} else if psn = q.newestProbe(); psn != r.una {
		count = 1
	}
	if count == 0 {
		return
	}
	w := r.queue.At(q.positionOf(psn))
	if r.gsoProbe.psn == psn {
		r.gsoProbe.repeatFrom(r.una)
	}
	if w.status != Success || w.Op == OpRead && w.Length == 0 && !r.timedOut {
		return
	}
	switch err := q.resend(w, psn, count, true, out); {
	case err == nil && r.timedOut:
		q.countRetransmits(1)
		r.sending = true
	case err == nil:
		q.Counters.Probes.Add(1)
	case r.timedOut:
		w.status, w.cause = LocalProtection, err
	}
}

// oldestProbe returns how many packets the probe of the oldest request stands for.
// A READ request that may be lost can only be repeated whole. That is left for last,
// unless the path is known to lose packets.
func (q *QP) oldestProbe() int {
	r := &q.req
	if !r.queue.At(r.queue.Head()).Op.Answered() {
		return 1
	}
	p := r.reads.pieces.At(r.reads.pieces.Head())
	switch n := p.to.Since(p.from); {
	case n == 1 || r.reads.executed(p):
		return 1
	case r.probes >= wholePieceProbe || r.timedOut || r.flight.allowed.lossy:
		return n
	}
	return 0
}

// newestProbe returns the last packet in flight that is no part of a longer READ, or una.
func (q *QP) newestProbe() roce.PSN {
	r := &q.req
	for position := min(r.next-r.queue.Head()+1, r.fresh-r.queue.Head()); position > 0; position-- {
		w := r.queue.At(r.queue.Head() + position - 1)
		if sent := min(r.psn.Sub(w.first), w.packets); sent > 0 && (w.Op != OpRead || w.packets == 1) {
			return w.first.Add(sent - 1)
		}
	}
	return r.una
}

// positionOf returns the position of the request that has a packet in flight.
func (q *QP) positionOf(psn roce.PSN) uint32 {
	for position := q.req.queue.Head(); ; position++ {
		if w := q.req.queue.At(position); psn.Since(w.first) < w.packets {
			return position
		}
	}
}
