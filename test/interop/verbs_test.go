//go:build interop && linux

package interop

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/test/rig"
)

// transfers tries every operation of a QP type that moves data, at sizes that
// need every padding and every position in a message.
func (x *exchange) transfers(t rxe.QPType) {
	x.connect(t, false)
	ops := []rxe.Op{rxe.OpSend, rxe.OpSendImm, rxe.OpWrite, rxe.OpWriteImm, rxe.OpRead}
	mtu := int(x.mtu)
	sizes := []int{0, 1, 2, 3, 5, mtu, mtu + 1, 3*mtu + 2}
	switch t {
	case rxe.UC:
		ops = ops[:4]
	case rxe.UD:
		ops, sizes = ops[:2], sizes[:6]
	}
	for _, op := range ops {
		for _, size := range sizes {
			x.transfer(op, size)
		}
	}
}

func (x *exchange) atomics() {
	x.connect(rxe.RC, false)
	order := binary.NativeEndian
	memory := x.fill(x.resp, 24)
	first := order.Uint64(memory[8:])
	for _, step := range []struct {
		op                              rxe.Op
		compareAdd, swap, before, after uint64
	}{
		{rxe.OpFetchAdd, 0x0102030405060708, 0, first, first + 0x0102030405060708},
		{rxe.OpCompareSwap, first, 5, first + 0x0102030405060708, first + 0x0102030405060708},
		{rxe.OpCompareSwap, first + 0x0102030405060708, 1<<64 - 1, first + 0x0102030405060708, 1<<64 - 1},
		{rxe.OpFetchAdd, 3, 0, 1<<64 - 1, 2},
	} {
		x.do(workRequest{op: step.op, length: 8, remote: x.target(8), compareAdd: step.compareAdd, swap: step.swap}, rxe.StatusSuccess)
		order.PutUint64(memory[8:], step.after)
		x.compare(step.op.String(), x.req, order.AppendUint64(nil, step.before))
		x.compare(step.op.String(), x.resp, memory)
	}
}

func (x *exchange) atomicWrite() {
	x.connect(rxe.RC, false)
	data, memory := x.fill(x.req, 8), x.fill(x.resp, 24)
	x.do(workRequest{op: rxe.OpAtomicWrite, length: 8, remote: x.target(8)}, rxe.StatusSuccess)
	x.compare("ATOMIC WRITE", x.resp, slices.Concat(memory[:8], data, memory[16:]))
}

// window binds a window to bytes 64 to 4160 of the responder, and uses it.
func (x *exchange) window(t rxe.MWType) rxe.Remote {
	x.connect(rxe.RC, false)
	remote := x.target(64)
	remote.RKey = x.resp.bind(x.resp.qpn, 1, t, 64, 4096)
	x.expect(x.resp, 1, rxe.StatusSuccess)
	data, memory := x.fill(x.req, 4096), x.fill(x.resp, 4096+128)
	x.do(workRequest{op: rxe.OpWrite, length: 4096, remote: remote}, rxe.StatusSuccess)
	x.compare("WRITE to a window", x.resp, slices.Concat(memory[:64], data, memory[64+4096:]))
	memory = x.fill(x.resp, 4096+128)
	x.do(workRequest{op: rxe.OpRead, length: 4096, remote: remote}, rxe.StatusSuccess)
	x.compare("READ from a window", x.req, memory[64:][:4096])
	return remote
}

// refused checks that a request fails with a status, and changes no memory.
func (x *exchange) refused(r workRequest, status rxe.Status) {
	x.Helper()
	ours, theirs := x.fill(x.req, 8192), x.fill(x.resp, 8192)
	x.do(r, status)
	x.do(workRequest{op: rxe.OpWrite, length: 8, remote: x.target(0)}, rxe.StatusFlushed)
	x.compare("a refused "+r.op.String(), x.req, ours)
	x.compare("a refused "+r.op.String(), x.resp, theirs)
}

