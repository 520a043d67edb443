package transport

import (
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/ring"
)

// requester is the send queue and the state of sending it.
//
// Positions in the queue: head ≤ next ≤ fresh ≤ tail. The oldest request that
// has not completed is at head, the one being sent at next, and the first that
// was never started at fresh. Sequence numbers: una ≤ psn ≤ end. The oldest
// unacknowledged packet is una, the next to send is psn, and end follows the
// highest ever sent. next and psn go back together when packets are resent.
type requester struct {
	queue         ring.Ring[Send]
	next, fresh   uint32
	una, psn, end roce.PSN
	afterNonRead  roce.PSN // follows the last acknowledged packet that was not a READ, or is 0

	held       int  // requests at the tail that may not start yet
	unanswered int  // started READs and atomics that have not completed
	reading    int  // those of them that are READs of some bytes
	sinceAck   int  // packets since the last that asked for an acknowledgement
	sending    bool // the batch holds request packets other than probes
	sharing    bool // the shared window may still have something of this QP's
	draining   bool // SendDrained is still to be raised
	unstick    bool // see LinkReturned

	flight flight
	reads  reads
	recovery
}

// Post adds a request to the send queue and returns it for the caller to fill
// in. It is zero, except that SGL and Inline keep their storage.
func (q *QP) Post() *Send {
	if r := &q.req; r.unstick {
		r.next, r.unstick = r.queue.Head(), false
	}
	w := q.req.queue.Push()
	*w = Send{SGL: w.SGL[:0], Inline: w.Inline[:0]}
	return w
}

// Reserve gives the send queue n slots at once, where it would grow on demand.
func (q *QP) Reserve(n int) { q.req.queue.Reserve(n) }

// Sends returns the number of requests in the send queue.
func (q *QP) Sends() int { return q.req.queue.Len() }

// Hold keeps the last n requests from starting, which none of them may have done.
// A flush or a reset ends that.
func (q *QP) Hold(n int) { q.req.held = n }

// Held returns the number of requests that are kept from starting.
func (q *QP) Held() int { return q.req.held }

// request adds request packets to out, and reports whether to call again.
func (q *QP) request(now Time, out *Batch) (more bool) {
	r := &q.req
	if q.state > SQD {
		q.flushSends()
	}
	idle := q.state < RTS || q.state > SQD || r.rnrUntil != 0
	if q.share == nil {
		if !idle {
			more, _ = q.sendRequests(now, out)
		}
		return more
	}
	if r.queue.Len() == 0 && !r.sharing && r.flight.heard.batch == 0 {
		return false
	}
	q.openWindow(now)
	first, fresh, wants := r.psn, r.end, wantsNothing
	if !idle {
		more, wants = q.sendRequests(now, out)
	}
	q.closeWindow(now, first, fresh, wants)
	return more
}

func (q *QP) sendRequests(now Time, out *Batch) (more bool, wants demand) {
	r := &q.req
	for r.probesDue > 0 || r.repair.due > 0 {
		if !q.HasRoom(out) {
			return true, wantsLink
		}
		if r.repair.due > 0 {
			q.sendRepair(out)
		} else {
			q.sendProbe(out)
		}
	}
	for sent := true; sent && !more && r.next != r.queue.Tail(); {
		w := r.queue.At(r.next)
		if r.next == r.fresh && !q.start(w) || w.status != Success {
			break
		}
		if w.packets == 0 {
			r.next++
			continue
		}
		if sent, wants = q.sendNext(now, w, out); sent {
			more = q.endsBatch(w, out)
		}
	}
	q.commit()
	q.retire()
	if more || wants == wantsLink && !out.held {
		return true, wantsLink
	}
	return false, wants
}

// endsBatch reports whether out, though not full, should leave after a packet of w.
func (q *QP) endsBatch(w *Send, out *Batch) bool {
	r := &q.req
	if q.Service != roce.ServiceRC {
		return r.psn.Since(w.first) == w.packets && !q.sharesBatch(w)
	}
	// A window that loss keeps small goes in halves, so that both ends work at once.
	a := &r.flight.allowed
	return a.lossy && r.sinceAck == 0 && 2*(out.used+out.Len*(packetOverhead-plainLen))+q.packetCost() >= a.window
}

// sharesBatch reports whether the UC or UD request after w may leave with it. Such a message
// completes when it has left, and if the link refuses a batch, the oldest request fails. So
// only those share one that the link would refuse alike.
func (q *QP) sharesBatch(w *Send) bool {
	r := &q.req
	if r.next == r.queue.Tail() || q.QPN == roce.GSIQPN {
		return false
	}
	next := r.queue.At(r.next)
	return next.Op == w.Op && next.Length == w.Length && next.Path == w.Path && next.DestQP == w.DestQP
}

