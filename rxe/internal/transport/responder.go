package transport

import (
	"errors"
	"fmt"
	"math"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

// MaxMessage is the length of the longest message. Where an int has 32 bits, it
// leaves room to count a packet more.
const MaxMessage = min(1<<31, math.MaxInt-roce.MaxPayload)

// responder is the state of executing the peer's requests. Each packet passes,
// in this order: sequence number, opcode order, QP rights, length, resources,
// key and range. Only then does it touch memory.
type responder struct {
	psn         roce.PSN // the one expected
	executed    roce.PSN // of the last SEND or WRITE packet
	furthest    roce.PSN // of the packets that came after the latest gap
	msn         uint32
	nakSent     bool // for psn; the peer is told of a gap once
	inGap       bool // that NAK was for a gap
	established bool
	kept        kept
	// filled is the packet that last filled a gap. repaired says that the peer sends
	// such a packet twice, and not those after it.
	filled   roce.PSN
	repaired bool

	message roce.Traits // IsSend or IsWrite inside a message, otherwise 0
	offset  int         // bytes of it so far
	addr    uint64      // where a WRITE goes
	rkey    uint32
	length  int // of a WRITE, or of the receive's buffers

	recv    Recv
	hasRecv bool
	deaf    bool // with StuckCursor: QP1 takes no more receives

	replier
}

// violation is a request that the responder refuses.
type violation struct {
	nak    roce.Syndrome
	status Status // of the receive in hand
	err    error
}

// invalid is a request that breaks the protocol's rules or the QP's limits.
func invalid(err error) *violation { return &violation{roce.NakInvalidRequest, RemoteInvalid, err} }

// failed is a valid request that the responder's own memory cannot serve.
func failed(err error) *violation { return &violation{roce.NakRemoteOperation, LocalProtection, err} }

// denied is the violation for an error from the memory that a request's key names.
func denied(err error) *violation {
	if errors.Is(err, ErrOwnerGone) || errors.Is(err, ErrNotPersisted) {
		return failed(err)
	}
	return &violation{roce.NakRemoteAccess, LocalAccess, err}
}

// settled stands for a violation that a commit has found, counted and acted on.
var settled = &violation{status: Success}

func (v *violation) reason() drop.Reason {
	switch v.status {
	case Success:
		return drop.None
	case RemoteInvalid:
		return drop.InvalidRequest
	case LocalAccess:
		return drop.AccessDenied
	default:
		return drop.LocalError
	}
}

// receiveRequest handles a request packet on an RC QP.
func (q *QP) receiveRequest(now Time, p *arrival, out *Batch) drop.Reason {
	r := &q.resp
	switch ahead := p.PSN.Sub(r.psn); {
	case ahead < 0:
		if n := p.PSN.Since(r.filled); n <= 1 && q.Reorder != nil {
			r.repaired = n == 0 && r.filled != r.executed
		}
		return q.answerAgain(p.Packet, out)
	case ahead > 0:
		if !r.nakSent {
			q.Counters.SeqNaksSent.Add(1)
			if r.nak(roce.NakSequence); r.kept.head == nil {
				r.furthest = p.PSN
			}
		}
		reason := drop.OutOfSequence
		if r.inGap && q.keep(now, p, out) {
			reason = drop.None
		}
		if last := p.PSN.Add(p.taken - 1); last.Sub(r.furthest) > 0 {
			r.furthest = last
		}
		return reason
	}
	untold, closed := r.ack.due && r.ack.syndrome == roce.NakSequence, false
	reason := q.execute(p, out)
	if next := r.psn; reason == drop.None && r.kept.head != nil {
		q.executeKept(now, out)
		r.filled, closed = p.PSN, r.psn != next
	}
	// The packet was only late, or has closed its gap, but others are gone all the same. The rest
	// of a gap that has been reported may be on its way, and a NAK would have it sent once more.
	if (untold || closed) && !r.nakSent && q.state != Error && r.furthest.Sub(r.psn) >= 0 {
		if r.nak(roce.NakSequence); !untold {
			q.Counters.SeqNaksSent.Add(1)
		}
	}
	return reason
}

// execute handles the packet that an RC responder expects.
func (q *QP) execute(p *arrival, out *Batch) drop.Reason {
	r := &q.resp
	r.nakSent, r.inGap = false, false
	if !r.ack.syndrome.IsAck() {
		r.ack = acknowledgement{due: r.ack.due, syndrome: roce.SyndromeAck, psn: r.executed}
	}
	v := q.validate(p.Packet)
	switch {
	case v != nil:
	case !p.Opcode.Traits().Any(roce.IsSend | roce.IsWrite):
		v = q.answer(p.Packet, out)
	case !q.takeRecvFor(p.Packet):
		q.Counters.RNRNaksSent.Add(1)
		r.nak(roce.RNRNak(q.MinRNRTimer))
		q.commit()
		q.discardKept()
		return drop.NoReceive
	default:
		if v = q.store(p, out); v == nil {
			r.executed, r.psn = r.psn.Add(p.taken-1), r.psn.Add(p.taken)
			r.ack = acknowledgement{due: r.ack.due || p.AckReq, syndrome: roce.SyndromeAck, psn: r.executed}
		}
	}
	if v != nil && errors.Is(v.err, ErrWordBusy) {
		r.nakSent = true // a NAK would have the peer spend its retries at once
		return drop.AtomicBusy
	}
	if v != nil {
		q.refuse(v)
		return q.dropFor(v.reason(), v.err)
	}
	return drop.None
}

// validate checks what needs neither a key nor a receive.
func (q *QP) validate(p *roce.Packet) *violation {
	r, t, n := &q.resp, p.Opcode.Traits(), len(p.Payload)
	var err error
	switch need := accessFor(p); {
	case p.Opcode == roce.Flush && !knownFlush(p.FlushType):
		err = fmt.Errorf("%v has an unknown placement type or selectivity level (FETH %#x)", p.Opcode, p.FlushType)
	case t.Any(roce.IsFirst) && r.message != 0:
		err = fmt.Errorf("%v came inside another message", p.Opcode)
	case !t.Any(roce.IsFirst) && !t.Any(r.message):
		err = fmt.Errorf("%v came without its first packet", p.Opcode)
	case q.Access&need != need:
		err = fmt.Errorf("the QP's access flags do not allow %v", p.Opcode)
	case n > q.MTU || !t.Any(roce.IsLast) && n != q.MTU:
		err = fmt.Errorf("%v carries %d bytes, but this QP's path MTU is %d: both ends need the same path MTU", p.Opcode, n, q.MTU)
	case !t.Any(roce.IsFirst) && n == 0, !t.Any(roce.HasPayload) && n != 0:
		err = fmt.Errorf("%v cannot carry %d bytes", p.Opcode, n)
	case uint64(p.Length) > MaxMessage:
		err = fmt.Errorf("%v is for %d bytes, more than the longest message", p.Opcode, p.Length)
	case t.Any(roce.IsWrite):
		err = r.checkWriteLength(p)
	}
	if err != nil {
		return invalid(err)
	}
	return nil
}

func accessFor(p *roce.Packet) Access {
	switch t := p.Opcode.Traits(); {
	case t.Any(roce.IsWrite) || p.Opcode == roce.AtomicWrite:
		return RemoteWrite
	case t.Any(roce.IsRead):
		return RemoteRead
	case t.Any(roce.IsAtomic):
		return RemoteAtomic
	case p.Opcode == roce.Flush:
		return flushAccess(p.FlushType)
	}
	return 0
}

func (r *responder) checkWriteLength(p *roce.Packet) error {
	t, length, got := p.Opcode.Traits(), r.length, r.offset+len(p.Payload)
	if t.Any(roce.IsFirst) {
		length, got = int(p.Length), len(p.Payload)
	}
	if got > length || t.Any(roce.IsLast) != (got == length) {
		return fmt.Errorf("%v brings a WRITE of %d bytes to %d", p.Opcode, length, got)
	}
	return nil
}

// takeRecvFor makes sure of a receive if p needs one: a SEND takes it with its
// first packet, a WRITE with immediate data with its last.
func (q *QP) takeRecvFor(p *roce.Packet) bool {
	r := &q.resp
	if !r.hasRecv && p.Opcode.Traits().Any(roce.IsSend|roce.HasImm) {
		r.hasRecv = q.Host.TakeRecv(&r.recv)
		return r.hasRecv
	}
	return true
}

// store executes a valid SEND or WRITE packet, and those after it that are valid too.
func (q *QP) store(p *arrival, out *Batch) *violation {
	r, t, n := &q.resp, p.Opcode.Traits(), len(p.Payload)
	if t.Any(roce.IsFirst) {
		if v := q.beginMessage(p.Packet); v != nil {
			return v
		}
	}
	why := purpose{kind: storeRequest, psn: p.PSN, msn: r.msn, write: t.Any(roce.IsWrite)}
	var err error
	switch {
	case n == 0:
	case why.write: // whose last byte must come in a last packet
		err = q.copyParts(why, p.extend((r.length-r.offset-1)/n, out), r.rkey, r.addr+uint64(r.offset), RemoteWrite, out)
	case r.offset+n > r.length:
		return &violation{roce.NakInvalidRequest, LocalLength,
			fmt.Errorf("a message of at least %d bytes does not fit the receive's %d", r.offset+n, r.length)}
	default:
		err = q.copyList(why, p.extend((r.length-r.offset)/n, out), r.recv.SGL, r.offset, out)
	}
	r.offset += p.taken * n
	switch {
	case err != nil:
		return why.violation(err)
	case !t.Any(roce.IsLast):
		return nil
	case (q.Service != roce.ServiceRC || t.Any(roce.HasIETH)) && !q.commit():
		return settled // UC goes on after a failure, so its messages cannot share one
	}
	return q.endMessage(p.Packet)
}

func (q *QP) beginMessage(p *roce.Packet) *violation {
	r := &q.resp
	r.message, r.offset = p.Opcode.Traits()&(roce.IsSend|roce.IsWrite), 0
	if r.message == roce.IsSend {
		r.length = int(min(sglLength(r.recv.SGL), MaxMessage))
		return nil
	}
	r.addr, r.rkey, r.length = p.Addr, p.RKey, int(p.Length)
	if p.Opcode.Traits().Any(roce.IsLast) {
		return nil // its one copy is checked, and an empty WRITE needs no key
	}
	if err := q.Memory.Check(r.rkey, r.addr, r.length, RemoteWrite); err != nil {
		return denied(err)
	}
	return nil
}

func (q *QP) endMessage(p *roce.Packet) *violation {
	r, t := &q.resp, p.Opcode.Traits()
	c := Completion{Op: OpSend, Length: r.offset, Imm: p.Imm, Solicited: p.Solicited, SrcQP: q.DestQP}
	switch {
	case t.Any(roce.HasIETH):
		if err := q.Memory.Invalidate(p.RKey); err != nil {
			return denied(err)
		}
		c.Op, c.Imm = OpSendInvalidate, p.RKey
	case t.Any(roce.IsWrite):
		c.Op = OpWriteImm
	case t.Any(roce.HasImm):
		c.Op = OpSendImm
	}
	r.message = 0
	r.msn++
	if t.Any(roce.IsSend | roce.HasImm) {
		q.completeRecv(c)
	}
	return nil
}

// violation is that of memory which would not take a message.
func (why purpose) violation(err error) *violation {
	if why.write {
		return denied(err)
	}
	return failed(err)
}

// storeFailed handles a queued copy that failed. An RC responder goes back to its packet.
// later is the receives that seemed to be over since.
func (q *QP) storeFailed(why purpose, later []withheld, err error) {
	r, v := &q.resp, why.violation(err)
	if q.Host.Dropped(v.reason(), 1); q.Service != roce.ServiceRC {
		q.discard(v)
		return
	}
	if r.hasRecv {
		later = append(later, withheld{Completion: Completion{ID: r.recv.ID, IsRecv: true}, msn: r.msn})
	}
	if r.hasRecv = len(later) > 0 && later[0].msn == why.msn; r.hasRecv {
		r.recv.ID, later = later[0].ID, later[1:]
	}
	r.psn, r.msn, r.executed, r.ack.psn = why.psn, why.msn, why.psn.Add(-1), why.psn.Add(-1)
	q.refuse(v, later...)
}

// refuse ends the connection over the packet at psn, and flushes the receives of later ones.
func (q *QP) refuse(v *violation, later ...withheld) {
	r := &q.resp
	if q.commit(); q.state == Error {
		return // for an earlier cause
	}
	if q.Forgiving && q.Service == roce.ServiceRC {
		r.message = 0
		r.nak(v.nak)
		return
	}
	cause := fmt.Errorf("request from %v: %w", q.Path.Header.Dst, v.err)
	switch {
	case v.status == RemoteInvalid:
		q.Host.Raise(RequestError, cause)
	case v.status == LocalAccess:
		q.Host.Raise(AccessError, cause)
	case !r.hasRecv: // so no completion tells of it
		q.Host.Raise(Fatal, cause)
	}
	if r.hasRecv {
		q.completeRecv(Completion{Status: v.status, Cause: cause})
	}
	q.flushWithheld(later)
	// The QP of a program that has ended is as good as destroyed, and so is silent.
	// A NAK would blame the peer's request.
	if q.Service == roce.ServiceRC && !errors.Is(v.err, ErrOwnerGone) {
		r.nak(v.nak)
	}
	q.enter(Error)
}

func (q *QP) completeRecv(c Completion) {
	c.ID, c.IsRecv, q.resp.hasRecv = q.resp.recv.ID, true, false
	if !q.withhold(c, false) {
		q.complete(c)
	}
}
