package transport

import (
	"net/netip"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

// Expectation is what a QP wanted in place of a packet that it has dropped.
type Expectation struct {
	Service  roce.Service
	State    State
	Src, Dst netip.Addr
	QKey     uint32
	// Next is the PSN of the next request. PSN is the same or, for a response, that of
	// the oldest of the Outstanding packets.
	Next, PSN   roce.PSN
	Outstanding int
	// Cause is the rule that the packet has broken, if it came in its turn.
	Cause error
}

// Expectation describes what the QP wants, after Receive has handled p.
func (q *QP) Expectation(p *roce.Packet) Expectation {
	e := Expectation{Service: q.Service, State: q.state, Src: q.Path.Header.Dst, Dst: q.Path.Header.Src, QKey: q.QKey, Next: q.resp.psn, PSN: q.resp.psn}
	if p.Opcode.Traits().Any(roce.IsResponse) {
		e.PSN, e.Outstanding = q.req.una, q.req.end.Since(q.req.una)
	}
	e.Cause, q.dropCause = q.dropCause, nil
	return e
}

// dropFor returns the reason for a packet that Receive drops for err.
func (q *QP) dropFor(reason drop.Reason, err error) drop.Reason {
	if reason != drop.None {
		q.dropCause = err
	}
	return reason
}
