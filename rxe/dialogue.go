package rxe

import (
	"time"

	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// An ACK in a frame of its own costs as much as the reply that follows it. So
// when a program has been answering each message at once, the ACK is held back to
// share the reply's frame. It leaves anyway when the program polls again, changes
// or closes the QP, or has been away for maxHold.
const (
	promptReply   = 50 * time.Microsecond
	promptReplies = 16
	maxHold       = 500 * time.Microsecond
)

// dialogue tracks how a program answers the messages that it polls for.
type dialogue struct {
	receivedAt transport.Time // of a message that has had no reply, or 0
	prompt     int            // replies in a row that came within promptReply
	holding    bool
}

func (d *dialogue) posted(now transport.Time) {
	switch {
	case d.receivedAt == 0:
	case now-d.receivedAt > promptReply:
		d.prompt = 0
	case d.prompt < promptReplies:
		d.prompt++
	}
	d.receivedAt, d.holding = 0, false
}

// holdAckLocked ends a batch that a polling goroutine has handled, and reports
// whether the QP now holds its ACK back.
func (qp *QP) holdAckLocked(now transport.Time) bool {
	d := &qp.dialogue
	if !qp.turn.received {
		return false
	}
	if d.receivedAt != 0 {
		d.prompt = 0
	}
	if d.receivedAt = now; d.prompt < promptReplies || !qp.proto.HoldAck() {
		return false
	}
	d.holding, qp.turn.holdsAck = true, true
	qp.dev.schedule.by(qp, now+maxHold, now)
	return true
}

// releaseAck sends the ACK that the QP is holding back, if it still is.
func (qp *QP) releaseAck() {
	qp.mu.Lock()
	if !qp.dialogue.holding {
		qp.mu.Unlock()
		return
	}
	qp.dialogue.holding = false
	qp.beginTurnLocked()
	qp.finishTurn(qp.dev.now())
}
