//go:build interop && linux

package interop

import (
	"github.com/gorxe/gorxe/rxe"
)

// either returns the status that is expected where s decides it: the specification's
// from gorxe, and the other from kernel rxe.
func (x *exchange) either(s side, specified, kernels rxe.Status) rxe.Status {
	if s.verbsEnd == x.kernel {
		return kernels
	}
	return specified
}

// statuses makes the mistakes of docs/differences.md, and so checks what that
// says of both gorxe and Linux.
func (x *exchange) statuses() {
	wrongKey := x.target(0)
	wrongKey.RKey ^= 1
	x.connect(rxe.RC, false)
	x.resp.recv(x.resp.qpn, 1, 0, 8)
	x.do(workRequest{op: rxe.OpWriteImm, length: 8, remote: wrongKey}, rxe.StatusRemoteAccess)
	x.expect(x.resp, 1, x.either(x.resp, rxe.StatusLocalAccess, rxe.StatusRemoteAccess))

	x.connect(rxe.RC, false)
	x.resp.recv(x.resp.qpn, 1, 0, 8)
	x.do(workRequest{op: rxe.OpSendInvalidate, length: 8, remote: wrongKey}, x.either(x.resp, rxe.StatusRemoteAccess, rxe.StatusSuccess))
	x.expect(x.resp, 1, x.either(x.resp, rxe.StatusLocalAccess, rxe.StatusRemoteInvalid))

	window := x.window(rxe.MWType2)
	x.connect(rxe.RC, false)
	x.expect(x.resp, x.post(x.resp, workRequest{op: rxe.OpLocalInvalidate, remote: window}), x.either(x.resp, rxe.StatusLocalQPOperation, rxe.StatusSuccess))

	x.connect(rxe.RC, false)
	x.resp.bind(x.resp.qpn, 1, rxe.MWType2, bufferSize-8, 9)
	x.expect(x.resp, 1, x.either(x.resp, rxe.StatusBindFailed, rxe.StatusFlushed))

	x.connect(rxe.RC, false)
	x.do(workRequest{op: rxe.OpFetchAdd, length: 9, remote: x.target(0)}, x.either(x.req, rxe.StatusLocalLength, rxe.StatusSuccess))

	x.connect(rxe.RC, false)
	x.do(workRequest{op: rxe.OpAtomicWrite, length: 8, remote: x.target(1)}, rxe.StatusRemoteInvalid)

	// Only 24 bits of a peer's number count.
	for _, t := range []rxe.QPType{rxe.UD, rxe.RC} {
		x.qpType, x.req.qpn, x.resp.qpn = t, x.req.createQP(t, false), x.resp.createQP(t, false)
		x.req.connect(x.req.qpn, qpPath{x.req.addr, x.resp.addr, x.resp.qpn | 1<<24, x.qpSettings})
		x.resp.connect(x.resp.qpn, qpPath{x.resp.addr, x.req.addr, x.req.qpn, x.qpSettings})
		x.transfer(rxe.OpSend, 8)
	}
}