func (x *exchange) windows() {
	remote := x.window(rxe.MWType1)
	if x.resp.verbsEnd == x.gorxe { // kernel rxe checks the region's bounds, and not the window's
		remote.Addr += 4090
		x.refused(workRequest{op: rxe.OpWrite, length: 8, remote: remote}, rxe.StatusRemoteAccess)
	}

	remote = x.window(rxe.MWType2)
	x.expect(x.resp, x.post(x.resp, workRequest{op: rxe.OpLocalInvalidate, remote: remote}), rxe.StatusSuccess)
	x.refused(workRequest{op: rxe.OpRead, length: 8, remote: remote}, rxe.StatusRemoteAccess)

	for _, size := range []int{5, 2049} {
		remote = x.window(rxe.MWType2)
		data := x.fill(x.req, size)
		x.resp.recv(x.resp.qpn, 2, 0, size)
		x.do(workRequest{op: rxe.OpSendInvalidate, length: size, remote: remote}, rxe.StatusSuccess)
		if c := x.expect(x.resp, 2, rxe.StatusSuccess); c.flags&rxe.WCWithInvalidate == 0 || c.imm != remote.RKey || c.length != size {
			x.Fatalf("the SEND that invalidates %#x arrived as %+v", remote.RKey, c)
		}
		x.compare("SEND with invalidate", x.resp, data)
		x.refused(workRequest{op: rxe.OpWrite, length: 8, remote: remote}, rxe.StatusRemoteAccess)
	}
}

func (x *exchange) unreliableWindows() {
	for _, t := range []rxe.MWType{rxe.MWType1, rxe.MWType2} {
		x.connect(rxe.UC, false)
		remote := x.target(0)
		remote.RKey = x.resp.bind(x.resp.qpn, 1, t, 0, 4096)
		x.expect(x.resp, 1, rxe.StatusSuccess)
		data := x.fill(x.req, 4096)
		x.do(workRequest{op: rxe.OpWrite, length: len(data), remote: remote}, rxe.StatusSuccess)
		x.flush()
		x.compare("UC WRITE to a window", x.resp, data)
		if t == rxe.MWType2 && x.resp.verbsEnd == x.gorxe { // kernel rxe fails this on UC
			x.expect(x.resp, x.post(x.resp, workRequest{op: rxe.OpLocalInvalidate, remote: remote}), rxe.StatusSuccess)
		}
	}
}

// fastRegistration is what a storage target does to its initiator, here gorxe.
// rdma-core has no call that would let the kernel take that part.
func (x *exchange) fastRegistration() {
	x.req, x.resp = x.resp, x.req
	x.connect(rxe.RC, false)
	mr, err := x.gorxe.pd.AllocMR()
	orFatal(x, err)
	reg := &rxe.Registration{MR: mr, Buf: make([]byte, 4096), Addr: 0x7000, Access: rxe.AccessLocalWrite | rxe.AccessRemote, Key: rxe.NextKey(mr.Key())}
	orFatal(x, x.gorxe.qps[x.resp.qpn].PostSend(rxe.SendWR{ID: 1, Op: rxe.OpRegisterMR, Register: reg}))
	x.expect(x.resp, 1, rxe.StatusSuccess)

	write := workRequest{op: rxe.OpWrite, length: 4096, remote: rxe.Remote{Addr: reg.Addr, RKey: reg.Key}}
	data := x.fill(x.req, 4096)
	x.do(write, rxe.StatusSuccess)
	x.resp.recv(x.resp.qpn, 2, 0, 16)
	x.do(workRequest{op: rxe.OpSendInvalidate, length: 16, remote: write.remote}, rxe.StatusSuccess)
	c := x.expect(x.resp, 2, rxe.StatusSuccess)
	x.refused(write, rxe.StatusRemoteAccess)
	if c.imm != reg.Key || !bytes.Equal(reg.Buf, data) {
		x.Errorf("the SEND arrived as %+v, and the region holds %x...", c, reg.Buf[:8])
	}
}

