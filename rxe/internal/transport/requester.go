package transport

import (
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/ring"
)

// readChunk bounds the bytes that one READ request asks for. A responder sends
// its answer without pause, so a long READ is asked for in pieces that fit the
// window. The pieces are fixed, since a repeated request must lie within one.
const readChunk = 128 << 10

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

	asked      int  // READ and atomic requests in [una, psn)
	unanswered int  // started READs and atomics that have not completed
	sinceAck   int  // packets since the last that asked for an acknowledgement
	sending    bool // the batch holds request packets other than probes
	draining   bool // SendDrained is still to be raised
	wants      bool // only the driver's limit stops the next packet

	window window
	recovery
}

// Post adds a request to the send queue and returns it for the caller to fill
// in. It is zero, except that SGL and Inline keep their storage.
func (q *QP) Post() *Send {
	w := q.req.queue.Push()
	*w = Send{SGL: w.SGL[:0], Inline: w.Inline[:0]}
	return w
}

// Reserve gives the send queue n slots at once, where it would grow on demand.
func (q *QP) Reserve(n int) { q.req.queue.Reserve(n) }

// Sends returns the number of requests in the send queue.
func (q *QP) Sends() int { return q.req.queue.Len() }

// InFlight returns the bytes that await acknowledgement, counting whole packets.
func (q *QP) InFlight() int { return q.req.psn.Since(q.req.una) * q.MTU }

// Limited reports whether the last Transmit stopped at the driver's limit.
func (q *QP) Limited() bool { return q.req.wants }

// request adds request packets to out, and reports whether to call again.
func (q *QP) request(now Time, out *Batch, limit int) (more bool) {
	r := &q.req
	r.wants = false
	switch {
	case q.state > SQD:
		q.flushSends()
		return false
	case q.state < RTS || r.rnrUntil != 0:
		return false
	}
	for r.probesDue > 0 {
		if !q.HasRoom(out) {
			return true
		}
		q.sendProbe(out)
	}
	for r.next != r.queue.Tail() {
		w := r.queue.At(r.next)
		if r.next == r.fresh && !q.start(w) || w.status != Success {
			break
		}
		if w.packets == 0 {
			r.next++
			continue
		}
		if more = !q.HasRoom(out); more || !q.sendNext(now, w, out, limit) {
			break
		}
		if more = q.endsBatch(w, out); more {
			break
		}
	}
	q.retire()
	return more
}

// endsBatch reports whether out, though not full, should leave after a packet of w.
func (q *QP) endsBatch(w *Send, out *Batch) bool {
	r := &q.req
	if q.Service != roce.ServiceRC {
		// Without acknowledgements a message completes when it has left, so each
		// gets a batch to itself and an error has one owner.
		return r.psn.Since(w.first) == w.packets
	}
	// A window that loss keeps small goes in halves, so that both ends work at once.
	return r.window.threshold > 0 && r.sinceAck == 0 && 2*len(out.Packets) >= r.window.packets-1
}

// start numbers and checks the request at fresh, or runs it if it is local.
// It reports false if the request has to wait.
func (q *QP) start(w *Send) bool {
	r := &q.req
	if q.state == SQD || w.Fence && r.unanswered > 0 {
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
	w.status, w.cause = q.prepare(w)
	return true
}

// sendNext sends the packet at psn, which belongs to w, if the windows allow.
func (q *QP) sendNext(now Time, w *Send, out *Batch, limit int) bool {
	r := &q.req
	index, n := r.psn.Since(w.first), 1
	if w.Op == OpRead {
		n = q.chunkEnd(w, index) - index
	}
	ackReq := false
	if q.Service == roce.ServiceRC {
		flight, size := r.psn.Since(r.una), r.window.size(q.MTU)
		switch {
		case w.Op.Answered() && r.asked >= q.MaxRdAtomic:
			return false
		case flight > 0 && flight+n > size:
			r.window.filled = true
			return false
		case (flight+1)*q.MTU > limit:
			r.wants = true
			return false
		}
		// The packet before any pause must ask, or nothing would end the pause.
		r.sinceAck++
		ackReq = index+n == w.packets || w.Op.Answered() || r.sinceAck >= ackInterval(size) ||
			flight+1 == size || (flight+2)*q.MTU > limit || q.fillsUp(out)
	}
	if err := q.emit(w, index, n, ackReq, r.witness == witnessResent, out); err != nil {
		w.status, w.cause = LocalProtection, err
		return false
	}
	r.sending = true
	if w.Op.Answered() {
		r.asked++
	}
	if q.Service == roce.ServiceRC {
		q.noteSent(now, ackReq, out)
	}
	if r.psn = r.psn.Add(n); r.psn.Sub(r.end) > 0 {
		r.end = r.psn
	}
	if index+n == w.packets {
		r.next++
	}
	return true
}

// chunkEnd returns the index that follows the piece of w that holds packet index.
func (q *QP) chunkEnd(w *Send, index int) int {
	chunk := readChunk / q.MTU
	return min(index-index%chunk+chunk, w.packets)
}

// Sent reports what became of the batch: err says why it could not leave.
func (q *QP) Sent(err error) {
	r := &q.req
	sending := r.sending
	r.sending = false
	switch {
	case !sending || q.state > SQD || r.queue.Len() == 0:
	case err != nil:
		q.failOldest(LocalQPOperation, err)
	case q.Service != roce.ServiceRC:
		r.una = r.psn
		q.retire()
	}
}
