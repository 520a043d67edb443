//go:build interop && linux

package interop

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/test/rig"
)

const (
	// guard is how many bytes around a transfer must stay as they were.
	guard = 61
	// firstPSN makes every connection wrap early.
	firstPSN = roce.MaxPSN - 2
)

// side is one end of an exchange, with its current QP.
type side struct {
	verbsEnd
	addr netip.Addr
	qpn  uint32
}

// exchange is a requester and a responder, one gorxe and the other the kernel.
type exchange struct {
	*testing.T
	rig       *rig.Rig
	req, resp side
	gorxe     *gorxeEnd // nil under gorxe exec
	kernel    *kernelEnd

	qpSettings
	qpType rxe.QPType
	random *rand.ChaCha8
	lastID uint64
}

// newExchange makes gorxe the requester.
func newExchange(t *testing.T, r *rig.Rig) *exchange {
	g := newGorxeEnd(t, r)
	x := exchangeWith(t, r, g)
	x.gorxe = g
	return x
}

func exchangeWith(t *testing.T, r *rig.Rig, ours verbsEnd) *exchange {
	x := &exchange{T: t, rig: r, kernel: newKernelEnd(t, r), random: rand.NewChaCha8([32]byte{})}
	x.qpSettings = qpSettings{psn: firstPSN, mtu: 1024, timeout: 18, retry: 7, rnrRetry: 7, resources: 16}
	x.req, x.resp = side{verbsEnd: ours, addr: rig.HostIPv4}, side{verbsEnd: x.kernel, addr: rig.GuestIPv4}
	return x
}

// bothWays runs a test with gorxe as the requester, and as the responder.
func bothWays(t *testing.T, r *rig.Rig, name string, test func(*exchange)) {
	inBothRoles(t, name, func(t *testing.T) *exchange { return newExchange(t, r) }, test)
}

// bothWaysUnderExec is bothWays with a C program under gorxe exec in place of the Go API.
func bothWaysUnderExec(t *testing.T, r *rig.Rig, name string, test func(*exchange)) {
	inBothRoles(t, name+" under exec", func(t *testing.T) *exchange { return exchangeWith(t, r, newExecEnd(t, r)) }, test)
}

func inBothRoles(t *testing.T, name string, start func(*testing.T) *exchange, test func(*exchange)) {
	for _, role := range []string{"requester", "responder"} {
		t.Run(name+"/"+role, func(t *testing.T) {
			x := start(t)
			if role == "responder" {
				x.req, x.resp = x.resp, x.req
			}
			test(x)
		})
	}
}

func (x *exchange) useIPv6() {
	v6 := map[netip.Addr]netip.Addr{rig.HostIPv4: rig.HostIPv6, rig.GuestIPv4: rig.GuestIPv6}
	x.req.addr, x.resp.addr = v6[x.req.addr], v6[x.resp.addr]
}

// connect makes a new pair of QPs. The responder's may use its SRQ.
func (x *exchange) connect(t rxe.QPType, shared bool) {
	x.qpType, x.req.qpn, x.resp.qpn = t, x.req.createQP(t, false), x.resp.createQP(t, shared)
	x.req.connect(x.req.qpn, qpPath{x.req.addr, x.resp.addr, x.resp.qpn, x.qpSettings})
	x.resp.connect(x.resp.qpn, qpPath{x.resp.addr, x.req.addr, x.req.qpn, x.qpSettings})
}

// fill puts random bytes at the start of a side's buffer and returns them.
func (x *exchange) fill(s side, length int) []byte {
	data := make([]byte, length)
	x.random.Read(data)
	s.load(0, data)
	return data
}

func (x *exchange) post(s side, r workRequest) uint64 {
	x.lastID++
	r.id = x.lastID
	s.send(s.qpn, r)
	return r.id
}

// expect takes a side's next completion, which must be for id.
func (x *exchange) expect(s side, id uint64, status rxe.Status) completion {
	x.Helper()
	c := s.poll()
	if c.id != id || c.status != status || c.qpn != s.qpn {
		x.Fatalf("%T completed %+v, want request %d of QP %d with %v", s.verbsEnd, c, id, s.qpn, status)
	}
	return c
}

func (x *exchange) do(r workRequest, status rxe.Status) {
	x.Helper()
	x.expect(x.req, x.post(x.req, r), status)
}

func (x *exchange) compare(what string, s side, want []byte) {
	x.Helper()
	if got := s.save(0, len(want)); !bytes.Equal(got, want) {
		i := 0
		for got[i] == want[i] {
			i++
		}
		x.Fatalf("%s: byte %d of %d at %T is %#x, want %#x", what, i, len(want), s.verbsEnd, got[i], want[i])
	}
}

// target returns the responder's buffer from offset on.
func (x *exchange) target(offset int) rxe.Remote {
	r := x.resp.buffer()
	r.Addr += uint64(offset)
	return r
}

// flush returns once the responder has handled the earlier requests. A UC WRITE
// gives no other sign of that.
func (x *exchange) flush() {
	x.resp.recv(x.resp.qpn, 0, 0, 1)
	x.do(workRequest{op: rxe.OpSend}, rxe.StatusSuccess)
	x.expect(x.resp, 0, rxe.StatusSuccess)
}

// transfer moves size bytes and checks both completions and the memory at and around the destination.
func (x *exchange) transfer(op rxe.Op, size int) {
	x.Helper()
	what, grh := fmt.Sprintf("%v %v of %d bytes", x.qpType, op, size), 0
	if x.qpType == rxe.UD {
		grh = roce.GRHLen
	}
	from, to := x.req, x.resp
	if op == rxe.OpRead {
		from, to = to, from
	}
	data, want := x.fill(from, guard+size)[guard:], x.fill(to, guard+grh+size+guard)
	copy(want[guard+grh:], data)

	withImm := op == rxe.OpSendImm || op == rxe.OpWriteImm
	r := workRequest{op: op, offset: guard, length: size, remote: x.target(guard), imm: uint32(x.random.Uint64())}
	if op != rxe.OpSend && !withImm {
		if x.do(r, rxe.StatusSuccess); x.qpType == rxe.UC {
			x.flush()
		}
		x.compare(what, to, want)
		return
	}
	x.resp.recv(x.resp.qpn, 1, guard, grh+size+guard)
	x.do(r, rxe.StatusSuccess)
	c := x.expect(x.resp, 1, rxe.StatusSuccess)
	if c.length != grh+size || !c.op.IsRecv() || (c.op == rxe.WCRecvWriteImm) != (op == rxe.OpWriteImm) ||
		(c.flags&rxe.WCWithImm != 0) != withImm || withImm && c.imm != r.imm {
		x.Fatalf("%s with immediate %#x arrived as %+v", what, r.imm, c)
	}
	if x.qpType == rxe.UD {
		copy(want[guard:], x.checkGRH(c))
	}
	x.compare(what, to, want)
}

func (x *exchange) checkGRH(c completion) []byte {
	x.Helper()
	var h roce.Header
	grh := x.resp.save(guard, roce.GRHLen)
	if err := h.ParseGRH(grh); err != nil || h.Src != x.req.addr || h.Dst != x.resp.addr || c.srcQP != x.req.qpn || c.flags&rxe.WCGRH == 0 {
		x.Fatalf("the datagram %+v has the header %+v, %v", c, h, err)
	}
	return grh
}