func (x *exchange) naks() {
	wrongKey := x.target(0)
	wrongKey.RKey ^= 1
	for _, r := range []workRequest{
		{op: rxe.OpWrite, length: 3000, remote: wrongKey},
		{op: rxe.OpRead, length: 64, remote: x.target(bufferSize - 32)},
		{op: rxe.OpFetchAdd, length: 8, remote: wrongKey, compareAdd: 1},
	} {
		x.connect(rxe.RC, false)
		x.refused(r, rxe.StatusRemoteAccess)
	}

	// For a receive that is too small, kernel rxe departs from the specification.
	sent, received := rxe.StatusRemoteInvalid, rxe.StatusLocalLength
	if x.req.verbsEnd == x.gorxe {
		sent, received = rxe.StatusRemoteOperation, rxe.StatusLocalQPOperation
	}
	x.connect(rxe.RC, false)
	x.resp.recv(x.resp.qpn, 1, 8192, 16)
	x.refused(workRequest{op: rxe.OpSend, length: 64}, sent)
	x.expect(x.resp, 1, received)

	x.rnrRetry = 2
	x.connect(rxe.RC, false)
	x.refused(workRequest{op: rxe.OpSend, length: 8}, rxe.StatusRNRRetryExceeded)
}

func (x *exchange) lateReceive() {
	x.connect(rxe.RC, false)
	data := x.fill(x.req, 2051)
	id := x.post(x.req, workRequest{op: rxe.OpSend, length: len(data)})
	rig.Eventually(x, "there have been ten RNR NAKs", func() bool {
		c := x.gorxe.dev.Counters()
		return c.RNRNaksSent+c.RNRNaksReceived >= 10
	})
	x.resp.recv(x.resp.qpn, 1, 0, len(data))
	x.expect(x.req, id, rxe.StatusSuccess)
	x.expect(x.resp, 1, rxe.StatusSuccess)
	x.compare("a SEND that waited", x.resp, data)
}

// sharedReceives has two connections take turns on one SRQ.
func (x *exchange) sharedReceives() {
	const size, messages = 1500, 6
	var pairs [2][2]uint32
	for i := range pairs {
		x.connect(rxe.RC, true)
		pairs[i] = [2]uint32{x.req.qpn, x.resp.qpn}
	}
	data := x.fill(x.req, size*messages)
	for i := range messages {
		x.resp.recv(x.resp.qpn, uint64(i), i*size, size)
	}
	for i := range messages {
		x.req.qpn, x.resp.qpn = pairs[i%2][0], pairs[i%2][1]
		x.do(workRequest{op: rxe.OpSend, offset: i * size, length: size}, rxe.StatusSuccess)
		x.expect(x.resp, uint64(i), rxe.StatusSuccess)
	}
	x.compare("SENDs to an SRQ", x.resp, data)
}

func (x *exchange) multicast() {
	group := netip.MustParseAddr("239.1.2.3")
	x.qpType, x.req.qpn, x.resp.qpn = rxe.UD, x.req.createQP(rxe.UD, false), x.resp.createQP(rxe.UD, false)
	x.req.connect(x.req.qpn, qpPath{src: x.req.addr, dst: group, peerQPN: roce.MulticastQPN})
	x.resp.connect(x.resp.qpn, qpPath{src: x.resp.addr, dst: x.req.addr})
	x.resp.attach(x.resp.qpn, group)
	x.resp.addr = group
	x.transfer(rxe.OpSend, 33)
	x.transfer(rxe.OpSendImm, 1024)
}

func (x *exchange) large(size int) {
	x.connect(rxe.RC, false)
	for _, op := range []rxe.Op{rxe.OpWrite, rxe.OpRead, rxe.OpSend} {
		x.transfer(op, size)
	}
}

