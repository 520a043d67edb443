package rxe_test

import (
	"io"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

func TestClosedObjectsGiveErrors(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		qp, _ := connect(a, b, rxe.RC)
		srq, mw := must(a.pd.CreateSRQ(rxe.SRQConfig{})), must(a.pd.AllocMW(rxe.MWType1))
		ah := a.datagramTo(0, addr4(2), 0, 0).AH
		a.bind(qp, mw, 0, 8, 0)
		wantError(t, a.pd.Close(), rxe.ErrBusy, "1 QP, 1 AH, 1 MW, 1 MR, 1 SRQ")
		wantError(t, a.cq.Close(), rxe.ErrBusy, "1 QP")
		_, err := b.pd.CreateQP(rxe.QPConfig{SendCQ: a.cq, RecvCQ: a.cq})
		wantError(t, err, rxe.ErrInvalid, "another device")

		var leaks []trace.Kind
		a.dev.Tracer().Attach(trace.RecorderFunc(func(e trace.Event) {
			if e.Name == trace.ObjectLeak {
				leaks = append(leaks, e.Object.Kind)
			}
		}))
		waited := make(chan error, 2)
		go func() { waited <- second(a.cq.Wait(t.Context(), make([]rxe.WC, 1))) }()
		go func() { waited <- second(a.events.Get(t.Context())) }()
		a.post(qp, rxe.SendWR{Op: rxe.OpSend}) // waits for ever for a receive
		synctest.Wait()
		for _, c := range []io.Closer{a.dev, a.dev, qp, srq, mw, ah, a.mr, a.cq, a.pd, a.events} {
			check(t, c.Close())
		}
		if want := []trace.Kind{"QP", "AH", "MW", "MR", "SRQ", "CQ", "PD"}; !slices.Equal(leaks, want) {
			t.Errorf("left open: %v, want %v", leaks, want)
		}
		for _, err := range []error{
			<-waited, <-waited, qp.PostSend(), qp.PostRecv(), qp.Drain(t.Context()), second(qp.Query()),
			qp.Modify(t.Context(), rxe.QPAttr{}, rxe.AttrState), qp.DetachMulticast(addr4(1)),
			second(qp.Endpoint(0)), second(a.dev.Resolve(t.Context(), netip.Addr{}, addr4(2))), second(a.pd.CreateAH(t.Context(), ah.Attr())),
			srq.PostRecv(), srq.Arm(0), srq.Resize(1), second(srq.Query()), a.cq.Arm(false), a.cq.Resize(1),
			a.mr.Reregister(rxe.MRChange{}), a.dev.Sync(t.Context()), second(a.dev.AllocPD()), second(a.dev.CreateCQ(1)),
			second(a.pd.RegisterMR(nil, 0)), second(a.pd.AllocMR()), second(a.pd.AllocMW(1)), second(a.dev.NewEventQueue().Get(t.Context())),
			second(a.pd.CreateSRQ(rxe.SRQConfig{})), second(a.pd.CreateQP(rxe.QPConfig{SendCQ: a.cq, RecvCQ: a.cq})),
		} {
			wantError(t, err, rxe.ErrClosed)
		}
	})
}

func TestCloseUnderTraffic(t *testing.T) {
	for round := range 20 {
		twoHosts(t, func(t *testing.T, a, b *host) {
			qa, qb := connect(a, b, rxe.RC)
			var wg sync.WaitGroup
			wg.Go(func() {
				for range 50 {
					_ = qa.PostSend(rxe.SendWR{Op: rxe.OpRead, SGL: a.sgl(0, 9000), Remote: b.mr.Remote(0)})
				}
			})
			closers := []io.Closer{a.dev, b.dev, qa, qb, a.mr, b.mr}
			for i := range 3 {
				wg.Go(func() {
					if err := closers[(round+i*round/6)%6].Close(); err != nil {
						t.Error(err)
					}
				})
			}
			wg.Wait()
		})
	}
}

