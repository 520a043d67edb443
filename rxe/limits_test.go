package rxe_test

import (
	"net/netip"
	"testing"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/rxe"
)

// These tests go through the table of limits in docs/limits.md, with its numbers.
// The rows that need the device's insides are in capacity_test.go.

func TestDepthLimit(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, _ *host) {
		qp := func(cfg rxe.QPConfig) error {
			cfg.SendCQ, cfg.RecvCQ = a.cq, a.cq
			return second(a.pd.CreateQP(cfg))
		}
		for _, withDepth := range []func(int) error{
			func(n int) error { return second(a.dev.CreateCQ(n)) },
			func(n int) error { return second(a.pd.CreateSRQ(rxe.SRQConfig{Depth: n})) },
			func(n int) error { return qp(rxe.QPConfig{SendDepth: n}) },
			func(n int) error { return qp(rxe.QPConfig{RecvDepth: n}) },
			a.cq.Resize,
			must(a.pd.CreateSRQ(rxe.SRQConfig{})).Resize,
		} {
			check(t, withDepth(1048576))
			wantError(t, withDepth(1048577), rxe.ErrInvalid, "between 1 and 1048576")
			wantError(t, withDepth(-1), rxe.ErrInvalid, "between 1 and 1048576")
		}
	})
}

func TestRequestLimits(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		srq := must(s.pd.CreateSRQ(rxe.SRQConfig{}))
		for _, c := range []struct {
			most  int64
			words string
			post  func(n int64) error
		}{
			{32, "33 entries", func(n int64) error { return s.qp.PostSend(rxe.SendWR{SGL: make([]rxe.SGE, n)}) }},
			{32, "33 entries", func(n int64) error { return s.qp.PostRecv(rxe.RecvWR{SGL: make([]rxe.SGE, n)}) }},
			{32, "33 entries", func(n int64) error { return srq.PostRecv(rxe.RecvWR{SGL: make([]rxe.SGE, n)}) }},
			{512, "513 bytes", func(n int64) error { return s.qp.PostSend(rxe.SendWR{Inline: make([]byte, n)}) }},
			{rxe.MaxMessage, "the message has", func(n int64) error { return s.qp.PostSend(rxe.SendWR{SGL: []rxe.SGE{{Length: uint32(n)}}}) }},
		} {
			check(s.t, c.post(c.most))
			wantError(s.t, c.post(c.most+1), rxe.ErrInvalid, c.words)
		}
	})
}

func TestReadDepthLimit(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		connectWith := func(own, peers int) error {
			qp := a.newQP(rxe.QPConfig{})
			return qp.Connect(t.Context(), must(qp.Endpoint(ipv4Index)), must(b.newQP(rxe.QPConfig{}).Endpoint(ipv4Index)),
				func(attr *rxe.QPAttr) { attr.MaxRdAtomic, attr.MaxDestRdAtomic = own, peers })
		}
		check(t, connectWith(128, 128))
		wantError(t, connectWith(129, 128), rxe.ErrInvalid, "MaxRdAtomic is 129")
		wantError(t, connectWith(128, 129), rxe.ErrInvalid, "MaxDestRdAtomic is 129")
	})
}

func TestMulticastLimits(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, _ *host) {
		group := func(n int) netip.Addr { return netip.AddrFrom4([4]byte{239, 1, byte(n >> 8), byte(n)}) }
		qps := make([]*rxe.QP, 56)
		for i := range qps {
			qps[i] = a.newQP(rxe.QPConfig{Type: rxe.UD})
			check(t, qps[i].AttachMulticast(group(0), 0))
		}
		for n := 1; n < 8192; n++ {
			check(t, qps[n%len(qps)].AttachMulticast(group(n), 0))
		}
		late := a.newQP(rxe.QPConfig{Type: rxe.UD})
		wantError(t, late.AttachMulticast(group(0), 0), rxe.ErrLimit, "56 QPs")
		wantError(t, late.AttachMulticast(group(8192), 0), rxe.ErrLimit, "8192 multicast groups")
		check(t, qps[1].Close())
		check(t, late.AttachMulticast(group(0), 0))
		check(t, late.AttachMulticast(group(8192), 0))
	})
}

func TestGIDTableLimit(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, _ *host) {
		addr := func(n int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, byte(n >> 8), byte(n)}) }
		first, own := len(a.dev.GIDs()), a.wire.Interface().Index
		a.wire.Change(func(m *gidtable.Model) (events []gidtable.Event) {
			for n := first; n <= 1024; n++ {
				events = append(events, m.AddAddr(own, netip.PrefixFrom(addr(n), 32))...)
			}
			return events
		})
		check(t, a.dev.Sync(t.Context()))
		if index := must(a.dev.FindGID(addr(1023))); index != 1023 {
			t.Errorf("the last address that fits is at index %d", index)
		}
		wantError(t, second(a.dev.FindGID(addr(1024))), gidtable.ErrNoGID, "1024 slots")
		wantError(t, second(a.newQP(rxe.QPConfig{}).Endpoint(1024)), rxe.ErrInvalid, "outside 0 to 1023")
	})
}
