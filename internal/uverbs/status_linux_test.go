package uverbs_test

import (
	"os/exec"
	"testing"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

// The QP is connected to itself, so a refusal would show as an access error.
func TestRequestToAKilledProcessIsNotRefused(t *testing.T) {
	child := exec.Command("sleep", "1000")
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	p := newProgram(t, newHost(t).server.Connect)
	cq := p.newCQ(15)
	q := p.newQP(cq)
	r := p.region(0, len(p.buf))
	r.Access |= onDemand
	reply := p.registerIn(child.Process.Pid, abi.RegMR, abi.Encode(r))
	_, _ = child.Process.Kill(), child.Wait()
	mr := must(abi.Decode[abi.RegMRReply](p.ok(reply)))
	q.send(1, rxe.OpWrite, signaled, func(slot []byte) { le.PutUint32(slot[32:], mr.RKey) })
	cq.expect(1, rxe.StatusFlushed)
	p.awaitAsync(rxe.EventQPFatal, qpUser)
}

func TestBindNeedsTheWholeKeyOfItsMR(t *testing.T) {
	const relaxedOrdering = 1 << 20
	p := newProgram(t, newHost(t).server.Connect)
	cq := p.newCQ(15)
	q := p.newQP(cq)
	r := p.region(0, 4096)
	r.Access |= uint32(rxe.AccessBindMW)
	mr := must(abi.Decode[abi.RegMRReply](p.ok(p.register(abi.RegMR, abi.Encode(r)))))
	mwKey := le.Uint32(p.ok(p.verb(abi.AllocMW, abi.Encode(abi.AllocMWRequest{PD: p.pd, Type: 1})))[4:])
	bind := func(mrKey uint32) func([]byte) {
		return func(slot []byte) {
			copy(slot[24:], abi.Encode(abi.BindRequest{
				Addr: r.IOVA, Length: 8, MRKey: mrKey, MWKey: mwKey, NewKey: 0x5a, Access: uint32(rxe.AccessRemoteRead) | relaxedOrdering,
			}))
		}
	}
	q.send(1, rxe.OpBindMW, signaled, bind(mr.LKey))
	cq.expect(1, rxe.StatusSuccess)
	q.send(2, rxe.OpBindMW, signaled, bind(mr.LKey^1))
	cq.expect(2, rxe.StatusBindFailed)
}

func TestModifyIgnoresWhatLinuxIgnores(t *testing.T) {
	const relaxedOrdering = 1 << 20
	p := newProgram(t, newHost(t).server.Connect)
	cq := p.newCQ(15)
	q := p.newQP(cq)
	q.move(rxe.StateReset, 0)
	q.QPN |= 1 << 24 // which connect gives as the peer's
	q.connect()
	q.ok(q.verb(abi.ModifyQP, abi.Encode(abi.ModifyQPRequest{
		Handle: q.Handle, Mask: uint32(rxe.AttrAccess), QPValues: abi.QPValues{Access: uint32(rxe.AccessRemote) | relaxedOrdering},
	})))
	q.send(1, rxe.OpWrite, signaled)
	cq.expect(1, rxe.StatusSuccess)
}
