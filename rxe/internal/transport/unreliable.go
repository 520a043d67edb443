package transport

import (
	"errors"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/drop"
)

// receiveUnreliable handles a packet on a UC QP. Nothing is sent again there,
// so a gap loses its message, and the next first packet starts afresh with the
// same receive.
func (q *QP) receiveUnreliable(p *roce.Packet) drop.Reason {
	r := &q.resp
	first := p.Opcode.Traits().Any(roce.IsFirst)
	if first || p.PSN != r.psn {
		if !q.commit() {
			return drop.LocalError
		}
		r.message = 0
	}
	if r.message == 0 && !first {
		return drop.OutOfSequence
	}
	r.psn = p.PSN.Add(1)
	v := q.validate(p)
	if v == nil && !q.takeRecvFor(p) {
		r.message = 0
		return drop.NoReceive
	}
	if v == nil {
		v = q.store(p)
	}
	if v != nil {
		q.discard(v)
		return v.reason()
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
func (q *QP) receiveDatagram(h *roce.Header, p *roce.Packet) drop.Reason {
	r, length := &q.resp, roce.GRHLen+len(p.Payload)
	switch {
	case len(p.Payload) > roce.MaxPayload:
		return drop.InvalidRequest
	case !q.takeRecvFor(p):
		return drop.NoReceive
	case int64(length) > sglLength(r.recv.SGL):
		return drop.ReceiveTooSmall // the receive waits for a shorter one
	}
	grh := h.AppendGRH(q.scratch[:0], p.Opcode.HeaderLen()+len(p.Payload)+roce.PadLen(len(p.Payload))+roce.ICRCLen)
	err := q.scatter(neither, grh, r.recv.SGL, 0)
	if err == nil {
		err = q.scatter(neither, p.Payload, r.recv.SGL, roce.GRHLen)
	}
	if err = errors.Join(err, q.Memory.Commit()); err != nil {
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