// start numbers and checks the request at fresh, or runs it if it is local.
// It reports false if the request has to wait.
func (q *QP) start(w *Send) bool {
	r := &q.req
	if q.state == SQD || int(r.queue.Tail()-r.fresh) <= r.held || w.Fence && r.unanswered > 0 || w.Op.Local() && !q.commit() {
		return false
	}
	// Kernel rxe fails if a READ is repeated while the latest request that names memory is empty.
	if r.reading > 0 && w.Length == 0 && (w.Op == OpWrite || w.Op == OpWriteImm || w.Op == OpRead || w.Op == OpFlush) {
		return false
	}
	if w.Op == OpLocalInvalidate {
		if q.retire(); r.queue.Len() == 0 || r.queue.Head() != r.next {
			return false
		}
	}
	r.fresh++
	w.first = r.psn
	if w.Op.Answered() {
		r.unanswered++
	}
	if w.readsBytes() {
		r.reading++
	}
	w.status, w.cause = q.prepare(w)
	return true
}

// sendNext sends the packet at psn, which belongs to w, and any middle packets that
// can go with it. Otherwise it says what that waits for.
func (q *QP) sendNext(now Time, w *Send, out *Batch) (sent bool, wants demand) {
	r := &q.req
	index, n, path := r.psn.Since(w.first), 1, &q.Path
	reliable, a := q.Service == roce.ServiceRC, &r.flight.allowed
	switch {
	case q.Service == roce.ServiceUD:
		path = w.Path
	case w.Op.Answered():
		n, wants = q.nextPiece(w, index)
	case reliable && a.credit <= 0:
		n, wants = 0, wantsWindow
	}
	switch {
	case wants == wantsWindow && w.Length <= smallMessage && r.next+1 == r.queue.Tail():
		return false, wantsLittle
	case n == 0:
		return false, wants
	case !q.linkTakes(out, path):
		return false, wantsLink
	}
	packets, ackReq := 1, true
	if !w.Op.Answered() {
		n, ackReq = q.nextStretch(now, w, index, out)
		packets = n
	}
	if err := q.emit(w, index, n, ackReq, r.gsoProbe.missed && q.gsoInDoubt(), out); err != nil {
		if q.commit() { // now, since a copy may be queued for the place that the packets leave free
			q.loadFailed(r.psn, err, out)
		}
		return false, wantsNothing
	}
	r.sending = true
	if w.Op.Answered() {
		r.reads.sent(r.psn, r.psn.Add(n))
	}
	if reliable {
		cost := q.cost(w, index, n)
		r.flight.bytes += cost
		a.credit, a.alone = a.credit-cost, false
		q.noteSent(now, packets, ackReq, out)
	}
	if r.psn = r.psn.Add(n); r.psn.Sub(r.end) > 0 {
		r.end = r.psn
	}
	if index+n == w.packets {
		r.next++
	}
	return true, wantsNothing
}

// nextStretch returns how many packets of a SEND or WRITE to send from index on, and whether
// the last asks for an acknowledgement. It must before any pause, or nothing would end that.
func (q *QP) nextStretch(now Time, w *Send, index int, out *Batch) (n int, ackReq bool) {
	r, reliable := &q.req, q.Service == roce.ServiceRC
	if index == w.packets-1 {
		return 1, reliable && q.asksForAck(now, w)
	}
	most := w.packets - 1 - index
	if index == 0 {
		most = 1
	}
	pause := q.packetsTaken(out)
	if !reliable {
		return min(most, pause), false
	}
	if r.psn != r.end {
		most = min(most, r.end.Since(r.psn))
	}
	a, cost := &r.flight.allowed, q.packetCost()
	between := min(framePackets-2, (a.window+2*cost-1)/(2*cost)) // two requests for an acknowledgement
	pause = max(min(pause, (a.credit+cost-1)/cost, between-r.sinceAck), 1)
	return min(most, pause), pause <= most
}

// Sent reports what became of the batch: err says why it could not leave.
func (q *QP) Sent(err error) {
	r := &q.req
	sending := r.sending
	r.sending = false
	switch {
	case !sending || q.state > SQD || r.queue.Len() == 0:
	case err != nil:
		if q.failOldest(LocalQPOperation, err); q.share != nil {
			q.share.close(0, 0, 0, false, wantsNothing) // no Transmit need follow
		}
	case q.Service != roce.ServiceRC:
		r.una = r.psn
		q.retire()
	}
}
