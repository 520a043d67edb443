package rxetest

import (
	"context"
	"errors"
	"io"
	"runtime"
	"slices"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe"
)

const (
	endBuffer = 64 << 10
	// endCompletions is generous, since a CQ takes memory only as it fills.
	endCompletions = 1 << 16
)

// End is one end of a pair from [Network.Connect]. The network closes its parts.
// The zero value is not usable.
//
// Do and Received may run at the same time, but two calls of one of them may get each
// other's completions.
//
//	client, server := net.Connect(a, b)
//	write := rxe.SendWR{Op: rxe.OpWrite, Inline: []byte("hello"), Remote: server.MR.Remote(0)}
//	wc, _ := client.Do(t.Context(), write)
type End struct {
	// QP is an RC QP that is ready to send, with queues of 256.
	QP             *rxe.QP
	PD             *rxe.PD
	SendCQ, RecvCQ *rxe.CQ
	// Buf has 64 KiB, and MR opens it to every local and remote operation. While a
	// request may be using Buf, the peer's included, use MR's ReadAt and WriteAt.
	Buf []byte
	MR  *rxe.MR

	parts []io.Closer // in the order in which they were made
}

// Connect returns a pair of QPs on two hosts, or on one, that are connected over
// IPv4 as by [rxe.QP.Connect], to which it passes adjust. No RoCE packet is sent,
// since the connection manager has no part in it.
//
// If it cannot connect, it ends the test as Fatal does. Under [Explore], once the
// case's own fault has brought an outage, it ends the calling goroutine in the same
// way but fails nothing.
func (n *Network) Connect(a, b *Host, adjust ...func(*rxe.QPAttr)) (onA, onB *End) {
	n.t.Helper()
	onA, onB = new(End), new(End)
	var atA, atB rxe.Endpoint
	err := n.locked(func() (err error) {
		if err := n.checkOwn(a, b); err != nil {
			return err
		}
		n.ends = append(n.ends, onA, onB)
		if atA, err = onA.build(a); err == nil {
			atB, err = onB.build(b)
		}
		return err
	})
	// This may wait for a neighbour, so it is not under the lock.
	if err == nil {
		err = onA.QP.Connect(n.ctx, atA, atB, adjust...)
	}
	if err == nil {
		err = onB.QP.Connect(n.ctx, atB, atA, adjust...)
	}
	if err != nil && n.plan != nil && n.plan.HadOutage() {
		n.t.Logf("rxetest: after the outage, %v and %v cannot connect: %v", a, b, err)
		runtime.Goexit()
	}
	if err != nil {
		n.t.Fatalf("rxetest: connecting %v and %v: %v", a, b, err)
	}
	return onA, onB
}

func (e *End) build(h *Host) (at rxe.Endpoint, err error) {
	dev := h.Device()
	gid, err := dev.FindGID(h.Addr())
	if err != nil {
		return at, err
	}
	if e.PD, err = dev.AllocPD(); err != nil {
		return at, err
	}
	e.parts = append(e.parts, e.PD)
	for _, cq := range []**rxe.CQ{&e.SendCQ, &e.RecvCQ} {
		if *cq, err = dev.CreateCQ(endCompletions); err != nil {
			return at, err
		}
		e.parts = append(e.parts, *cq)
	}
	e.Buf = make([]byte, endBuffer)
	if e.MR, err = e.PD.RegisterMR(e.Buf, rxe.AccessLocalWrite|rxe.AccessRemote|rxe.AccessBindMW); err != nil {
		return at, err
	}
	e.parts = append(e.parts, e.MR)
	if e.QP, err = e.PD.CreateQP(rxe.QPConfig{SendCQ: e.SendCQ, RecvCQ: e.RecvCQ}); err != nil {
		return at, err
	}
	e.parts = append(e.parts, e.QP)
	for _, part := range e.parts { // nobody will close them, so the end of the test must not wait
		serial, _, _ := private.Of(dev).Describe(part)
		h.life.Latest().open.forget(serial)
	}
	return e.QP.Endpoint(gid)
}

// Do posts a request, signalled, and waits for the next completion of SendCQ.
// If that is a failure, its Err is the error.
func (e *End) Do(ctx context.Context, wr rxe.SendWR) (rxe.WC, error) {
	wr.Flags &^= rxe.SendUnsignaled
	if err := e.QP.PostSend(wr); err != nil {
		return rxe.WC{}, err
	}
	return nextCompletion(ctx, e.SendCQ)
}

// Received waits for the next completion of RecvCQ, which is that of a request from
// [rxe.QP.PostRecv]. If it is a failure, its Err is the error.
func (e *End) Received(ctx context.Context) (rxe.WC, error) { return nextCompletion(ctx, e.RecvCQ) }

func nextCompletion(ctx context.Context, cq *rxe.CQ) (rxe.WC, error) {
	var wc [1]rxe.WC
	if _, err := cq.Wait(ctx, wc[:]); err != nil {
		return rxe.WC{}, err
	}
	return wc[0], wc[0].Err
}

// close leaves a part open if the test has left something open that uses it, and
// so both are reported as leaks.
func (e *End) close() (err error) {
	if e.QP != nil {
		_ = e.QP.Drain(context.Background()) // it may be closed, and its CQs have no handler to wait for
	}
	for _, part := range slices.Backward(e.parts) {
		if closeErr := part.Close(); !errors.Is(closeErr, rxe.ErrBusy) {
			err = errors.Join(err, closeErr)
		}
	}
	return err
}
