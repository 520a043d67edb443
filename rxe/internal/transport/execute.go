package transport

import (
	"cmp"
	"fmt"

	"github.com/gorxe/gorxe/roce"
)

const atomicLen = 8

// answer executes a valid READ, atomic, ATOMIC WRITE or FLUSH request.
func (q *QP) answer(p *roce.Packet, out *Batch) *violation {
	r := &q.resp
	if err := q.freeResource(); err != nil {
		return invalid(err)
	}
	a := answer{request: p.Opcode, psn: p.PSN, packets: 1, msn: r.msn + 1, addr: p.Addr, rkey: p.RKey}
	var err error
	switch {
	case p.Opcode == roce.ReadRequest:
		a.length = int(p.Length)
		a.packets = q.packetsFor(a.length)
		if a.length > 0 { // an empty READ needs no key
			err = q.Memory.Check(a.rkey, a.addr, a.length, RemoteRead)
		}
	case p.Opcode == roce.Flush:
		access := flushAccess(p.FlushType)
		if p.FlushType&roce.FlushRegion != 0 {
			access |= AnyRange
		}
		err = q.Memory.Flush(a.rkey, a.addr, int(p.Length), access)
	case p.Addr%atomicLen != 0:
		return invalid(fmt.Errorf("%v at %#x, which is not a multiple of 8", p.Opcode, p.Addr))
	case p.Opcode == roce.CompareSwap:
		a.original, err = q.Memory.Atomic(OpCompareSwap, a.rkey, a.addr, p.Compare, p.SwapAdd)
	case p.Opcode == roce.FetchAdd:
		a.original, err = q.Memory.Atomic(OpFetchAdd, a.rkey, a.addr, 0, p.SwapAdd)
	case len(p.Payload) != atomicLen:
		return invalid(fmt.Errorf("%v carries %d bytes, not 8", p.Opcode, len(p.Payload)))
	default:
		err = q.copyParts(purpose{kind: storeRequest}, append(out.parts[:0], p.Payload), a.rkey, a.addr, RemoteWrite, out)
		_, _, queuedErr := q.runCopies()
		err = cmp.Or(err, queuedErr)
	}
	if err != nil {
		return denied(err)
	}
	a.to = a.packets
	*r.answers.Push() = a
	r.msn, r.psn = a.msn, r.psn.Add(a.packets)
	q.sendAnswers(out) // now, so that a later WRITE does not change what it reads
	return nil
}

// knownFlush reports whether a FLUSH asks for something, and for nothing undefined.
// To acknowledge an unknown placement type would promise what was not done.
func knownFlush(feth uint32) bool {
	const defined = roce.FlushGlobal | roce.FlushPersistent | roce.FlushRegion
	return feth&roce.FlushPlacementMask != 0 && feth&(roce.FlushPlacementMask|roce.FlushSelectivityMask)&^defined == 0
}

// flushAccess returns the rights that a FLUSH needs.
func flushAccess(feth uint32) (need Access) {
	if feth&roce.FlushGlobal != 0 {
		need |= FlushGlobal
	}
	if feth&roce.FlushPersistent != 0 {
		need |= FlushPersistent
	}
	return need
}
