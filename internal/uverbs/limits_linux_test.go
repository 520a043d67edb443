package uverbs_test

import (
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// A closed device has closed its CQs, so it no longer knows which are in use.
func TestCQOutlivesItsQPsOnALostDevice(t *testing.T) {
	h := newHost(t)
	p := newProgram(t, h.server.Connect)
	cq := p.newCQ(3)
	q := p.newQP(cq)
	h.dev.Close()
	destroyed := p.verb(abi.DestroyCQ, words(cq.handle, 0))
	q.send(1, rxe.OpWrite, 0)
	p.refused(destroyed, syscall.EBUSY)
	cq.expect(1, rxe.StatusFlushed)
	p.ok(p.verb(abi.DestroyQP, words(q.Handle, 0)))
	p.ok(p.verb(abi.DestroyCQ, words(cq.handle, 0)))
}

func TestAttachments(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	cq := p.newCQ(3)
	newQP := func() uint32 {
		return le.Uint32(p.ok(p.verb(abi.CreateQP, abi.Encode(abi.CreateQPRequest{PD: p.pd, SendCQ: cq.handle, RecvCQ: cq.handle, Type: uint8(rxe.UD)}))))
	}
	do := func(op abi.Op, qp uint32, first, last byte) uverbs.Reply {
		return p.verb(op, abi.Encode(abi.McastRequest{QP: qp, GID: netip.AddrFrom4([4]byte{first, 0, 0, last}).As16()}))
	}
	a, b := newQP(), newQP()
	p.refused(do(abi.AttachMcast, a, 10, 1), syscall.EINVAL)
	p.refused(do(abi.DetachMcast, a, 239, 1), syscall.EINVAL)
	for _, group := range []byte{1, 1, 2, 2} {
		p.ok(do(abi.AttachMcast, a, 239, group))
	}
	p.ok(do(abi.DetachMcast, a, 239, 1))
	p.refused(do(abi.DetachMcast, a, 239, 1), syscall.EINVAL)
	p.refused(do(abi.DetachMcast, b, 239, 2), syscall.EINVAL)
}

// An address handle is made without the context's lock, and holds its PD.
func TestCloseDuringCreateAHLeavesNoPD(t *testing.T) {
	h := newHost(t)
	p := newProgram(t, h.server.Connect)
	var freed atomic.Int32
	h.dev.Tracer().Attach(trace.RecorderFunc(func(e trace.Event) {
		switch {
		case e.Object.Kind == trace.KindAH && e.Name == trace.ObjectCreate:
			p.ok(p.backend.Do(uverbs.Request{Action: uverbs.CloseFile, File: verbsFile}))
		case e.Object.Kind == trace.KindPD && e.Name == trace.ObjectDestroy:
			freed.Add(1)
		}
	}))
	attr := abi.AHAttr{IsGlobal: 1, Port: 1, GlobalRoute: abi.GlobalRoute{DGID: ownAddr.As16(), SGIDIndex: 1}}
	p.refused(p.verb(abi.CreateAH, abi.Encode(abi.CreateAHRequest{PD: p.pd, Attr: attr})), syscall.EBADF)
	if freed.Load() != 1 {
		t.Errorf("the PD was freed %d times", freed.Load())
	}
}
