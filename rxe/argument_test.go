package rxe_test

import (
	"math"
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// objects is one of each thing that a call can take as an argument.
type objects struct {
	pd  *rxe.PD
	cq  *rxe.CQ
	srq *rxe.SRQ
	qp  *rxe.QP
	mr  *rxe.MR
	mw  *rxe.MW
	ah  *rxe.AH
}

func TestObjectsThatAreNotTheDevicesAreRefused(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		rc, peer := connect(a, b, rxe.RC)
		ud, mw := a.qpIn(rxe.UD, rxe.StateRTS), must(a.pd.AllocMW(rxe.MWType1))
		for words, o := range map[string]objects{
			"needs":      {},
			"zero value": {new(rxe.PD), new(rxe.CQ), new(rxe.SRQ), new(rxe.QP), new(rxe.MR), new(rxe.MW), new(rxe.AH)},
			"another device": {
				b.pd, b.cq, must(b.pd.CreateSRQ(rxe.SRQConfig{})), peer, must(b.pd.AllocMR()), must(b.pd.AllocMW(rxe.MWType1)),
				b.datagramTo(0, addr4(1), 0, 0).AH,
			},
		} {
			errs := []error{
				second(a.pd.CreateQP(rxe.QPConfig{SendCQ: o.cq, RecvCQ: a.cq})),
				second(a.pd.CreateQP(rxe.QPConfig{SendCQ: a.cq, RecvCQ: o.cq})),
				rc.PostSend(rxe.SendWR{Op: rxe.OpBindMW, Bind: &rxe.Binding{MW: o.mw}}),
				rc.PostSend(rxe.SendWR{Op: rxe.OpBindMW, Bind: &rxe.Binding{MW: o.mw, MR: a.mr, Length: 1}}),
				rc.PostSend(rxe.SendWR{Op: rxe.OpBindMW, Bind: &rxe.Binding{MW: mw, MR: o.mr, Length: 1}}),
				rc.PostSend(rxe.SendWR{Op: rxe.OpRegisterMR, Register: &rxe.Registration{MR: o.mr}}),
				ud.PostSend(rxe.SendWR{Op: rxe.OpSend, AH: o.ah}),
			}
			if o.pd != nil { // here nil means none
				errs = append(errs, a.mr.Reregister(rxe.MRChange{PD: o.pd}), second(a.pd.CreateQP(rxe.QPConfig{SendCQ: a.cq, RecvCQ: a.cq, SRQ: o.srq})))
			}
			for _, err := range errs {
				wantError(t, err, rxe.ErrInvalid, words)
			}
		}
		a.expectNothing()
		expectState(t, rc, rxe.StateRTS)
	})
}

func TestGIDRefOfAnotherDeviceIsRefused(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		m := move{rxe.StateInit, rxe.StateRTR}
		attr := goodAttr(m)
		attr.AH.GIDRef = must(b.dev.HoldGID(ipv4Index))
		wantError(t, second(a.pd.CreateAH(t.Context(), attr.AH)), rxe.ErrInvalid, "another device")
		wantError(t, a.qpIn(rxe.RC, m.from).Modify(t.Context(), attr, rules(rxe.RC)[m][0]|rxe.AttrState), rxe.ErrInvalid, "another device")
		wantError(t, second(a.pd.CreateAH(t.Context(), rxe.AHAttr{Dest: addr4(2), GIDRef: new(gidtable.Ref)})), rxe.ErrInvalid, "HoldGID")
		if own, other := a.dev.GIDs()[ipv4Index].Refs, b.dev.GIDs()[ipv4Index].Refs; own != 0 || other != 1 {
			t.Errorf("the entries have %d and %d references, want 0 and 1", own, other)
		}
	})
}

func TestReleasedGIDRefStillGetsItsEntryHeld(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, _ *host) {
		ref := must(a.dev.HoldGID(ipv4Index))
		ref.Release()
		ah := must(a.pd.CreateAH(t.Context(), rxe.AHAttr{Dest: addr4(2), GIDRef: ref}))
		if refs := a.dev.GIDs()[ipv4Index].Refs; refs != 1 || ah.Attr().GIDIndex != ipv4Index {
			t.Errorf("the AH is %+v, and its entry has %d references", ah.Attr(), refs)
		}
	})
}

