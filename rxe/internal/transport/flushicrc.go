package transport

import "github.com/gorxe/gorxe/roce"

// flushICRC decides when a FLUSH leaves twice. Kernel rxe drops a FLUSH with the
// right ICRC and wants [roce.SealRxeFlush]'s, which any other peer drops.
//
// Every FLUSH leaves with the right ICRC. Once one has had to be repeated, each is
// followed by a copy for kernel rxe, until a FLUSH gets more answers than it had
// copies, which shows that the peer takes the right ICRC.
type flushICRC struct {
	copying bool // copies are sent
	proven  bool // the peer has answered a FLUSH with the right ICRC

	// The FLUSH whose answers are counted.
	watching        bool
	psn             roce.PSN
	copies, answers int
}

// wantsCopy records that FLUSH w is being sent, and reports whether a copy should
// follow. once says that the QP never repeats a request.
func (f *flushICRC) wantsCopy(w *Send, once bool) bool {
	w.transmissions++
	if w.transmissions == 1 && (!f.watching || f.answers > 0) {
		f.watching, f.psn, f.copies, f.answers = true, w.first, 0, 0
	}
	if w.transmissions > 2 { // the proof may have been a duplicate that the network made
		f.proven = false
	}
	f.copying = !f.proven && (f.copying || once || w.transmissions > 1)
	if f.copying && w.first == f.psn {
		f.copies++
	}
	return f.copying
}

// noteResponse sees every response, also the stale ones.
func (f *flushICRC) noteResponse(p *roce.Packet) {
	if f.watching && p.PSN == f.psn && p.Opcode == roce.ReadResponseOnly {
		f.answers++
		f.proven = f.proven || f.answers > f.copies
	}
}

// copyForKernel adds a copy of w's FLUSH packet p to out, if the peer may need one.
func (q *QP) copyForKernel(w *Send, p *roce.Packet, out *Batch) {
	if !q.flushICRC.wantsCopy(w, q.Timeout == 0 || q.RetryCount == 0) || !q.HasRoom(out) {
		return
	}
	out.stage(p, 1, 0)
	q.add(out, &q.Path, true)
	f, h := &out.Frames[len(out.Frames)-1], out.Header
	h.ID, f.Sealed = f.ID, true
	roce.SealRxeFlush(&h, f.Data)
}