// pipeline posts a mix of requests without waiting. If any atomic ran twice, or
// any request out of order, the sums that come back show it.
func (x *exchange) pipeline() {
	const rounds, size = 40, 2504
	x.connect(rxe.RC, false)
	const sums, written, read, end = 0, 8 * rounds, 8*rounds + rounds*size, 8*rounds + 2*rounds*size
	ours, theirs := x.fill(x.req, end), x.fill(x.resp, end)
	first, base := x.lastID+1, x.target(0)
	at := func(offset int) rxe.Remote { return rxe.Remote{Addr: base.Addr + uint64(offset), RKey: base.RKey} }
	for i := range rounds {
		w, r := written+i*size, read+i*size
		x.post(x.req, workRequest{op: rxe.OpWrite, offset: w, length: size, remote: at(w)})
		x.post(x.req, workRequest{op: rxe.OpFetchAdd, offset: sums + 8*i, length: 8, remote: at(sums), compareAdd: 1})
		x.post(x.req, workRequest{op: rxe.OpRead, offset: r, length: size, remote: at(r)})
		copy(ours[sums+8*i:][:8], theirs[sums:])
		binary.NativeEndian.PutUint64(theirs[sums:], binary.NativeEndian.Uint64(theirs[sums:])+1)
	}
	for id := first; id <= x.lastID; id++ {
		x.expect(x.req, id, rxe.StatusSuccess)
	}
	copy(theirs[written:read], ours[written:])
	copy(ours[read:], theirs[read:])
	x.compare("the pipeline", x.req, ours)
	x.compare("the pipeline", x.resp, theirs)
}

// lossy runs a test while the wire drops packets, until it has dropped some.
func lossy(percent float64, test func(*exchange)) func(*exchange) {
	return func(x *exchange) {
		x.timeout = 16
		rule := x.rig.Lose(x, percent)
		for test(x); rule.Dropped(x) == 0; {
			test(x)
		}
		x.Logf("%d packets were dropped", rule.Dropped(x))
	}
}

// verbsInEveryKernel is what 6.1 and all later kernels offer.
func verbsInEveryKernel(t *testing.T, r *rig.Rig) {
	for _, qpType := range []rxe.QPType{rxe.RC, rxe.UC, rxe.UD} {
		bothWays(t, r, qpType.String(), func(x *exchange) { x.transfers(qpType) })
	}
	bothWays(t, r, "atomics", (*exchange).atomics)
	bothWays(t, r, "windows", (*exchange).windows)
	bothWays(t, r, "UC windows", (*exchange).unreliableWindows)
	bothWays(t, r, "NAKs", (*exchange).naks)
	bothWays(t, r, "late receive", (*exchange).lateReceive)
	bothWays(t, r, "SRQ", (*exchange).sharedReceives)
	bothWays(t, r, "multicast", (*exchange).multicast)
	bothWays(t, r, "large", func(x *exchange) { x.large(4<<20 + 1) })
	bothWays(t, r, "pipeline", (*exchange).pipeline)
}

func TestVerbs(t *testing.T) {
	r := rig.Shared(t)
	verbsInEveryKernel(t, r)
	bothWays(t, r, "atomic write", (*exchange).atomicWrite)
	t.Run("fast registration", func(t *testing.T) { newExchange(t, r).fastRegistration() })
	bothWays(t, r, "IPv6 at MTU 256", func(x *exchange) {
		x.useIPv6()
		x.mtu = 256
		x.transfers(rxe.RC)
		x.transfers(rxe.UD)
	})
	bothWays(t, r, "large with loss", lossy(0.5, func(x *exchange) { x.large(2 << 20) }))
	bothWays(t, r, "pipeline with loss", lossy(2, (*exchange).pipeline))
}

func TestVerbsLinux61(t *testing.T) {
	r := rig.Boot(t, rig.Config{Kernel: rig.Linux61, MTU: 9000})
	verbsInEveryKernel(t, r)
	bothWays(t, r, "MTU 4096", func(x *exchange) {
		x.mtu = 4096
		x.transfers(rxe.RC)
	})
}

func TestVerbsLinux73(t *testing.T) {
	r := rig.Boot(t, rig.Config{Kernel: rig.Linux73})
	verbsInEveryKernel(t, r)
	bothWays(t, r, "atomic write", (*exchange).atomicWrite)
	bothWays(t, r, "FLUSH", (*exchange).flushes)
	bothWays(t, r, "FLUSH with loss", (*exchange).flushesWithLoss)
	t.Run("FLUSH to a file", func(t *testing.T) { newExchange(t, r).flushToAFile() })
	bothWaysUnderExec(t, r, "FLUSH", (*exchange).flushes)
	bothWaysUnderExec(t, r, "statuses", (*exchange).statuses)
	t.Run("registration under exec", func(t *testing.T) { registersLikeTheKernel(t, r) })
}
