package uverbs_test

import (
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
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

func TestProgramCannotOrderALargeReply(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	body := abi.Append(abi.Encode(abi.CreateCQRequest{Entries: 1}), uint64(0))
	create := func(outWords uint32) uverbs.Reply {
		header := words(1<<31|uint32(abi.CreateCQ), uint32(len(body)/8)|outWords<<16, 0x1000, 0, 2<<16, 0)
		return p.backend.Do(uverbs.Request{Action: uverbs.Write, File: verbsFile, Command: append(header, body...)})
	}
	p.ok(create(2))
	p.refused(create(0xffff), syscall.EINVAL)
}