func TestQPNumbers(t *testing.T) {
	for lowest, want := range map[bool]uint32{false: 19, true: 17} {
		synctest.Test(t, func(t *testing.T) {
			h := newHost(t, link.NewNetwork(), 1, rxe.Config{LowestQPN: lowest})
			first := h.newQP(rxe.QPConfig{})
			h.newQP(rxe.QPConfig{})
			check(t, first.Close())
			if got, gsi := h.newQP(rxe.QPConfig{}).Num(), h.newQP(rxe.QPConfig{Type: rxe.GSI}).Num(); first.Num() != 17 || got != want || gsi != 1 {
				t.Errorf("the numbers are %d, %d and %d", first.Num(), got, gsi)
			}
			wantError(t, second(h.pd.CreateQP(rxe.QPConfig{Type: rxe.GSI, SendCQ: h.cq, RecvCQ: h.cq})), rxe.ErrBusy)
		})
	}
}

func TestLowestQPNFillsGapsFromBelow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHost(t, link.NewNetwork(), 1, rxe.Config{LowestQPN: true})
		var qps []*rxe.QP
		for range 6 {
			qps = append(qps, h.newQP(rxe.QPConfig{}))
		}
		for _, i := range []int{3, 1, 4} {
			check(t, qps[i].Close())
		}
		for _, want := range []uint32{18, 20, 21, 23} {
			if got := h.newQP(rxe.QPConfig{}).Num(); got != want {
				t.Errorf("got QP %d, want %d", got, want)
			}
		}
	})
}

func TestGUIDComesFromTheMAC(t *testing.T) {
	wire := link.NewLoopback(gidtable.Interface{Index: 1, Name: "eth0", MAC: roce.MAC{2, 0, 0, 0, 1, 1}, MTU: 1500, Up: true, Carrier: true})
	dev := must(rxe.New(wire, rxe.Config{}))
	defer dev.Close()
	if dev.GUID() != 0x000000fffe000101 {
		t.Errorf("the GUID is %#016x", dev.GUID())
	}
}

func TestParseQuirks(t *testing.T) {
	q := must(rxe.ParseQuirks(" Stuck-Cursor, flush-on-link-down"))
	if q != rxe.QuirkStuckCursor|rxe.QuirkFlushOnLinkDown || must(rxe.ParseQuirks(q.String())) != q {
		t.Errorf("parsed %v", q)
	}
	wantError(t, second(rxe.ParseQuirks("stuck")), rxe.ErrInvalid, `"stuck"`, "keep-destroyed-qp")
}

func TestQPsOfOneDeviceReachEachOther(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, _ *host) {
		for index := range 3 {
			q1, q2 := a.newQP(rxe.QPConfig{}), a.newQP(rxe.QPConfig{})
			join(t, q1, q2, index)
			a.post(q1, rxe.SendWR{ID: 1, SGL: a.sgl(0, 5000), Remote: a.mr.Remote(8000)})
			a.expect(1, rxe.StatusSuccess)
		}
		for loopback, want := range map[string]netip.Addr{"127.0.0.1": addr4(1), "::1": a.dev.GIDs()[0].GID} {
			if attr := must(a.dev.Resolve(t.Context(), netip.Addr{}, netip.MustParseAddr(loopback))); attr.Dest != want {
				t.Errorf("%s resolves to %v", loopback, attr.Dest)
			}
		}
	})
}

func TestVLANUpper(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		index := 0
		for i, h := range []*host{a, b} {
			addr := netip.AddrFrom4([4]byte{198, 51, 100, byte(i + 1)})
			h.wire.AddVLAN(100, netip.PrefixFrom(addr, 24))
			check(t, h.dev.Sync(t.Context()))
			index = must(h.dev.FindGID(addr))
		}
		tags := make(chan uint16, 2)
		b.tap.Attach(func(r link.Record) { tags <- r.Packet.Header.VLAN })
		qa, qb := a.newQP(rxe.QPConfig{}), b.newQP(rxe.QPConfig{})
		join(t, qa, qb, index)
		a.post(qa, rxe.SendWR{ID: 1})
		if a.expect(1, rxe.StatusSuccess); [2]uint16{<-tags, <-tags} != [2]uint16{100, 100} {
			t.Error("a packet lacks the tag")
		}
	})
}
