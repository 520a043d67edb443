package rxe

import (
	"errors"
	"fmt"
	"sync"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/internal/runsize"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/link"
)

// batchesPerBurst bounds the full batches of a burst, so that other QPs get to send.
const batchesPerBurst = 4

// burst is the scratch space of a QP from one locking to receive or send until the unlocking.
type burst struct {
	out  transport.Batch
	runs []link.Packet // the frames of out
	// The packet being received, and the index of its destination GID.
	packet   *link.Packet
	gidIndex int

	// firstIn is the queue for the link whose first place the QP has, until it uses that.
	firstIn *heldQueue

	queue copyQueue
}

// bursts holds only plain buffers, so it is safe to share among synctest bubbles.
var bursts = sync.Pool{New: func() any { return new(burst) }}

func (qp *QP) beginBurstLocked() {
	qp.burst, _ = bursts.Get().(*burst)
	qp.burst.out.Reset()
}

// finishBurst sends what the QP has to send, and unlocks it.
func (qp *QP) finishBurst(now transport.Time) {
	if !qp.closed.Load() {
		qp.transmitLocked(now)
		qp.dev.schedule.by(qp, qp.proto.Deadline(), now)
	}
	if h := qp.burst.firstIn; h != nil { // it no longer needed the link
		qp.dev.schedule.release(qp, h)
	}
	qp.burst.firstIn = nil
	qp.burst.packet = nil
	bursts.Put(qp.burst)
	qp.burst = nil
	qp.mu.Unlock()
}

// sendLateAckLocked acknowledges what the program has seen, before the QP stops.
func (qp *QP) sendLateAckLocked() {
	if !qp.proto.OwesLateAck() {
		return
	}
	outer := qp.burst
	qp.beginBurstLocked()
	out := &qp.burst.out
	if qp.proto.SendLateAck(out); out.Len > 0 {
		_ = qp.sendLocked(out, qp.dev.now()) // it is counted, and the QP has nothing left to fail
	}
	bursts.Put(qp.burst)
	qp.burst = outer
}

// serve runs the burst that the QP asked the schedule for.
func (qp *QP) serve(now transport.Time) {
	qp.mu.Lock()
	qp.beginBurstLocked()
	qp.burst.firstIn, qp.dev.schedule.serving = qp.dev.schedule.serving, nil
	if !qp.closed.Load() {
		qp.proto.Expire(now)
	}
	if qp.strict != nil {
		qp.strict.release(now)
	}
	qp.finishBurst(now)
}

// receiveLocked handles p, which is at the front of run, and returns how many packets it took with it.
func (qp *QP) receiveLocked(now transport.Time, from *link.Packet, p *roce.Packet, run roce.Run, gidIndex int) (int, drop.Reason) {
	if qp.closed.Load() {
		return 1, drop.UnknownQP
	}
	b := qp.burst
	b.packet, b.gidIndex = from, gidIndex
	taken, reason := qp.proto.Receive(now, &from.Header, p, run, &b.out)
	if qp.fixed != nil { // whose burst ends once the packet has been shown
		qp.fixed.hear(&from.Header, qp.proto.Path.Header.Dst)
	} else if qp.overflowed != nil || !qp.proto.HasRoom(&b.out) {
		qp.transmitLocked(now)
	}
	return taken, reason
}

// transmitLocked runs the protocol's output into the link.
func (qp *QP) transmitLocked(now transport.Time) {
	out := &qp.burst.out
	for batches := 0; ; now = qp.dev.now() {
		qp.checkOverflowLocked()
		more := qp.proto.Transmit(now, out)
		full := !qp.proto.HasRoom(out)
		if out.Len > 0 {
			qp.proto.Sent(qp.sendLocked(out, now))
		}
		if full {
			batches++
			qp.dev.handoff.filledAt.Store(int64(qp.dev.now()))
		}
		out.Reset()
		qp.showUntilLocked(qp.proto.OwesAck)
		if !more && qp.overflowed == nil {
			return
		}
		if batches >= batchesPerBurst && qp.overflowed == nil {
			qp.dev.schedule.soon(qp)
			return
		}
	}
}

func (qp *QP) sendLocked(out *transport.Batch, now transport.Time) (err error) {
	d, runs, n := qp.dev, qp.burst.runs[:0], 0
	for i := range out.Frames {
		f := &out.Frames[i]
		runs = append(runs, link.Packet{
			Header: out.Header, Data: f.Data, Segment: f.Segment, Interface: out.Path.Interface,
			Unsealed: !f.Sealed, Alone: f.Alone, Checksummed: out.Checksummed,
		})
		if out.Header.Dst.Is4() {
			runs[i].Header.ID = f.ID
		}
	}
	if qp.burst.runs = runs; qp.fixed != nil {
		qp.fixed.prepare(runs)
	}
	if source := sourceOf(out.Path); source.Valid() {
		if d.dropUnroutable(out, qp.proto.DestQP, now) {
			return nil
		}
		n, err = d.runs.Send(runs)
	} else {
		err = deletedGID(source)
	}
	if qp.fixed != nil {
		qp.fixed.observeSent(runs, n)
	}
	_, bytes := runsize.Measure(runs, n)
	d.counters.packetsSent.Add(uint64(n))
	d.counters.bytesSent.Add(uint64(bytes))
	d.counters.changed()
	if err != nil {
		reason := drop.SendFailed
		if errors.Is(err, link.ErrIPsec) {
			reason = drop.IPsec
		}
		d.drop(reason, out.Len-n, &out.Path.Header, qp.proto.DestQP, now)
		return fmt.Errorf("cannot send to %v: %w", out.Path.Header.Dst, err)
	}
	return nil
}

func deletedGID(ref *gidtable.Ref) error {
	return errorOf(gidtable.ErrNoGID, fmt.Errorf("source address %v (GID index %d) was removed from %s; if it is back, it has a new index",
		ref.GID(), ref.Index(), ref.Interface().Name))
}
