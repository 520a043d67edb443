package transport

import (
	"time"

	"github.com/gorxe/gorxe/roce"
)

// A message is acknowledged before its completion is shown, as its receiver may then exit.
// In a quick exchange of requests and replies that doubles the frames, and the round trip.
// So there, with [Config.LateAcks], an unsignalled message asks for no acknowledgement. It still
// gets one: behind the reply in the same frame, after lateAckDelay, or when the QP stops.
// A QP without that option counts no turns, and so acknowledges each message at once.
//
// A responder need not send that, and kernel rxe does not. So the requester tries it with
// one message, which gorxe acknowledges at once, and asks as usual unless the peer does.

const (
	// An exchange is quick after quickTurns changes from receiving to sending, each
	// within quickTurn of the last.
	quickTurns = 48
	quickTurn  = 500 * time.Microsecond
	// lateAckDelay is less than the time after which the peer probes.
	lateAckDelay = minProbeTimeout / 2
	// A request keeps its place in the send queue until it is acknowledged, so no more
	// than one part in lateAckShare of the queue may wait.
	lateAckShare = 4
)

// lateAcks is what a requester knows of a peer's acknowledgements that it did not ask for.
type lateAcks uint8

const (
	lateAcksUntried lateAcks = iota
	lateAcksOnTrial
	lateAcksSent
	lateAcksMissing
)

// exchange is a QP's record of requests and replies.
type exchange struct {
	turns    int
	turnedAt Time
	received bool // a message, since the last turn

	peer  lateAcks
	trial roce.PSN

	// tried says that the peer's trial has been answered. ackAt is when a late
	// acknowledgement is due, or 0.
	tried bool
	ackAt Time
}

// asksForAck notes that the last packet of w is being sent, and reports whether it needs AckReq.
func (q *QP) asksForAck(now Time, w *Send) bool {
	r, x := &q.req, &q.exchange
	if !q.LateAcks || !x.received || r.psn != r.end || r.next+1 != r.queue.Tail() {
		return true
	}
	if now-x.turnedAt > quickTurn {
		x.turns = 0
	}
	x.turns, x.turnedAt, x.received = min(x.turns+1, quickTurns), now, false
	switch {
	case x.turns < quickTurns || w.Signaled || w.packets > 1 || w.Op == OpWrite:
		return true
	case !q.Probes || q.Timeout == 0 || r.queue.Len()*lateAckShare > q.SendDepth: // only a probe would ask later
		return true
	case x.peer == lateAcksUntried:
		x.peer, x.trial = lateAcksOnTrial, r.psn
		return false
	}
	return x.peer != lateAcksSent
}

// judgeTrial learns from a response that shows all before psn as executed.
func (q *QP) judgeTrial(psn roce.PSN) {
	x := &q.exchange
	if x.peer != lateAcksOnTrial || psn.Sub(x.trial) <= 0 {
		return
	}
	if x.peer = lateAcksMissing; psn == x.trial.Add(1) && q.req.probes == 0 && !q.req.timedOut {
		x.peer = lateAcksSent
	}
}

// owesAckFor notes the last packet of a message that the program will see, and reports
// whether its acknowledgement must leave before that.
func (q *QP) owesAckFor(now Time, p *roce.Packet) bool {
	x := &q.exchange
	if x.received = true; p.AckReq {
		return true
	}
	if !x.tried || x.turns < quickTurns || now-x.turnedAt > quickTurn {
		x.tried = true
		return true
	}
	x.ackAt = earlier(x.ackAt, now+lateAckDelay)
	return false
}

// hastenAck makes a late acknowledgement due.
func (q *QP) hastenAck() {
	if q.exchange.ackAt != 0 {
		q.exchange.ackAt, q.resp.ack.due = 0, true
	}
}

// OwesLateAck reports whether a message that the program may have seen is unacknowledged.
func (q *QP) OwesLateAck() bool { return q.exchange.ackAt != 0 }

// SendLateAck adds that acknowledgement to out. The driver calls it before it stops the QP.
func (q *QP) SendLateAck(out *Batch) {
	if q.OwesLateAck() && q.HasRoom(out) && q.resp.serve == q.resp.answers.Tail() {
		q.sendAck(out)
	}
}
