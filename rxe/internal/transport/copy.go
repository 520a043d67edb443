package transport

import (
	"slices"

	"github.com/gorxe/gorxe/roce"
)

// A [Memory] may queue copies, so that one system call serves a whole batch. The
// protocol goes on meanwhile as if they had succeeded, but shows nothing of that: the
// batch does not leave, and completions are withheld. The queue holds one kind of copy,
// and is committed before another kind, before any failure, and by Transmit.

// copyKind is the purpose of a copy.
type copyKind uint8

const (
	noCopy       copyKind = iota
	loadRequest           // the data of a SEND or WRITE, into the batch
	loadAnswer            // the data that the peer READs, into the batch
	storeRequest          // the peer's SEND or WRITE, into memory
	storeAnswer           // the answer to a READ or atomic, into memory
)

// copyFor returns the kind of copy that a received packet may cause.
func copyFor(op roce.Opcode) copyKind {
	switch t := op.Traits(); {
	case t.Any(roce.IsSend | roce.IsWrite):
		return storeRequest
	case op == roce.ReadRequest:
		return loadAnswer
	case t.Any(roce.IsRead):
		return storeAnswer
	}
	return noCopy
}

// purpose is what a copy is for, and so what its failure undoes.
type purpose struct {
	kind     copyKind
	psn      roce.PSN
	msn      uint32 // of a responder's message: the messages before it, or for an answer its own
	write    bool   // the message is a WRITE
	repeated bool   // the answer has been sent before

	// What the batch held then.
	used, withheld int
}

// withheld is a successful completion that waits for the copies before it.
type withheld struct {
	Completion
	msn    uint32
	silent bool // it is shown only if it fails
}

// copyQueue is a QP's account of its queued copies.
type copyQueue struct {
	queued   []purpose
	withheld []withheld
	parts    [BatchPackets][]byte // scratch space for the payloads of one copy
}

// copying returns the kind of the queued copies.
func (q *QP) copying() copyKind {
	if q.queue == nil {
		return noCopy
	}
	return q.queue.queued[0].kind
}

// copyParts copies between the parts and consecutive bytes of memory.
func (q *QP) copyParts(why purpose, parts [][]byte, key uint32, addr uint64, access Access, out *Batch) error {
	if why.kind < storeRequest && q.fill(parts, key, addr, access, out) {
		return nil
	}
	queued, err := q.Memory.Copy(parts, key, addr, access, why.kind >= storeRequest)
	if queued {
		why.used, why.withheld = out.used, len(out.withheld)
		out.queued, q.queue = append(out.queued, why), out
	}
	return err
}

// fill loads and seals a staged stretch in one pass, if the parts are its whole payloads and
// the link would seal them anyway. It reports whether it did.
func (q *QP) fill(parts [][]byte, key uint32, addr uint64, access Access, out *Batch) bool {
	n := len(parts)
	if !q.Wired || q.queue != nil || n < 2 || n != out.staged || len(parts[0]) != q.MTU || len(parts[n-1]) != q.MTU {
		return false
	}
	if q.address(out, &q.Path); out.Header.DstMAC == out.Header.SrcMAC {
		return false
	}
	run := roce.Run{Data: out.buf[out.used:][:n*out.stagedLen], Segment: out.stagedLen}
	out.filled = q.Memory.Fill(run, out.headerWith(q.ipID), key, addr, n*q.MTU, access)
	return out.filled
}

// runCopies empties the queue, and shows the completions that precede any failure. It
// takes the packets of a failed load, and all after them, out of the batch. later is
// the completions that it could not show.
func (q *QP) runCopies() (failed purpose, later []withheld, err error) {
	out := q.queue
	if out == nil {
		return failed, nil, nil
	}
	n, err := q.Memory.Commit()
	shown := out.withheld
	if err != nil {
		failed = out.queued[n]
		shown, later = shown[:failed.withheld], slices.Clone(shown[failed.withheld:])
		if failed.kind < storeRequest {
			out.truncate(failed.used)
		}
	}
	q.queue, out.queued, out.withheld = nil, out.queued[:0], out.withheld[:0]
	for i := range shown {
		if !shown[i].silent {
			q.complete(shown[i].Completion)
		}
	}
	return failed, later, err
}

// commit runs the queued copies. It reports whether they succeeded, having failed the
// request that the first bad one was for if not.
func (q *QP) commit() bool {
	out := q.queue
	if out == nil {
		return true
	}
	failed, later, err := q.runCopies()
	switch failed.kind {
	case noCopy:
	case loadRequest:
		q.loadFailed(failed.psn, err, out)
	case loadAnswer:
		q.refuseAnswer(failed, err, out)
	case storeRequest:
		q.storeFailed(failed, later, err)
	case storeAnswer:
		q.answerNotStored(later, err)
	}
	return err == nil
}

// withhold keeps a successful completion back if copies are queued, and reports whether it did.
func (q *QP) withhold(c Completion, silent bool) bool {
	if q.copying() < storeRequest || c.Status != Success {
		return false
	}
	q.queue.withheld = append(q.queue.withheld, withheld{c, q.resp.msn - 1, silent})
	return true
}

// flushWithheld completes as flushed the requests that came after a failure.
func (q *QP) flushWithheld(later []withheld) {
	for _, w := range later {
		q.complete(Completion{ID: w.ID, Status: Flushed, IsRecv: w.IsRecv, Op: w.Op})
	}
}