func TestBadArguments(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		ctx, rc, ud, far := t.Context(), a.newQP(rxe.QPConfig{}), a.qpIn(rxe.UD, rxe.StateRTS), b.newQP(rxe.QPConfig{})
		local, peer := must(rc.Endpoint(ipv4Index)), must(far.Endpoint(ipv4Index))
		grh := (&roce.Header{Src: addr4(2), Dst: addr4(1)}).AppendGRH(nil, 32)
		otherPD, closed, wide := a.datagramTo(0, addr4(2), 9, 0), a.datagramTo(0, addr4(2), 9, 0), a.datagramTo(0, addr4(2), 1<<24, 0)
		otherPD.AH = must(must(a.dev.AllocPD()).CreateAH(ctx, otherPD.AH.Attr()))
		check(t, closed.AH.Close())
		for words, err := range map[string]error{
			"needs a link":              second(rxe.New(nil, rxe.Config{})),
			"needs a Memory":            second(a.pd.RegisterMemory(nil, 0, 8, 0)),
			"end of the address space":  second(a.pd.RegisterMemory(endless{}, math.MaxUint64, 2, 0)),
			"unknown access flags":      second(a.pd.RegisterMR(nil, 1<<20)),
			"not Reregister":            must(a.pd.AllocMR()).Reregister(rxe.MRChange{}),
			"window type is 3":          second(a.pd.AllocMW(3)),
			"a Handler or a Sink, not":  second(a.dev.CreateCQEx(rxe.CQConfig{Handler: func(rxe.WC) {}, Sink: new(outside)})),
			"needs room":                second(a.cq.Wait(ctx, nil)),
			"Type is 5":                 second(a.pd.CreateQP(rxe.QPConfig{Type: 5, SendCQ: a.cq, RecvCQ: a.cq})),
			"an SRQ or a RecvSource":    second(a.pd.CreateQP(rxe.QPConfig{SendCQ: a.cq, RecvCQ: a.cq, SRQ: new(rxe.SRQ), RecvSource: new(outside)})),
			"different PDs":             ud.PostSend(otherPD),
			"the AH is closed":          ud.PostSend(closed),
			"more than 24 bits":         ud.PostSend(wide),
			"use Activate":              ud.Connect(ctx, local, peer),
			"use Connect":               rc.Activate(1),
			"adjust is nil":             rc.Connect(ctx, local, peer, nil),
			"the QP's own comes first":  rc.Connect(ctx, must(ud.Endpoint(ipv4Index)), local),
			"is not an address of":      rc.Connect(ctx, peer, local),
			"must be the QP's own":      rc.Connect(ctx, rxe.Endpoint{GID: peer.GID, QPN: local.QPN}, local),
			"needs a destination":       second(a.dev.Resolve(ctx, netip.Addr{}, netip.Addr{})),
			"needs a received datagram": second(a.dev.ReplyAttr(rxe.WC{Flags: rxe.WCGRH}, nil)),
			"another device":            second(a.dev.ReplyAttr(rxe.WC{Flags: rxe.WCGRH, QP: far}, grh)),
		} {
			wantError(t, err, rxe.ErrInvalid, words)
		}
		wantError(t, second(a.dev.Resolve(ctx, addr4(9), netip.IPv6Loopback())), gidtable.ErrNoGID)
	})
}

func TestCloseEndsAResolution(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, _ *host) {
		results := make(chan error, 2)
		go func() { results <- second(a.dev.Resolve(t.Context(), netip.Addr{}, addr4(99))) }()
		go func() {
			results <- second(a.pd.CreateAH(t.Context(), rxe.AHAttr{Dest: addr4(99), GIDIndex: ipv4Index}))
		}()
		synctest.Wait()
		check(t, a.dev.Close())
		wantError(t, <-results, rxe.ErrClosed)
		wantError(t, <-results, rxe.ErrClosed)
	})
}

// endless is memory of any size that reads as whatever the buffer held.
type endless struct{}

func (endless) ReadAt(p []byte, _ int64) (int, error)  { return len(p), nil }
func (endless) WriteAt(p []byte, _ int64) (int, error) { return len(p), nil }
