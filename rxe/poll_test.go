package rxe_test

import (
	"runtime"
	"testing"

	"github.com/gorxe/gorxe/rxe"
)

// Without an offer of the processor, each WRITE would take a whole time slice of polls.
func TestBusyPollingLetsThePeerRun(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	a, b := twoSides()
	defer a.dev.Close()
	defer b.dev.Close()
	qp, _ := connected(a, b, nil)
	const writes, most = 20, 1000
	polls, wc := 0, make([]rxe.WC, 1)
	for range writes {
		check(t, qp.PostSend(rxe.SendWR{Op: rxe.OpWrite, Inline: []byte("hello"), Remote: b.mr.Remote(0)}))
		for must(a.cq.Poll(wc)) == 0 {
			polls++
		}
		check(t, wc[0].Err)
	}
	if polls > writes*most {
		t.Errorf("%d polls for %d WRITEs", polls, writes)
	}
}
