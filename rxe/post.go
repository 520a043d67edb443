package rxe

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// The way of a request and its answer through this package:
//
//	post.go          checks the request and queues it in the QP's transport.QP
//	send.go          runs a burst: locks the QP, has the transport fill batches, sends them
//	keys.go          checks each access to memory, and memory.go and storage.go copy the bytes
//	backpressure.go  holds the QP back while the link is full, and peer.go shares a window
//	schedule.go      starts a later burst: at a deadline, or when there is room
//	receive.go       is the device's goroutine, and gives each packet to its QP in a burst
//	handoff.go       lets a goroutine in CQ.Wait do that work instead
//	qphost.go        turns the transport's results into completions and events
//	deferred.go      holds those until their ACK has left, and cq.go delivers them
//	fail.go          moves a QP to the error state
//	strict.go        stands between the transport and qphost.go on a strict device
//
// The lock order is in docs/architecture.md.

// PostSend queues requests and sends as much of them as the windows allow. A
// list is cheaper than its requests one by one. The QP must have reached RTS; in
// the error state the requests are accepted and flushed. The error, if any, is a
// [*PostError].
//
// Keys and ranges are checked when a request's turn comes, and a bad one fails
// its completion.
func (qp *QP) PostSend(wrs ...SendWR) error {
	qp.mu.Lock()
	qp.beginBurstLocked()
	defer qp.finishBurst(qp.dev.now())
	if err := qp.checkSendingLocked(); err != nil {
		return &PostError{Err: err}
	}
	if qp.proto.Service == roce.ServiceUD {
		qp.proto.MTU = int(qp.dev.Port().MTU)
	}
	for i := range wrs {
		wr := &wrs[i]
		length, err := qp.checkSendLocked(wr)
		if err != nil {
			return &PostError{i, err}
		}
		w := qp.proto.Post()
		if qp.fill(w, wr, length); qp.strict != nil {
			qp.strict.posted(w, wr.AH)
		}
	}
	return nil
}

// PostFailure queues a send request that fails in its turn with cause, and so stops
// the QP. It is for a caller that has accepted a request which PostSend then refuses.
// If cause is such a refusal, the status is the one that
// verbs has for the mistake: [StatusBindFailed] for a [Binding], [StatusLocalLength] for
// a length, and [StatusRemoteInvalid] for a misaligned atomic. Any other cause gives
// [StatusLocalQPOperation].
func (p *privateQP) PostFailure(id uint64, cause error) error {
	qp := (*QP)(p)
	qp.mu.Lock()
	qp.beginBurstLocked()
	defer qp.finishBurst(qp.dev.now())
	if err := cmp.Or(qp.checkSendingLocked(), qp.checkRoomLocked()); err != nil {
		return err
	}
	w := qp.proto.Post()
	w.ID, w.Op, w.Signaled, w.Local, w.Failure = id, transport.OpRegisterMR, true, failingOp{cause}, transport.LocalQPOperation
	if r, ok := errors.AsType[*statusError](cause); ok {
		w.Failure = transport.Status(r.status)
	}
	if w.Failure == transport.BindFailed {
		w.Op = transport.OpBindMW
	}
	if qp.strict != nil {
		qp.strict.posted(w, nil)
	}
	return nil
}

// statusError is a refusal of PostSend's that has a completion status of its own.
type statusError struct {
	status Status
	err    error
}

func (e *statusError) Error() string { return e.err.Error() }
func (e *statusError) Unwrap() error { return e.err }

func lengthError(format string, args ...any) error {
	return &statusError{StatusLocalLength, fmt.Errorf(format, args...)}
}

type failingOp struct{ cause error }

func (op failingOp) Run() error { return op.cause }

func (qp *QP) checkSendingLocked() error {
	switch state := qp.stateLocked(); {
	case qp.closed.Load():
		return qp.closedError()
	case state < StateRTS:
		return invalid(fmt.Errorf("QP %d is in %v, and sending needs RTS", qp.num, state))
	}
	return nil
}

func (qp *QP) checkRoomLocked() error {
	switch {
	case qp.strict != nil:
		return qp.strict.checkRoom()
	case qp.proto.Sends() >= qp.cfg.SendDepth:
		return errSendQueueFull(qp.cfg.SendDepth)
	}
	return nil
}

func errSendQueueFull(depth int) error {
	return fmt.Errorf("the send %w at SendDepth %d: wait for completions", ErrQueueFull, depth)
}

func (qp *QP) checkSendLocked(wr *SendWR) (length int, err error) {
	if err := qp.checkRoomLocked(); err != nil {
		return 0, err
	}
	total := int64(len(wr.Inline))
	for _, s := range wr.SGL {
		total += int64(s.Length)
	}
	if err = qp.checkOp(wr); err == nil && wr.Op.hasData() {
		err = checkData(wr, total)
	}
	if err == nil && transport.Op(wr.Op).Answered() && qp.attr.MaxRdAtomic == 0 && qp.stateLocked() == StateRTS {
		err = fmt.Errorf("%v needs a QP whose MaxRdAtomic (the initiator depth) is at least 1", wr.Op)
	}
	if err != nil {
		return 0, invalid(err)
	}
	return int(total), nil
}

// hasData reports whether the operation uses SGL or Inline.
func (o Op) hasData() bool { return o != OpFlush && !transport.Op(o).Local() }

