//go:build interop && linux

package interop

import (
	"fmt"
	"testing"
	"time"

	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/test/rig"
)

// shape limits an interface to 20 Mbit/s, which the emulated guest can fill, with a
// queue that loses nothing.
func shape(t *testing.T, m *rig.Machine, iface string) {
	m.Run(t, "tc qdisc add dev %s root tbf rate 20mbit burst 8k limit 32m", iface)
	t.Cleanup(func() { m.Run(t, "tc qdisc del dev %s root", iface) })
}

// manyQPs has each of them move a part of 2 MiB at once, and checks the data.
func (x *exchange) manyQPs(op rxe.Op, qps int) {
	const total = 2 << 20
	from, to := x.req, x.resp
	if op == rxe.OpRead {
		from, to = to, from
	}
	var qpns []uint32
	for range qps {
		x.connect(rxe.RC, false)
		qpns = append(qpns, x.req.qpn)
	}
	data, target, size := x.fill(from, total), x.target(0), total/qps
	x.fill(to, total)
	start := time.Now()
	for i, qpn := range qpns {
		remote := rxe.Remote{Addr: target.Addr + uint64(i*size), RKey: target.RKey}
		x.req.send(qpn, workRequest{op: op, offset: i * size, length: size, remote: remote})
	}
	for range qpns {
		if c := x.req.poll(); c.status != rxe.StatusSuccess {
			x.Fatalf("%T completed %+v", x.req.verbsEnd, c)
		}
	}
	took, c := time.Since(start), x.gorxe.dev.Counters()
	x.compare(op.String(), to, data)
	x.Logf("%.1f Mbit/s, and %.3f times the payload crossed", total*8/took.Seconds()/1e6, float64(max(c.BytesSent, c.BytesReceived))/total)
}

func TestManyQPsOnASlowLink(t *testing.T) {
	r := rig.Shared(t)
	shape(t, r.Host, rig.Interface)
	shape(t, r.Wire, "host0")
	for _, op := range []rxe.Op{rxe.OpRead, rxe.OpWrite} {
		for _, qps := range []int{8, 64} {
			bothWays(t, r, fmt.Sprintf("%v on %d QPs", op, qps), func(x *exchange) {
				// The kernel's own WRITEs know no congestion control, and need a timeout as long as their queue.
				if x.req.verbsEnd == verbsEnd(x.gorxe) || op == rxe.OpRead {
					x.timeout = 14
				}
				x.manyQPs(op, qps)
			})
		}
	}
}

// gorxe asks for a long READ in pieces, which must not need more of the responder than the READ does.
func TestOneReadAtATimeNeedsOneResource(t *testing.T) {
	bothWays(t, rig.Shared(t), "with loss", lossy(0.5, func(x *exchange) {
		x.resources = 1
		x.connect(rxe.RC, false)
		for range 4 {
			x.transfer(rxe.OpRead, 1<<20+1)
		}
	}))
}

// The kernel fails a repeated READ if the latest request that names memory is empty.
func TestEmptyWriteBehindARead(t *testing.T) {
	lossy(3, func(x *exchange) {
		x.connect(rxe.RC, false)
		for range 60 {
			read := x.lastID + 1
			x.post(x.req, workRequest{op: rxe.OpRead, length: 8, remote: x.target(0)})
			x.post(x.req, workRequest{op: rxe.OpWrite, remote: x.target(0)})
			x.expect(x.req, read, rxe.StatusSuccess)
			x.expect(x.req, read+1, rxe.StatusSuccess)
		}
	})(newExchange(t, rig.Shared(t)))
}
