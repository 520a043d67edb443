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

// burstsPerTurn bounds the full batches that a QP sends before others get a turn.
const burstsPerTurn = 4

// turn is the scratch space of a QP while it is locked to receive or send.
type turn struct {
	out     transport.Batch
	packets [transport.BatchPackets]link.Packet // those of out
	// The packet being received, and the index of its destination GID.
	packet   *link.Packet
	gidIndex int

	// linkTurn is the queue for the link whose first place the QP has, until it uses that.
	linkTurn *heldQueue

	read, write stage
	grip        grip
}

// Set implements [transport.PacketList].
func (t *turn) Set(i int, data []byte, iface int, alone bool) *roce.Header {
	p := &t.packets[i]
	p.Data, p.Interface, p.Alone = data, iface, alone
	return &p.Header
}

// turns holds only plain buffers, so it is safe to share among synctest bubbles.
var turns = sync.Pool{New: func() any { return new(turn) }}

func (qp *QP) beginTurnLocked() {
	qp.turn, _ = turns.Get().(*turn)
	qp.turn.out.List = qp.turn
	qp.turn.out.Reset()
}

// finishTurn sends what the QP has to send, and unlocks it.
func (qp *QP) finishTurn(now transport.Time) {
	if !qp.closed.Load() {
		qp.transmitLocked(now)
		qp.dev.schedule.by(qp, qp.proto.Deadline(), now)
	}
	if h := qp.turn.linkTurn; h != nil { // it no longer needed the link
		qp.dev.schedule.release(qp, h)
	}
	qp.turn.linkTurn = nil
	qp.turn.packet, qp.turn.read.data = nil, qp.turn.read.data[:0]
	qp.turn.grip.release()
	turns.Put(qp.turn)
	qp.turn = nil
	qp.mu.Unlock()
}

// serve gives the QP the turn that it asked the schedule for.
func (qp *QP) serve(now transport.Time) {
	qp.mu.Lock()
	qp.beginTurnLocked()
	qp.turn.linkTurn, qp.dev.schedule.serving = qp.dev.schedule.serving, nil
	if !qp.closed.Load() {
		qp.proto.Expire(now)
	}
	qp.finishTurn(now)
}

func (qp *QP) receiveLocked(now transport.Time, packet *link.Packet, p *roce.Packet, gidIndex int) drop.Reason {
	if qp.closed.Load() {
		return drop.UnknownQP
	}
	t := qp.turn
	t.packet, t.gidIndex = packet, gidIndex
	reason := qp.proto.Receive(now, &packet.Header, p, &t.out)
	if qp.overflowed != nil || !qp.proto.HasRoom(&t.out) {
		qp.transmitLocked(now)
	}
	return reason
}

// transmitLocked runs the protocol's output into the link.
func (qp *QP) transmitLocked(now transport.Time) {
	out := &qp.turn.out
	for bursts := 0; ; now = qp.dev.now() {
		qp.checkOverflowLocked()
		more := qp.proto.Transmit(now, out)
		if !qp.proto.HasRoom(out) {
			bursts++
		}
		if out.Len > 0 {
			qp.proto.Sent(qp.sendLocked(out, now))
		}
		out.Reset()
		qp.showUntilLocked(qp.proto.OwesAck)
		if !more && qp.overflowed == nil {
			return
		}
		if bursts >= burstsPerTurn && qp.overflowed == nil {
			qp.dev.schedule.soon(qp)
			return
		}
	}
}

func (qp *QP) sendLocked(out *transport.Batch, now transport.Time) (err error) {
	qp.turn.grip.release()
	d, packets, n := qp.dev, qp.turn.packets[:out.Len], 0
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
		d.drop(drop.SendFailed, out.Len-n, &out.Path.Header, qp.proto.DestQP, now)
		return fmt.Errorf("cannot send to %v: %w", out.Path.Header.Dst, err)
	}
	return nil
}

func deletedGID(ref *gidtable.Ref) error {
	return errorOf(gidtable.ErrNoGID, fmt.Errorf("source address %v (GID index %d) was removed from %s; if it is back, it has a new index",
		ref.GID(), ref.Index(), ref.Interface().Name))
}

// checkOverflowLocked fails the QP if one of its completions was lost.
func (qp *QP) checkOverflowLocked() {
	if qp.overflowed == nil {
		return
	}
	if qp.proto.State() != transport.Error {
		qp.dev.raise(Event{Type: EventQPFatal, QP: qp, Err: qp.overflowed})
		qp.blameLocked(qp.overflowed)
		qp.proto.Fail()
	}
	qp.overflowed = nil
}

// fail moves a QP that is in use to the error state.
func (qp *QP) fail(cause error) {
	qp.mu.Lock()
	qp.beginTurnLocked()
	if !qp.closed.Load() && qp.proto.State() != transport.Reset {
		qp.blameLocked(cause)
		qp.proto.Fail()
	}
	qp.finishTurn(qp.dev.now())
}

// blameLocked records why the QP stops, unless that is known already.
func (qp *QP) blameLocked(cause error) {
	if qp.flushErr == nil {
		qp.flushErr = &CompletionError{StatusFlushed, cause}
	}
}

var errMovedToError = errors.New("the QP was moved to the error state")
