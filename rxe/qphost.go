package rxe

import (
	"fmt"
	"syscall"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/trace"
)

// qpHost is a QP as the protocol sees it. Its methods run under QP.mu.
type qpHost QP

var _ transport.Host = (*qpHost)(nil)

func (h *qpHost) TakeRecv(r *transport.Recv) bool {
	if h.cfg.SRQ != nil {
		return h.cfg.SRQ.take(r)
	}
	return h.recvs.take(r)
}

func (h *qpHost) Complete(c *transport.Completion) {
	qp, cq := (*QP)(h), h.cfg.SendCQ
	wc := WC{ID: c.ID, Status: Status(c.Status), Op: sendWCOps[Op(c.Op)], QP: qp}
	if c.IsRecv {
		cq, wc.Op = h.cfg.RecvCQ, WCRecv
	}
	switch {
	case c.Status != transport.Success:
		wc.Err = qp.failureLocked(c)
	case c.IsRecv:
		qp.describeRecvLocked(&wc, c)
	default:
		wc.ByteLen = c.Length
	}
	qp.showLocked(&deferred{cq: cq, wc: wc})
}

func (qp *QP) describeRecvLocked(wc *WC, c *transport.Completion) {
	wc.ByteLen, wc.SrcQP = c.Length, c.SrcQP
	wc.SrcMAC, wc.GIDIndex = qp.burst.packet.Header.SrcMAC, qp.burst.gidIndex
	wc.iface = qp.burst.packet.Interface
	switch c.Op {
	case transport.OpSendInvalidate:
		wc.Flags, wc.InvalidatedKey = WCWithInvalidate, c.Imm
	case transport.OpWriteImm:
		wc.Op, wc.Flags, wc.Imm = WCRecvWriteImm, WCWithImm, c.Imm
	case transport.OpSendImm:
		wc.Flags, wc.Imm = WCWithImm, c.Imm
	default:
	}
	if qp.proto.Service == roce.ServiceUD {
		wc.Flags |= WCGRH
	}
	wc.Solicited = c.Solicited
}

// failureLocked returns the error for a failed completion.
func (qp *QP) failureLocked(c *transport.Completion) error {
	if c.Cause == nil {
		qp.setCauseLocked(errMovedToError)
		return qp.flushErr
	}
	err := &CompletionError{Status(c.Status), c.Cause}
	if c.Status == transport.RetryExceeded {
		err.Cause = qp.timeoutErrorLocked(c.Cause)
	}
	if c.Status == transport.RetryExceeded && c.Op == transport.OpFlush {
		err.Cause = fmt.Errorf("%w; kernel rxe answers a FLUSH only once, so it cannot make up for a lost answer", err.Cause)
	}
	if c.Status != transport.Flushed {
		qp.setCauseLocked(err)
		qp.trace(trace.Event{Name: trace.WCError, WRID: c.ID, Status: err.Status.String(), Detail: err.Error()})
	}
	return err
}

// timeoutErrorLocked adds what the device knows of why the peer does not answer.
func (qp *QP) timeoutErrorLocked(err error) error {
	d := qp.dev
	return errorOf(syscall.ETIMEDOUT,
		fmt.Errorf("%w%s%s", err, d.timeoutHint(&qp.attr, qp.num), d.hops.timeoutHint(qp.proto.Path.Hop)))
}

func (h *qpHost) Dropped(reason drop.Reason, n int) {
	path := &h.proto.Path.Header
	h.dev.drop(reason, n, &roce.Header{Src: path.Dst, Dst: path.Src}, h.num, h.dev.now())
}

func (h *qpHost) StateChanged(from transport.State) { (*QP)(h).stateChangedLocked(State(from)) }

func (h *qpHost) Raise(e transport.Event, err error) {
	qp, d := (*QP)(h), h.dev
	switch e {
	case transport.Established:
		d.raise(Event{Type: EventCommEstablished, QP: qp})
	case transport.SendDrained:
		if qp.attr.NotifyDrained {
			qp.raiseLocked(EventSQDrained, nil)
		}
	case transport.RequestError:
		qp.setCauseLocked(err)
		qp.raiseLocked(EventQPRequestError, err)
	case transport.AccessError:
		qp.setCauseLocked(err)
		qp.raiseLocked(EventQPAccessError, err)
	case transport.Fatal:
		qp.setCauseLocked(err)
		qp.raiseLocked(EventQPFatal, err)
	case transport.PeerSilent:
		h.Raise(transport.Fatal, qp.timeoutErrorLocked(err))
	case transport.TimedOut, transport.Retrying:
		if e == transport.TimedOut {
			d.hops.timedOut(qp.proto.Path.Hop)
		}
		if d.tracing() {
			qp.trace(trace.Event{Name: trace.QPRetry, Detail: err.Error()})
		}
	case transport.GSORefused:
		d.cfg.Logger.Warn("the peer answers single frames but misses packets of super-frames, so it gets single frames for now; "+
			"a NIC may be numbering the packets wrongly, which `ethtool -K NIC tx-udp-segmentation off` cures at less cost", "peer", qp.attr.AH.Dest)
	case transport.Oversized:
		d.drop(drop.DatagramTooLong, 1, &roce.Header{}, qp.num, d.now())
	}
}
