package transport

import (
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/ring"
)

// A responder sends its answer without pause, so a long READ is asked for in pieces
// that fit the window. Each piece takes one of the responder's resources.

// depthScan bounds the requests that are searched for READs and atomics.
const depthScan = 256

// reads is the READ and atomic requests whose answers are incomplete.
type reads struct {
	pieces ring.Ring[piece]
	asked  int // how many of them lie wholly before psn
	// depth is the most that the program has had posted at once. Its peer has that
	// many resources, but maybe no more, whatever MaxRdAtomic says.
	depth int
	// reached follows the highest packet for which a response was seen.
	reached roce.PSN
}

// piece is the packets that one request asked for. A repeat must lie within it.
type piece struct{ from, to roce.PSN }

func (w *Send) readsBytes() bool { return w.Op == OpRead && w.Length > 0 }

func (r *reads) reach(psn roce.PSN) {
	if psn.Sub(r.reached) > 0 {
		r.reached = psn
	}
}

// executed reports whether the responder is known to have accepted the request for p.
func (r *reads) executed(p *piece) bool { return r.reached.Sub(p.from) > 0 }

// answered forgets the piece that ends at una, if there is one.
func (r *reads) answered(una roce.PSN) {
	if r.pieces.At(r.pieces.Head()).to == una {
		r.pieces.Pop()
		r.asked = max(r.asked-1, 0)
	}
}

// sent records a request for the packets from psn to end.
func (r *reads) sent(psn, end roce.PSN) {
	if r.asked == r.pieces.Len() {
		*r.pieces.Push() = piece{psn, end}
	}
	if r.pieces.At(r.pieces.Head()+uint32(r.asked)).to == end {
		r.asked++
	}
}

// nextPiece returns how many packets to ask for with the request at psn, which is
// packet index of w. It returns 0 if that must wait for answers, and for what else.
func (q *QP) nextPiece(w *Send, index int) (int, demand) {
	r := &q.req
	a, most := &r.flight.allowed, w.packets-index
	whole := false
	if r.reads.asked < r.reads.pieces.Len() {
		p := r.reads.pieces.At(r.reads.pieces.Head() + uint32(r.reads.asked))
		if r.psn != p.from && r.psn != r.una {
			return 0, wantsNothing // a second request for the piece would replace the first
		}
		// If the first request was lost, this one defines the piece, and must not differ.
		most, whole = p.to.Since(r.psn), !r.reads.executed(p)
	} else if r.reads.pieces.Len() >= q.readDepth() {
		return 0, wantsNothing
	}
	if a.credit <= 0 || !a.alone && a.credit < min(quantum(a.window), q.cost(w, index, most)) {
		return 0, wantsWindow
	}
	if whole {
		return most, wantsNothing
	}
	// Each request can be lost too, so a lossy path gets fewer.
	pieces := min(max(r.reads.depth, a.senders), turnsPerWindow)
	if a.lossy {
		pieces = min(pieces, 2)
	}
	bytes := min(a.credit, a.window/pieces)
	return min(most, (bytes+q.packetCost()-1)/q.packetCost()), wantsNothing
}

// readDepth returns how many pieces may await their answers.
func (q *QP) readDepth() int {
	r := &q.req
	if r.reads.depth < q.MaxRdAtomic && r.reads.pieces.Len() >= r.reads.depth {
		posted := 0
		for i := range uint32(min(r.queue.Len(), depthScan)) {
			w := r.queue.At(r.queue.Head() + i)
			if posted > 0 && (w.Fence || w.Op == OpLocalInvalidate) {
				break
			}
			if w.Op.Answered() {
				posted++
			}
		}
		r.reads.depth = max(r.reads.depth, posted, 1) // the scan may end before the first
	}
	r.reads.depth = min(r.reads.depth, q.MaxRdAtomic)
	return r.reads.depth
}
