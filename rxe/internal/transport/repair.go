package transport

import (
	"cmp"
	"sync/atomic"

	"github.com/gorxe/gorxe/roce"
)

// A responder that keeps what follows a gap needs only the missing packet again. Nothing
// on the wire says whether it does, so the requester goes back until an acknowledgement
// passes all that it has sent again. From then on it answers a NAK with a repair: that one
// packet. If the peer then acknowledges no more than it, the requester goes back after all.
//
// A NAK names one gap, and nothing follows it but silence. So the loss of a repair or a
// NAK would cost a probe timeout, which is dozens of round trips. A repair is therefore
// sent twice, and a responder that sees this sends its NAKs twice.

const (
	repairCopies = 2
	// After so many repairs in a row that were not enough, the peer counts as keeping nothing.
	maxShortRepairs = 2

	// On a path without a queue, the loss of up to one packet in toleratedLoss is taken
	// for damage, not congestion. toleratedBurst such losses may come close together.
	toleratedLoss  = 50
	toleratedBurst = 8
)

// repairSupport counts the short repairs that a peer is still allowed. At 0 it gets none.
type repairSupport struct{ atomic.Int32 }

// repair is a requester's latest repair.
type repair struct {
	open     bool     // it has had no answer
	due      int      // copies still to send
	psn, end roce.PSN // of the packet, and after those that were in flight
	// credit grows with each packet that arrives, and pays for tolerated losses.
	credit int
}

// judgeRepair learns from a response that shows all before psn as executed. It reports
// whether the repair was too short, so that what follows it must be sent again.
func (q *QP) judgeRepair(psn roce.PSN, isAck bool) (short bool) {
	r, support := &q.req, &q.share.peer.repairs
	passed := r.psn != r.end && psn.Sub(r.psn) > 0 && r.unanswered == 0
	if r.repair.open && psn != r.repair.psn {
		beyond := psn != r.repair.psn.Add(1)
		r.repair.open, passed, short = false, beyond, isAck && !beyond && psn != r.repair.end
	}
	if n := support.Load(); passed && n != maxShortRepairs {
		support.Store(maxShortRepairs)
	} else if short && n > 0 {
		support.CompareAndSwap(n, n-1)
	}
	return short
}

// startRepair has the packet at una sent again, if that should do. It reports whether
// it did, and whether the loss is a sign of congestion.
func (q *QP) startRepair() (started, congested bool) {
	r := &q.req
	if q.share.peer.repairs.Load() == 0 || r.psn == r.una || r.queue.At(r.queue.Head()).Op.Answered() {
		return false, true
	}
	credit := min(r.repair.credit+r.una.Since(r.repair.psn), toleratedBurst*toleratedLoss) - toleratedLoss
	r.repair = repair{open: true, due: repairCopies, psn: r.una, end: r.psn, credit: max(credit, 0)}
	if r.gsoProbe.psn.Since(r.una) <= 1 {
		r.gsoProbe.repeatFrom(r.una)
	}
	return true, credit < 0 || r.flight.allowed.longestRTT > growthTime
}

// sendRepair adds a copy of the packet at una to out.
func (q *QP) sendRepair(out *Batch) {
	r := &q.req
	r.repair.due--
	w := r.queue.At(r.queue.Head())
	if err := q.resend(w, r.una, 1, q.gsoInDoubt(), out); err != nil {
		w.status, w.cause, r.repair.due = LocalProtection, err, 0
		return
	}
	q.countRetransmits(1)
	r.sending = true
}

// resend adds a packet of w that is in flight to out, ahead of any new ones, and asks for an
// acknowledgement. For a READ it stands for count packets.
func (q *QP) resend(w *Send, psn roce.PSN, count int, alone bool, out *Batch) error {
	err := q.emit(w, psn.Since(w.first), count, true, alone, out)
	_, _, queuedErr := q.runCopies() // which are its own
	return cmp.Or(err, queuedErr)
}
