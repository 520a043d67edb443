package transport

import (
	"cmp"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

// receiveUnreliable handles a packet on a UC QP. Nothing is sent again there,
// so a gap loses its message, and the next first packet starts afresh with the
// same receive.
func (q *QP) receiveUnreliable(p *arrival, out *Batch) drop.Reason {
	r := &q.resp
	first := p.Opcode.Traits().Any(roce.IsFirst)
	if first || p.PSN != r.psn {
		if q.commit(); q.state == Error {
			return drop.WrongState
		}
		r.message = 0
	}
	if r.message == 0 && !first {
		return drop.OutOfSequence
	}
	v := q.validate(p.Packet)
	if v == nil && !q.takeRecvFor(p.Packet) {
		r.message = 0
		return drop.NoReceive
	}
	if v == nil {
		v = q.store(p, out)
	}
	if r.psn = p.PSN.Add(p.taken); v != nil {
		q.discard(v)
		return q.dropFor(v.reason(), v.err)
	}
	return drop.None
}

// discard gives up a UC or UD message. The peer's mistakes pass in silence, and
// only a bad receive request fails the QP.
func (q *QP) discard(v *violation) {
	q.resp.message = 0
	if v.reason() == drop.LocalError && q.resp.hasRecv {
		q.refuse(v)
	}
}

// receiveDatagram handles a packet on a UD QP.
func (q *QP) receiveDatagram(h *roce.Header, p *roce.Packet, out *Batch) drop.Reason {
	r, length := &q.resp, roce.GRHLen+len(p.Payload)
	switch {
	case len(p.Payload) > roce.MaxPayload:
		return drop.InvalidRequest
	case r.deaf || !q.takeRecvFor(p):
		return drop.NoReceive
	case int64(length) > sglLength(r.recv.SGL):
		return drop.ReceiveTooSmall // the receive waits for a shorter one
	}
	grh := h.AppendGRH(q.scratch[:0], p.Opcode.HeaderLen()+len(p.Payload)+roce.PadLen(len(p.Payload))+roce.ICRCLen)
	parts := append(out.parts[:0], grh)
	if len(p.Payload) > 0 {
		parts = append(parts, p.Payload)
	}
	err := q.copyList(purpose{kind: storeRequest}, parts, r.recv.SGL, 0, out)
	_, _, queuedErr := q.runCopies()
	if err = cmp.Or(err, queuedErr); err != nil {
		q.completeRecv(Completion{Status: LocalProtection, Cause: err})
		q.enter(Error)
		return drop.LocalError
	}
	c := Completion{Op: OpSend, Length: length, Imm: p.Imm, Solicited: p.Solicited, SrcQP: p.SrcQP}
	if p.Opcode.Traits().Any(roce.HasImm) {
		c.Op = OpSendImm
	}
	q.completeRecv(c)
	return drop.None
}
