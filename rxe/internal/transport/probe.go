package transport

// A lost tail, a lost NAK or a lost retransmission leaves both ends silent until
// the ACK timeout, which is thousands of round trips away. So after a few round
// trips of silence the requester probes: it sends the oldest and the newest
// packet in flight again. If nothing was lost they are mere duplicates. Otherwise
// the oldest fills the gap or draws an ACK, and the newest draws a NAK for the
// next gap. Probes touch neither the ACK timeout nor the retry budgets, and one that
// cannot be made or cannot leave fails nothing.

// maxProbes bounds the probes of one silence. Each waits twice as long as the last.
const maxProbes = 8

func (q *QP) armProbe(now Time) {
	r := &q.req
	r.probeAt = 0
	if at := now + r.window.probeTimeout()<<r.probes; q.Probes && r.probes < maxProbes && at < r.ackDeadline {
		r.probeAt = at
	}
}

// probe has the next Transmit send a probe.
func (q *QP) probe(now Time) {
	r := &q.req
	r.probes++
	q.armProbe(now)
	// A probe repeats a whole piece of a READ. While the peer is busy with other
	// QPs, the answer is more likely to be queued behind theirs than lost.
	if r.queue.At(r.queue.Head()).Op == OpRead && now-q.Peer.lastHeard() < r.window.probeTimeout() && r.probeAt != 0 {
		return
	}
	r.probesDue, r.freeNaks = 2, min(r.freeNaks+1, maxProbes)
	r.window.stopTiming()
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
	if r.psn == r.una {
		return
	}
	position, psn := r.queue.Head(), r.una
	if r.probesDue == 0 {
		psn = r.psn.Add(-1)
	}
	w := r.queue.At(position)
	for psn.Since(w.first) >= w.packets {
		position++
		w = r.queue.At(position)
	}
	index := psn.Since(w.first)
	if r.probesDue == 0 {
		if w.Op == OpRead {
			index -= index % (readChunk / q.MTU)
		}
		if w.first.Add(index).Sub(r.una) <= 0 {
			return // the oldest is the newest too
		}
	}
	if r.witness == witnessPacked && r.witnessPSN == w.first.Add(index) {
		r.witness = noWitness // its arrival would no longer prove anything
	}
	if w.status == Success && q.emit(w, index, q.chunkEnd(w, index)-index, true, true, out) == nil {
		q.Counters.Probes.Add(1)
	}
}
