package transport

import (
	"errors"

	"github.com/gorxe/gorxe/roce"
)

// prepare checks a request and counts its packets, or runs it if it is local.
func (q *QP) prepare(w *Send) (Status, error) {
	failure, err := LocalProtection, error(nil)
	switch {
	case w.Op == OpLocalInvalidate:
		failure, err = LocalQPOperation, q.Memory.Invalidate(w.RKey)
	case w.Op.Local():
		failure, err = w.Failure, w.Local.Run()
	case w.Op.Answered() && q.MaxRdAtomic == 0:
		failure, err = LocalQPOperation, errors.New("READs and atomics need a QP whose MaxRdAtomic is at least 1")
	case q.Service == roce.ServiceUD && w.Length > q.MTU:
		// The specification wants neither a packet nor an error (C10-93.1.1).
		q.Host.Raise(Oversized, nil)
	case w.Op.Fills():
		w.packets, err = q.packetsFor(w.Length), q.checkLocal(w.SGL, LocalWrite)
	default:
		w.packets, err = q.packetsFor(w.Length), q.checkLocal(w.SGL, 0)
	}
	if err != nil {
		return failure, err
	}
	return Success, nil
}

// emit adds count packets of w from index on to out, unless their data cannot be read.
// Several are middle packets or, for a READ, one request.
func (q *QP) emit(w *Send, index, count int, ackReq, alone bool, out *Batch) error {
	offset, last := index*q.MTU, index == w.packets-1
	p := roce.Packet{
		Opcode: opcodeFor(w.Op, index == 0, last).In(q.Service),
		DestQP: q.DestQP, PSN: w.first.Add(index), AckReq: ackReq,
		Addr: w.Addr, RKey: w.RKey, Length: uint32(w.Length),
		Imm: w.Imm, SwapAdd: w.SwapAdd, Compare: w.Compare,
	}
	p.Solicited = w.Solicited && last && p.Opcode.Traits().Any(roce.IsSend|roce.HasImm)
	path, n := &q.Path, min(q.MTU, w.Length-offset)
	switch {
	case w.Op == OpRead:
		p.Addr += uint64(offset)
		p.Length, n, count = uint32(min((index+count)*q.MTU, w.Length)-offset), 0, 1
	case w.Op == OpFlush:
		p.FlushType, p.Length = w.FlushType, w.FlushLength
	case w.Op.Fills():
		n = 0
	case q.Service == roce.ServiceUD:
		path, p.DestQP, p.QKey, p.SrcQP = w.Path, w.DestQP, w.QKey, q.QPN
		if p.QKey&(1<<31) != 0 || q.QPN == roce.GSIQPN {
			p.QKey = q.QKey
		}
	}
	payloads := out.stage(&p, count, n)
	if w.IsInline {
		for _, payload := range payloads {
			offset += copy(payload, w.Inline[offset:])
		}
	} else if err := q.copyList(purpose{kind: loadRequest, psn: p.PSN}, payloads, w.SGL, offset, out); err != nil {
		return err
	}
	q.add(out, path, alone)
	if w.Op == OpFlush {
		q.copyForKernel(w, &p, out)
	}
	return nil
}

// loadFailed stops the send queue at the packet at psn, whose data could not be read.
// Its request fails once those before it are over.
func (q *QP) loadFailed(psn roce.PSN, err error, out *Batch) {
	r := &q.req
	r.next, r.psn, r.sending = q.positionOf(psn), psn, r.sending && out.Len > 0
	w := r.queue.At(r.next)
	w.status, w.cause = LocalProtection, err
}

func opcodeFor(op Op, first, last bool) roce.Opcode {
	pick := func(firstOp, middleOp, lastOp, onlyOp roce.Opcode) roce.Opcode {
		return segment(first, last, firstOp, middleOp, lastOp, onlyOp)
	}
	switch op {
	case OpWrite:
		return pick(roce.WriteFirst, roce.WriteMiddle, roce.WriteLast, roce.WriteOnly)
	case OpWriteImm:
		return pick(roce.WriteFirst, roce.WriteMiddle, roce.WriteLastImm, roce.WriteOnlyImm)
	case OpSend:
		return pick(roce.SendFirst, roce.SendMiddle, roce.SendLast, roce.SendOnly)
	case OpSendImm:
		return pick(roce.SendFirst, roce.SendMiddle, roce.SendLastImm, roce.SendOnlyImm)
	case OpSendInvalidate:
		return pick(roce.SendFirst, roce.SendMiddle, roce.SendLastInvalidate, roce.SendOnlyInvalidate)
	case OpCompareSwap:
		return roce.CompareSwap
	case OpFetchAdd:
		return roce.FetchAdd
	case OpFlush:
		return roce.Flush
	case OpAtomicWrite:
		return roce.AtomicWrite
	default:
		return roce.ReadRequest
	}
}

// segment chooses the opcode for a packet's place in its message.
func segment(first, last bool, firstOp, middleOp, lastOp, onlyOp roce.Opcode) roce.Opcode {
	switch {
	case first && last:
		return onlyOp
	case first:
		return firstOp
	case last:
		return lastOp
	}
	return middleOp
}
