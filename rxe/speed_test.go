package rxe_test

import (
	"testing"

	"github.com/gorxe/gorxe/rxe"
)

// transfer returns a function that moves one message between two hosts.
func transfer(tb testing.TB, op rxe.Op, size int) func() {
	tb.Helper()
	a, b := twoSides()
	tb.Cleanup(func() { ok(a.dev.Close()); ok(b.dev.Close()) })
	qa, qb := connected(a, b, nil)
	src, dst := must(a.pd.RegisterMR(make([]byte, size), allAccess)), must(b.pd.RegisterMR(make([]byte, size), allAccess))
	wr := rxe.SendWR{Op: op, SGL: []rxe.SGE{src.SGE(0, size)}, Remote: dst.Remote(0)}
	recv := rxe.RecvWR{SGL: []rxe.SGE{dst.SGE(0, size)}}
	return func() {
		if op == rxe.OpSend {
			ok(qb.PostRecv(recv))
			defer b.wait()
		}
		ok(qa.PostSend(wr))
		ok(a.wait().Err)
	}
}

var dataOps = map[rxe.Op]int{rxe.OpWrite: 256 << 10, rxe.OpRead: 256 << 10, rxe.OpSend: 256 << 10, rxe.OpFetchAdd: 8}

func BenchmarkTransfer(b *testing.B) {
	for op, size := range dataOps {
		b.Run(op.String(), func(b *testing.B) {
			move := transfer(b, op, size)
			b.SetBytes(int64(size))
			b.ReportAllocs()
			for b.Loop() {
				move()
			}
		})
	}
}
