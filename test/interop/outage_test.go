//go:build interop && linux

package interop

import (
	"strings"
	"testing"

	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/test/rig"
)

// postWrites posts WRITEs that together fill the start of the responder's buffer,
// and returns the first one's ID.
func (x *exchange) postWrites(count, size int) uint64 {
	first, remote := x.lastID+1, x.target(0)
	for i := range count {
		x.post(x.req, workRequest{op: rxe.OpWrite, offset: i * size, length: size, remote: remote})
		remote.Addr += uint64(size)
	}
	return first
}

// The cable is pulled in the middle of a message, for longer than the retries last.
func TestLinkPulled(t *testing.T) {
	const writes, size = 8, 64 << 10
	r := rig.Shared(t)
	bothWays(t, r, "RC", func(x *exchange) {
		x.timeout, x.retry = 17, 5 // to kernel rxe, a count of 7 means for ever
		x.connect(rxe.RC, false)
		x.transfer(rxe.OpWrite, 5)
		x.req.recv(x.req.qpn, 0, bufferSize-8, 8)
		stall := r.Drop(x, "@th,136,24 100-1000") // from the middle of the second WRITE on
		first := x.postWrites(writes, size)
		x.expect(x.req, first, rxe.StatusSuccess)
		r.SetCarrier(x, false)
		stall.Remove(x)

		want := map[uint64]rxe.Status{0: rxe.StatusFlushed, first + 1: rxe.StatusRetryExceeded}
		for id := first + 2; id <= x.lastID; id++ {
			want[id] = rxe.StatusFlushed
		}
		for len(want) > 0 {
			c := x.req.poll()
			if status, ok := want[c.id]; !ok || c.status != status {
				x.Fatalf("got %+v, want one of %v", c, want)
			}
			if delete(want, c.id); c.cause != nil && !strings.Contains(c.cause.Error(), "no carrier") {
				x.Errorf("the cause does not name the carrier: %v", c.cause)
			}
		}

		r.SetCarrier(x, true)
		orFatal(x, x.gorxe.dev.Sync(x.Context()))
		x.do(workRequest{op: rxe.OpSend}, rxe.StatusFlushed)
		x.connect(rxe.RC, false)
		x.transfer(rxe.OpWrite, size)
		x.transfer(rxe.OpRead, size)
	})
}
