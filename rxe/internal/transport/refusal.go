package transport

import (
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/roce"
)

// refused handles a NAK after which the responder is in the error state.
func (q *QP) refused(p *roce.Packet) {
	r := &q.req
	if q.state > SQD {
		return
	}
	// The answers to earlier READs, if any are missing, will never come.
	w := r.queue.At(r.queue.Head())
	for ; p.PSN.Since(w.first) >= w.packets; w = r.queue.At(r.queue.Head()) {
		q.completeOldest(Flushed, fmt.Errorf("%v refused a later request", q.Path.Header.Dst))
	}
	peer := q.Path.Header.Dst
	switch {
	case p.Syndrome == roce.NakRemoteAccess && w.Op == OpSendInvalidate:
		q.failOldest(RemoteAccess, fmt.Errorf(
			"%v cannot invalidate key %#x: it must name a fast registration, or a type 2 window of this connection", peer, w.RKey))
	case w.Op == OpFlush:
		q.failOldest(flushRefusal(p.Syndrome, w, peer))
	case p.Syndrome == roce.NakRemoteAccess:
		q.failOldest(RemoteAccess, fmt.Errorf(
			"%v refused %d bytes at %#x with key %#x: the key, the range or the region's rights are wrong", peer, w.Length, w.Addr, w.RKey))
	case p.Syndrome == roce.NakInvalidRequest:
		q.failOldest(RemoteInvalid, fmt.Errorf("%v refused a request of %d bytes: %s", peer, w.Length, q.whyInvalid(w)))
	case p.Syndrome == roce.NakRemoteOperation && opcodeFor(w.Op, true, true).Traits().Any(roce.IsSend):
		q.failOldest(RemoteOperation, fmt.Errorf(
			"%v could not store a message of %d bytes: its receive buffer is too small or not registered", peer, w.Length))
	default:
		q.failOldest(RemoteOperation, fmt.Errorf("%v could not carry out the request (%v)", peer, p.Syndrome))
	}
}

func flushRefusal(nak roce.Syndrome, w *Send, peer netip.Addr) (Status, error) {
	switch nak {
	case roce.NakRemoteAccess:
		return RemoteAccess, fmt.Errorf("%v refused a FLUSH of %d bytes at %#x with key %#x: "+
			"the key or the range is wrong, or the region does not allow the placement type", peer, w.FlushLength, w.Addr, w.RKey)
	case roce.NakInvalidRequest:
		return RemoteInvalid, fmt.Errorf("%v refused a FLUSH: it does not support that, "+
			"or its QP does not allow the placement type or has too few responder resources", peer)
	}
	return RemoteOperation, fmt.Errorf("%v could not carry out a FLUSH (%v), so the data may not be persistent", peer, nak)
}

// whyInvalid lists what can make a responder call w invalid. The NAK does not say.
func (q *QP) whyInvalid(w *Send) string {
	why := "its QP does not allow remote writes"
	switch {
	case w.Op == OpSend || w.Op == OpSendImm || w.Op == OpSendInvalidate:
		why = "its receive buffer is too small"
	case w.Op.Answered():
		return "its QP does not allow the operation, or has too few responder resources"
	}
	if w.Length > 256 {
		why += fmt.Sprintf(", or its path MTU is not %d like this QP's", q.MTU)
	}
	return why
}
