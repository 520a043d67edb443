package transport

import (
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/ring"
)

// flight is a QP's account of what it has on its way, from una to psn.
type flight struct {
	bytes   int
	batches ring.Ring[sentBatch]
	// lost says that the bytes are no longer in the network, and so leave the
	// shared window. The QP then adds nothing until it hears more or goes back.
	lost bool

	heard   feedback
	allowed allowance
}

// sentBatch is request packets that left together.
type sentBatch struct {
	end    roce.PSN
	total  int32 // bytes in flight to the peer, these included
	number uint64
	at     Time
	// repeated says that some were sent more than once, which makes the time of
	// their answer ambiguous.
	repeated bool
}

// SetPeer makes an RC QP share in the congestion control of p, or of none if that is nil.
func (q *QP) SetPeer(p *Peer) {
	if q.share != nil {
		q.share.leave()
	}
	if q.share = nil; p != nil {
		q.share = &share{peer: p, driver: q.Driver}
	}
}

func (q *QP) packetCost() int { return q.MTU + packetOverhead }

// cost returns what n packets of w from index on take of the window.
func (q *QP) cost(w *Send, index, n int) int {
	return min(n*q.MTU, w.Length-index*q.MTU) + n*packetOverhead
}

func (f *flight) charged() int {
	if f.lost {
		return 0
	}
	return f.bytes
}

// oldest returns the number of the oldest batch in flight, or 0.
func (f *flight) oldest() uint64 {
	if f.batches.Len() == 0 {
		return 0
	}
	return f.batches.At(f.batches.Head()).number
}

func (f *flight) clear() {
	f.bytes, f.lost = 0, false
	f.batches.Clear()
}

// markRepeated follows a probe, which the answer to any batch may then be due to.
func (r *requester) markRepeated(now Time) {
	f := &r.flight
	r.repeatedAt = now
	for i := f.batches.Head(); i != f.batches.Tail(); i++ {
		f.batches.At(i).repeated = true
	}
}

// answered follows the acknowledgement of everything before una.
func (f *flight) answered(now Time, una roce.PSN) {
	h := &f.heard
	for f.lost = false; f.batches.Len() > 0; f.batches.Pop() {
		b := f.batches.At(f.batches.Head())
		h.batch = b.number
		beyond, rtt := una.Sub(b.end), max(now-b.at, 0)
		if !b.repeated {
			if !h.measured || rtt < h.firstRTT {
				h.measured, h.firstRTT = true, rtt
			}
			if beyond >= 0 {
				h.rtt, h.flight = rtt, int(b.total)
			}
		}
		if beyond == 0 {
			f.batches.Pop()
		}
		if beyond <= 0 {
			return
		}
	}
}

// openWindow tells the peer what the QP has heard, and learns what it may send.
func (q *QP) openWindow(now Time) {
	f := &q.req.flight
	f.allowed = q.share.open(now, &f.heard, f.charged(), q.packetCost())
	if f.lost {
		f.allowed.credit = 0
	}
}

// closeWindow accounts for the packets from first to psn, of which those before
// fresh had been sent before.
func (q *QP) closeWindow(now Time, first, fresh roce.PSN, wants demand) {
	r := &q.req
	f, sent := &r.flight, r.psn != first && r.psn != r.una
	if wants >= wantsLittle && f.lost {
		wants = wantsNothing
	}
	number, total, active := q.share.close(now, f.charged(), f.allowed.credit, sent, wants)
	if r.sharing = active; !sent {
		return
	}
	if f.batches.Len() == 0 {
		r.startTimers(now)
	}
	*f.batches.Push() = sentBatch{r.psn, int32(max(total, 1)), number, now, first != fresh}
}
