package transport

import (
	"encoding/binary"
	"fmt"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

// receiveResponse handles an acknowledgement or an answer on an RC QP.
func (q *QP) receiveResponse(now Time, p *arrival, out *Batch) drop.Reason {
	r := &q.req
	ahead, outstanding := p.PSN.Sub(r.una), r.end.Since(r.una)
	if p.Opcode == roce.Ack && p.Syndrome == roce.NakSequence {
		outstanding++ // it names the packet after the last that arrived
	}
	switch {
	case q.answersKeepAlive(p.Packet, ahead >= 0 && ahead < outstanding):
		return drop.None
	case ahead < 0:
		return drop.StaleResponse
	case ahead >= outstanding:
		return drop.UnexpectedResponse
	}
	// A response that completes nothing still shows that the peer is working through its
	// queue, and puts off timeouts. That ends once there are more than were asked for.
	if r.responses < 2*outstanding {
		r.responses++
		r.flight.heard.batch = max(r.flight.heard.batch, r.flight.oldest(), 1)
	}
	executed := p.PSN // all before it
	if p.Opcode != roce.Ack || p.Syndrome.IsAck() {
		executed = p.PSN.Add(1)
	}
	r.reads.reach(executed)
	q.judgeTrial(executed)
	short := q.judgeRepair(executed, p.Opcode == roce.Ack)
	switch {
	case p.Opcode != roce.Ack:
		return q.receiveAnswer(now, p, out)
	case p.Syndrome.IsAck():
		if !q.acknowledge(now, executed) {
			q.retry(now, errAnswerLost)
		} else if short {
			q.retry(now, errShortRepair)
		}
	case p.Syndrome.IsRNR():
		q.Counters.RNRNaksReceived.Add(1)
		q.acknowledge(now, p.PSN)
		q.waitForReceiver(now, p.Syndrome.RNRTimer())
	case p.Syndrome == roce.NakSequence:
		q.Counters.SeqNaksReceived.Add(1)
		if q.acknowledge(now, p.PSN); short {
			q.retry(now, errShortRepair)
		} else {
			q.retry(now, errSequenceNak)
		}
	case p.Syndrome.IsNak():
		q.acknowledge(now, p.PSN)
		q.refused(p.Packet)
	default:
		return drop.UnexpectedResponse
	}
	return drop.None
}

// acknowledge records that the peer has executed every packet before psn. It
// reports false if that passes a READ or atomic, whose answer is then missing.
func (q *QP) acknowledge(now Time, psn roce.PSN) bool {
	r := &q.req
	for q.state <= SQD && r.una != psn {
		w := r.queue.At(r.queue.Head())
		if w.Op.Answered() {
			return false
		}
		q.advance(now, min(psn.Since(r.una), w.packets-r.una.Since(w.first)))
	}
	return true
}

// advance moves una past n packets of the oldest request.
func (q *QP) advance(now Time, n int) {
	r := &q.req
	w := r.queue.At(r.queue.Head())
	r.flight.bytes -= q.cost(w, r.una.Since(w.first), n)
	if r.una = r.una.Add(n); w.Op.Answered() {
		r.reads.answered(r.una)
	}
	if w.Op != OpRead {
		r.afterNonRead = r.una
	}
	q.noteProgress(now)
	q.retire()
	if q.state <= SQD && r.una.Sub(r.psn) >= 0 {
		r.rewind() // forwards, if the packets being resent had arrived after all
	}
}

// receiveAnswer handles READ data or an atomic's result.
func (q *QP) receiveAnswer(now Time, p *arrival, out *Batch) drop.Reason {
	r := &q.req
	if !q.acknowledge(now, p.PSN) {
		q.noteGap(p.PSN)
		q.retry(now, errAnswerLost)
		return drop.OutOfSequence
	}
	if q.state > SQD {
		return drop.WrongState
	}
	w := r.queue.At(r.queue.Head())
	index := r.una.Since(w.first)
	data, err := q.answerData(w, index, p.Packet)
	if err != nil {
		q.failOldest(BadResponse, err)
		return q.dropFor(drop.UnexpectedResponse, err)
	}
	// The last packet of a piece ends it whatever it calls itself, and the last of all may be short.
	payloads := p.extend(r.reads.pieces.At(r.reads.pieces.Head()).to.Since(r.una)-1, out)
	payloads[0] = data
	if err := q.copyList(purpose{kind: storeAnswer}, payloads, w.SGL, index*q.MTU, out); err != nil {
		q.failOldest(LocalProtection, err)
		return drop.LocalError
	}
	if p.Opcode == roce.AtomicAck && !q.commit() { // its data is in the scratch space
		return drop.None
	}
	r.reads.reach(p.PSN.Add(p.taken))
	r.largest = max(r.largest, len(p.Payload))
	restLost := r.answersProbe(p.Packet)
	if q.advance(now, p.taken); restLost {
		q.retry(now, errAnswerLost)
	}
	return drop.None
}

// answerNotStored fails the request whose answer the memory would not take. That is the
// first of those that seemed to be over, if there are any, and otherwise the oldest.
func (q *QP) answerNotStored(over []withheld, err error) {
	q.Host.Dropped(drop.LocalError, 1)
	if len(over) == 0 {
		q.failOldest(LocalProtection, err)
		return
	}
	c := over[0].Completion
	c.Status, c.Cause = LocalProtection, err
	q.complete(c)
	q.flushWithheld(over[1:])
	q.enter(Error)
}

// answerData returns what p brings for packet index of w. It ignores whether a
// READ response calls itself first, middle or last, as responders differ on
// that when they answer again.
func (q *QP) answerData(w *Send, index int, p *roce.Packet) ([]byte, error) {
	isAtomic, want := w.Op == OpCompareSwap || w.Op == OpFetchAdd, 0
	if w.Op == OpRead {
		want = min(q.MTU, w.Length-index*q.MTU)
	}
	switch {
	case !w.Op.Answered() || isAtomic != (p.Opcode == roce.AtomicAck):
		return nil, fmt.Errorf("%v answered %v with %v", q.Path.Header.Dst, opcodeFor(w.Op, true, true), p.Opcode)
	case len(p.Payload) != want:
		return nil, fmt.Errorf("%v sent %d bytes in %v where %d were due at path MTU %d: both ends need the same path MTU",
			q.Path.Header.Dst, len(p.Payload), p.Opcode, want, q.MTU)
	case isAtomic:
		return binary.NativeEndian.AppendUint64(q.scratch[:0], p.Original), nil
	}
	return p.Payload, nil
}

// retire completes the requests at the head of the queue that are over.
func (q *QP) retire() {
	r := &q.req
	for r.queue.Head() != r.fresh {
		w := r.queue.At(r.queue.Head())
		if w.status != Success {
			q.failOldest(w.status, w.cause)
			return
		}
		if r.una.Since(w.first) < w.packets {
			return
		}
		if !w.Op.Fills() {
			r.largest = max(r.largest, min(w.Length, q.MTU), 1)
		}
		q.completeOldest(Success, nil)
	}
	if r.draining && q.commit() {
		r.draining = false
		q.Host.Raise(SendDrained, nil)
	}
}

// completeOldest takes the oldest request off the queue.
func (q *QP) completeOldest(status Status, cause error) {
	r := &q.req
	started := r.queue.Head() != r.fresh
	w := r.queue.Pop()
	if !started {
		r.fresh++
	} else if w.Op.Answered() {
		r.unanswered--
	}
	if started && w.readsBytes() {
		r.reading--
	}
	c, silent := Completion{ID: w.ID, Status: status, Cause: cause, Op: w.Op, Length: w.Length}, !w.Signaled && status == Success
	if !q.withhold(c, silent) && !silent {
		q.complete(c)
	}
	w.Local, w.cause = nil, nil
}

// failOldest completes the oldest request with an error and stops the send
// queue: an RC QP altogether, the others until they are moved back to RTS.
func (q *QP) failOldest(status Status, cause error) {
	r := &q.req
	if !q.commit() && q.state > SQD {
		return // for an earlier cause
	}
	failed := r.queue.Head()
	r.queue.At(failed).status = status
	r.next = failed + 1
	if q.StuckCursor && status == LocalQPOperation {
		// Linux 5.10 reports every local failure as a protection error and leaves
		// the cursor on the failed request, where nothing posted later gets past it.
		// It also flushes the receives, and the MAD layer never posts QP1's again.
		status, r.next, q.resp.deaf = LocalProtection, failed, q.QPN == roce.GSIQPN
	}
	q.completeOldest(status, cause)
	if q.Service == roce.ServiceRC {
		q.enter(Error)
	} else {
		q.enter(SQE)
	}
}

// LinkReturned has the next post move a stuck cursor on to the requests that wait behind
// it. Linux 5.10 gets there by sending the failed request again.
func (q *QP) LinkReturned() { q.req.unstick = int32(q.req.next-q.req.queue.Head()) < 0 }

// flushSends completes every request in the send queue as flushed.
func (q *QP) flushSends() {
	r := &q.req
	for r.queue.Len() > 0 {
		if r.next == r.queue.Head() {
			r.next++
		}
		q.completeOldest(Flushed, nil)
	}
	r.una, r.psn, r.draining, r.held = r.end, r.end, false, 0
	r.flight.clear()
	r.stopTimers()
}
