package rxe

import (
	"errors"
	"fmt"
	"sync"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/drop"
	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/link"
)

// batchesPerBurst bounds the full batches of a burst, so that other QPs get to send.
const batchesPerBurst = 4

// burst is the scratch space of a QP from one locking to receive or send until the unlocking.
type burst struct {
	out     transport.Batch
	packets [transport.BatchPackets]link.Packet // those of out
	// The packet being received, and the index of its destination GID.
	packet   *link.Packet
	gidIndex int

	// firstIn is the queue for the link whose first place the QP has, until it uses that.
	firstIn *heldQueue

	read, write bounceBuffer
	locked      lockedMR
}

// Set implements [transport.PacketList].
func (t *burst) Set(i int, data []byte, iface int, alone bool) *roce.Header {
	p := &t.packets[i]
	p.Data, p.Interface, p.Alone = data, iface, alone
	return &p.Header
}

// bursts holds only plain buffers, so it is safe to share among synctest bubbles.
var bursts = sync.Pool{New: func() any { return new(burst) }}

func (qp *QP) beginBurstLocked() {
	qp.burst, _ = bursts.Get().(*burst)
	qp.burst.out.List = qp.burst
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
	qp.burst.packet, qp.burst.read.data = nil, qp.burst.read.data[:0]
	qp.burst.locked.release()
	bursts.Put(qp.burst)
	qp.burst = nil
	qp.mu.Unlock()
}

// serve runs the burst that the QP asked the schedule for.
func (qp *QP) serve(now transport.Time) {
	qp.mu.Lock()
	qp.beginBurstLocked()
	qp.burst.firstIn, qp.dev.schedule.serving = qp.dev.schedule.serving, nil
	if !qp.closed.Load() {
		qp.proto.Expire(now)
	}
	qp.finishBurst(now)
}

func (qp *QP) receiveLocked(now transport.Time, packet *link.Packet, p *roce.Packet, gidIndex int) drop.Reason {
	if qp.closed.Load() {
		return drop.UnknownQP
	}
	t := qp.burst
	t.packet, t.gidIndex = packet, gidIndex
	reason := qp.proto.Receive(now, &packet.Header, p, &t.out)
	if qp.overflowed != nil || !qp.proto.HasRoom(&t.out) {
		qp.transmitLocked(now)
	}
	return reason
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
	qp.burst.locked.release()
	d, packets, n := qp.dev, qp.burst.packets[:out.Len], 0
	if source := sourceOf(out.Path); source.Valid() {
		if d.dropUnroutable(out, qp.proto.DestQP, now) {
			return nil
		}
		n, err = d.link.Send(packets)
	} else {
		err = deletedGID(source)
	}
	bytes := 0
	for i := range packets[:n] {
		bytes += len(packets[i].Data)
	}
	d.counters.packetsSent.Add(uint64(n))
	d.counters.bytesSent.Add(uint64(bytes))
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
