package uverbs_test

import (
	"math"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

const (
	onDemand = 1 << 6
	nowhere  = 8 // nothing is ever mapped in the first page
)

func TestUnmappedMemoryFailsItsRequest(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	cq := p.newCQ(3)
	q := p.newQP(cq)
	whole := abi.RegMRRequest{Range: abi.Range{Length: math.MaxUint64}, PD: p.pd, Access: onDemand}
	mr := must(abi.Decode[abi.RegMRReply](p.ok(p.register(abi.RegMR, abi.Encode(whole)))))
	from := func(addr uint64) func([]byte) {
		return func(slot []byte) {
			copy(slot[abi.SendWQESize:], abi.Encode(abi.SGE{Addr: addr, Length: 100, LKey: mr.LKey}))
		}
	}
	q.send(1, rxe.OpWrite, signaled, from(p.addr(0)))
	cq.expect(1, rxe.StatusSuccess)
	q.send(2, rxe.OpWrite, 0, from(nowhere))
	cq.expect(2, rxe.StatusLocalProtection)
	eventually(t, "the explanation", func() bool {
		return p.notice(func(n uverbs.Notice) bool { return strings.Contains(n.Text, "the memory at 0x8 is not mapped") })
	})
}

func TestRegistration(t *testing.T) {
	bothWays(t, func(t *testing.T, _ *host, p *program) {
		last := len(p.buf) - os.Getpagesize()
		unix.Mprotect(p.buf[last:], unix.PROT_READ)
		writable := p.region(last, 1)
		p.refused(p.register(abi.RegMR, abi.Encode(writable)), syscall.EFAULT)
		for _, access := range []rxe.Access{rxe.AccessLocalWrite, rxe.AccessLocalWrite | rxe.AccessRemoteAtomic, rxe.AccessBindMW} {
			request := writable
			request.Access = uint32(access)
			p.refused(p.register(abi.RegMR, abi.Encode(request)), syscall.EFAULT)
		}
		readOnly := writable
		readOnly.Access = 0
		change := abi.ReregMRRequest{Handle: le.Uint32(p.ok(p.register(abi.RegMR, abi.Encode(readOnly)))), Flags: abi.ReregAccess, RegMRRequest: writable}
		p.refused(p.verb(abi.ReregMR, abi.Encode(change)), syscall.EFAULT)
		change.Access = onDemand
		p.refused(p.verb(abi.ReregMR, abi.Encode(change)), syscall.EINVAL)
		change.Access = uint32(rxe.AccessRemoteRead)
		p.ok(p.verb(abi.ReregMR, abi.Encode(change)))

		p.refused(p.verb(abi.DeallocPD, words(p.pd)), syscall.EBUSY)
		p.refused(p.verb(abi.DeregMR, words(p.pd)), syscall.EINVAL)

		cq := p.newCQ(3)
		q := p.newQP(cq)
		p.ok(p.register(abi.ReregMR, abi.Encode(abi.ReregMRRequest{Handle: p.mr.Handle, Flags: abi.ReregRange, RegMRRequest: p.region(0, 4096)})))
		q.send(1, rxe.OpWrite, 0)
		cq.expect(1, rxe.StatusFlushed) // the QP is its own responder, which fails first
		p.awaitAsync(rxe.EventQPAccessError, qpUser)
	})
}
