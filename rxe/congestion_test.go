package rxe_test

import (
	"bytes"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestOneReadAtATimeNeedsOneResource(t *testing.T) {
	for _, noProbes := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			network, cfg := link.NewNetwork(), rxe.Config{NoProbes: noProbes}
			network.SetLatency(50 * time.Microsecond)
			a, b := newHost(t, network, 1, cfg), newHost(t, network, 2, cfg)
			qa, _ := connect(a, b, rxe.RC, func(attr *rxe.QPAttr) { attr.MaxDestRdAtomic = 1 })
			a.inject("drop rate=1% seed=1")
			for range 10 {
				clear(a.buf)
				a.post(qa, rxe.SendWR{Op: rxe.OpRead, SGL: a.sgl(0, len(a.buf)), Remote: b.mr.Remote(0)})
				if a.expect(0, rxe.StatusSuccess); !bytes.Equal(a.buf, b.buf) {
					t.Fatal("the data differs")
				}
			}
		})
	}
}

// onFastEthernet runs body with two hosts whose window has found the link's rate.
func onFastEthernet(t *testing.T, body func(network *link.Network, a, b *host, bulk rxe.SendWR)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		network := link.NewNetwork()
		network.SetLatency(100 * time.Microsecond)
		network.SetBandwidth(100e6)
		a, b := newHost(t, network, 1, rxe.Config{}), newHost(t, network, 2, rxe.Config{})
		bulk := rxe.SendWR{ID: 1, SGL: a.sgl(0, 256<<10), Remote: b.mr.Remote(0)}
		qa, _ := connect(a, b, rxe.RC)
		a.post(qa, bulk)
		a.expect(1, rxe.StatusSuccess)
		body(network, a, b, bulk)
	})
}

func TestSharedWindowServesEveryQP(t *testing.T) {
	onFastEthernet(t, func(_ *link.Network, a, b *host, bulk rxe.SendWR) {
		for range 20 { // their other ends are gone, and they never give up
			qa, qb := connect(a, b, rxe.RC, func(attr *rxe.QPAttr) { attr.Timeout = 0 })
			check(t, qb.Close())
			a.post(qa, bulk)
		}
		start := time.Now()
		for range 40 {
			qa, _ := connect(a, b, rxe.RC)
			a.post(qa, bulk)
		}
		time.Sleep(300 * time.Millisecond)
		small, _ := connect(a, b, rxe.RC)
		posted := time.Now()
		a.post(small, rxe.SendWR{ID: 2, SGL: a.sgl(0, 4096), Remote: b.mr.Remote(0)})
		if a.expect(2, rxe.StatusSuccess); time.Since(posted) > 10*time.Millisecond {
			t.Errorf("a small message waited %v behind bulk transfers", time.Since(posted))
		}
		for range 40 {
			a.expect(1, rxe.StatusSuccess)
		}
		if took, n := time.Since(start), a.dev.Counters().Retransmits; took > 1100*time.Millisecond || n != 0 {
			t.Errorf("0.9 s of data took %v and %d retransmissions", took, n)
		}
	})
}

func TestQPsThatWaitForADeadPeerFailSoon(t *testing.T) {
	onFastEthernet(t, func(network *link.Network, a, b *host, bulk rxe.SendWR) {
		var qps []*rxe.QP
		for range 300 {
			qa, _ := connect(a, b, rxe.RC)
			qps = append(qps, qa)
		}
		network.Partition(b.wire)
		start := time.Now()
		for _, qp := range qps {
			a.post(qp, bulk)
		}
		for range qps {
			a.expect(1, rxe.StatusRetryExceeded, "8 tries", "no reply")
		}
		if took := time.Since(start); took > 1200*time.Millisecond {
			t.Errorf("the last QP failed after %v", took)
		}
	})
}

func TestWindowAdaptsToALongerRoute(t *testing.T) {
	onFastEthernet(t, func(network *link.Network, a, b *host, bulk rxe.SendWR) {
		qa, _ := connect(a, b, rxe.RC)
		network.SetLatency(20 * time.Millisecond)
		start := time.Now()
		a.post(qa, slices.Repeat([]rxe.SendWR{bulk}, 40)...)
		for range 40 {
			a.expect(1, rxe.StatusSuccess)
		}
		if took := time.Since(start); took > 3*time.Second {
			t.Errorf("0.9 s of data took %v", took)
		}
	})
}