// checkOp checks that the QP has the operation, and the request its arguments.
func (qp *QP) checkOp(wr *SendWR) error {
	op, service := transport.Op(wr.Op), qp.proto.Service
	datagram := service == roce.ServiceUD
	switch {
	case wr.Op > OpSendInvalidate && wr.Op != OpFlush && wr.Op != OpAtomicWrite && wr.Op != OpRegisterMR:
		return fmt.Errorf("unknown Op %d", uint8(wr.Op))
	case datagram && wr.Op != OpSend && wr.Op != OpSendImm,
		service == roce.ServiceUC && (op.Answered() || wr.Op == OpSendInvalidate):
		return fmt.Errorf("a %v QP cannot do %v", qp.cfg.Type, wr.Op)
	case wr.Flags&^(SendFence|SendUnsignaled|SendSolicited) != 0:
		return fmt.Errorf("unknown Flags %#x", uint8(wr.Flags))
	case wr.Op == OpFlush:
		return wr.Flush.check()
	case wr.Op == OpBindMW:
		return qp.dev.checkBinding(wr.Bind)
	case wr.Op == OpRegisterMR && (wr.Register == nil || wr.Register.MR == nil):
		return errors.New("OpRegisterMR needs Register with an MR")
	case wr.Op == OpRegisterMR:
		return qp.dev.checkOwn(&wr.Register.MR.region.obj)
	case !datagram:
	case wr.AH == nil:
		return errors.New("a datagram needs AH")
	case wr.AH.obj.dev != qp.dev:
		return qp.dev.checkOwn(&wr.AH.obj)
	case wr.AH.closed.Load():
		return closedError("the AH")
	case wr.AH.pd != qp.pd:
		return errors.New("the AH and the QP are in different PDs")
	case wr.DestQP > maxQPN:
		return fmt.Errorf("DestQP %#x has more than 24 bits", wr.DestQP)
	}
	return nil
}

func checkData(wr *SendWR, length int64) error {
	op := transport.Op(wr.Op)
	atomic := op.Answered() && wr.Op != OpRead
	switch {
	case len(wr.SGL) > MaxSGE:
		return tooManySGEs(len(wr.SGL))
	case len(wr.Inline) > 0 && len(wr.SGL) > 0:
		return errors.New("a request takes SGL or Inline, not both")
	case len(wr.Inline) > 0 && op.Fills():
		return fmt.Errorf("%v stores its result in SGL, and cannot be Inline", wr.Op)
	case len(wr.Inline) > MaxInline:
		return lengthError("the Inline data has %d bytes, and at most %d are allowed: use an MR", len(wr.Inline), MaxInline)
	case length > MaxMessage:
		return lengthError("the message has %d bytes, and at most %d are allowed", length, MaxMessage)
	case atomic && length != 8:
		return lengthError("%v needs 8 bytes of local data, not %d", wr.Op, length)
	case atomic && wr.Remote.Addr%8 != 0:
		return &statusError{StatusRemoteInvalid, fmt.Errorf("%v needs a Remote.Addr that is a multiple of 8, not %#x", wr.Op, wr.Remote.Addr)}
	}
	return nil
}

func tooManySGEs(n int) error {
	return fmt.Errorf("SGL has %d entries, and at most %d are allowed", n, MaxSGE)
}

func (qp *QP) fill(w *transport.Send, wr *SendWR, length int) {
	w.ID, w.Op = wr.ID, transport.Op(wr.Op)
	w.Signaled, w.Solicited, w.Fence = wr.Flags&SendUnsignaled == 0, wr.Flags&SendSolicited != 0, wr.Flags&SendFence != 0
	w.Addr, w.RKey, w.Imm, w.Compare, w.SwapAdd = wr.Remote.Addr, wr.Remote.RKey, wr.Imm, wr.Compare, wr.Swap
	switch wr.Op {
	case OpFetchAdd:
		w.Compare, w.SwapAdd = 0, wr.Add
	case OpSendInvalidate, OpLocalInvalidate:
		w.RKey = wr.InvalidateKey
	case OpFlush:
		w.FlushType, w.FlushLength = wr.Flush.feth(), wr.Flush.Length
	case OpBindMW:
		w.Local, w.Failure = &bindOp{*wr.Bind, qp}, transport.BindFailed
	case OpRegisterMR:
		w.Local, w.Failure = &registerOp{*wr.Register, qp.pd}, transport.LocalQPOperation
	default:
	}
	if qp.proto.Service == roce.ServiceUD {
		w.Path, w.DestQP, w.QKey = &wr.AH.path, wr.DestQP, wr.QKey
	}
	if wr.Op.hasData() {
		w.Length, w.SGL = length, appendSGL(w.SGL, wr.SGL)
		w.IsInline, w.Inline = len(wr.Inline) > 0, append(w.Inline, wr.Inline...)
	}
}

func appendSGL(dst []transport.SGE, sgl []SGE) []transport.SGE {
	for _, s := range sgl {
		dst = append(dst, transport.SGE(s))
	}
	return dst
}

// PostRecv queues places for incoming messages. The QP must have reached INIT;
// in the error state the requests are accepted and flushed, and so is whatever
// its [RecvSource] holds. The error, if any, is a [*PostError].
func (qp *QP) PostRecv(wrs ...RecvWR) error {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	switch {
	case qp.closed.Load():
		return &PostError{Err: qp.closedError()}
	case qp.cfg.SRQ != nil:
		return &PostError{Err: invalid(fmt.Errorf("QP %d takes its receives from an SRQ: post them there", qp.num))}
	case qp.stateLocked() == StateReset:
		return &PostError{Err: invalid(fmt.Errorf("QP %d is in RESET, and posting receives needs INIT", qp.num))}
	}
	err := qp.recvs.post(wrs)
	if qp.stateLocked() == StateError {
		qp.flushRecvsLocked()
	}
	return err
}
