package rxe_test

import (
	"bytes"
	"io"
	"testing"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// tryWrite writes a byte to b over a new connection, or over qa if that is given,
// and checks the outcome and, if it fails, the words of b's explanation.
func tryWrite(a, b *host, qa *rxe.QP, to rxe.Remote, words string) {
	a.t.Helper()
	if qa == nil {
		qa, _ = connect(a, b, rxe.RC)
	}
	a.post(qa, rxe.SendWR{ID: 99, Inline: []byte{0xee}, Remote: to})
	if words == "" {
		a.expect(99, rxe.StatusSuccess)
		return
	}
	a.expect(99, rxe.StatusRemoteAccess)
	wantError(a.t, b.expectEvents(rxe.EventQPAccessError)[0].Err, nil, words)
}

func (h *host) bind(qp *rxe.QP, mw *rxe.MW, offset int, length uint64, access rxe.Access) rxe.Remote {
	h.t.Helper()
	b := rxe.Binding{MW: mw, MR: h.mr, Addr: h.mr.Remote(offset).Addr, Length: length, Access: access, Key: rxe.NextKey(mw.Key())}
	h.post(qp, rxe.SendWR{ID: 50, Op: rxe.OpBindMW, Bind: &b})
	if wc := h.expect(50, rxe.StatusSuccess); wc.Op != rxe.WCBindMW || mw.Key() != b.Key {
		h.t.Fatalf("completion is %v, and the key %#x", wc.Op, mw.Key())
	}
	return rxe.Remote{Addr: b.Addr, RKey: b.Key}
}

func TestWindowType1(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		_, qb := connect(a, b, rxe.RC)
		mw := must(b.pd.AllocMW(rxe.MWType1))
		tryWrite(a, b, nil, rxe.Remote{Addr: b.mr.Addr(), RKey: mw.Key()}, "yet to be bound")
		old := b.bind(qb, mw, 100, 10, rxe.AccessRemoteWrite)
		if tryWrite(a, b, nil, old, ""); b.buf[100] != 0xee {
			t.Error("the write missed the window")
		}
		tryWrite(a, b, nil, rxe.Remote{Addr: old.Addr + 10, RKey: old.RKey}, "outside")
		wantError(t, b.mr.Close(), rxe.ErrBusy, "windows are bound")
		wantError(t, b.mr.Reregister(rxe.MRChange{}), rxe.ErrBusy)

		tryWrite(a, b, nil, b.bind(qb, mw, 100, 10, rxe.AccessRemoteRead), "not RemoteWrite")
		tryWrite(a, b, nil, old, "not registered")
		tryWrite(a, b, nil, b.bind(qb, mw, 100, 0, rxe.AccessRemoteWrite), "yet to be bound")
		b.post(qb, rxe.SendWR{ID: 1, Op: rxe.OpLocalInvalidate, InvalidateKey: mw.Key()})
		b.expect(1, rxe.StatusLocalQPOperation, "only type 2")
		check(t, b.mr.Close())
	})
}

func TestWindowType2(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		qa, qb := connect(a, b, rxe.RC)
		mw := must(b.pd.AllocMW(rxe.MWType2))
		to := b.bind(qb, mw, 100, 10, rxe.AccessRemoteWrite|rxe.AccessZeroBased)
		to.Addr = 9
		if tryWrite(a, b, qa, to, ""); b.buf[109] != 0xee {
			t.Error("the write missed the window")
		}
		tryWrite(a, b, nil, to, "is a window that QP")

		b.postRecv(qb, 1, 0, 512)
		a.post(qa, rxe.SendWR{ID: 2, Op: rxe.OpSendInvalidate, InvalidateKey: to.RKey})
		a.expect(2, rxe.StatusSuccess)
		if wc := b.expect(1, rxe.StatusSuccess); wc.Flags != rxe.WCWithInvalidate || wc.InvalidatedKey != to.RKey {
			t.Errorf("completion is %+v", wc)
		}

		to = b.bind(qb, mw, 200, 1, rxe.AccessRemoteWrite)
		tryWrite(a, b, qa, to, "")
		b.post(qb, rxe.SendWR{ID: 3, Op: rxe.OpLocalInvalidate, InvalidateKey: to.RKey})
		b.expect(3, rxe.StatusSuccess)
		tryWrite(a, b, qa, to, "was invalidated")
	})
}

func TestBindTakesOnlyTheKeysLowByte(t *testing.T) {
	for _, kind := range []rxe.MWType{rxe.MWType1, rxe.MWType2} {
		twoHosts(t, func(t *testing.T, a, b *host) {
			qa, qb := connect(a, b, rxe.RC)
			mw := must(b.pd.AllocMW(kind))
			want := rxe.NextKey(mw.Key())
			b.post(qb, rxe.SendWR{ID: 1, Op: rxe.OpBindMW, Bind: &rxe.Binding{
				MW: mw, MR: b.mr, Addr: b.mr.Addr(), Length: 8, Access: rxe.AccessRemoteWrite, Key: want ^ 0xffffff00,
			}})
			if b.expect(1, rxe.StatusSuccess); mw.Key() != want {
				t.Fatalf("the key is %#x, want %#x", mw.Key(), want)
			}
			tryWrite(a, b, qa, rxe.Remote{Addr: b.mr.Addr(), RKey: want}, "")
		})
	}
}

func TestOnlyItsOwnConnectionInvalidatesAWindow(t *testing.T) {
	twoHosts(t, func(_ *testing.T, a, b *host) {
		qa, qb := connect(a, b, rxe.RC)
		to := b.bind(qb, must(b.pd.AllocMW(rxe.MWType2)), 0, 8, rxe.AccessRemoteWrite)

		_, local := connect(a, b, rxe.RC)
		b.post(local, rxe.SendWR{ID: 1, Op: rxe.OpLocalInvalidate, InvalidateKey: to.RKey})
		b.expect(1, rxe.StatusLocalQPOperation, "is a window that QP")
		tryWrite(a, b, qa, to, "")

		stranger, strangersPeer := connect(a, b, rxe.RC)
		b.postRecv(strangersPeer, 2, 0, 8)
		a.post(stranger, rxe.SendWR{ID: 3, Op: rxe.OpSendInvalidate, InvalidateKey: to.RKey})
		a.expect(3, rxe.StatusRemoteAccess, "cannot invalidate key")
		b.expect(2, rxe.StatusLocalAccess, "is a window that QP")
		tryWrite(a, b, qa, to, "")
	})
}

func TestBadBinds(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		other := must(b.dev.AllocPD())
		use := func(pd *rxe.PD, access rxe.Access) func(*rxe.Binding) {
			return func(x *rxe.Binding) { x.MR = must(pd.RegisterMR(b.buf, access)); x.Addr = x.MR.Addr() }
		}
		for words, spoil := range map[string]func(*rxe.Binding){
			"lacks AccessBindMW":    use(b.pd, rxe.AccessLocalWrite),
			"with AccessLocalWrite": use(b.pd, rxe.AccessBindMW),
			"the MR and the QP":     use(other, allAccess),
			"the MW and the QP":     func(x *rxe.Binding) { x.MW = must(other.AllocMW(rxe.MWType2)) },
			"outside the MR":        func(x *rxe.Binding) { x.Addr-- },
			"cannot be empty":       func(x *rxe.Binding) { x.Length = 0 },
			"a zero-based MR":       use(b.pd, allAccess|rxe.AccessZeroBased),
			"unknown access flags":  func(x *rxe.Binding) { x.Access |= 1 << 12 },
			"the MW is closed":      func(x *rxe.Binding) { check(t, x.MW.Close()) },
			"invalidate it first":   func(x *rxe.Binding) { qb, _ := connect(b, a, rxe.RC); b.bind(qb, x.MW, 0, 1, 0) },
			"cannot be zero-based": func(x *rxe.Binding) {
				x.MW, x.Access = must(b.pd.AllocMW(rxe.MWType1)), rxe.AccessZeroBased
				x.Key = x.MW.Key()
			},
		} {
			_, qb := connect(a, b, rxe.RC)
			mw := must(b.pd.AllocMW(rxe.MWType2))
			x := rxe.Binding{MW: mw, MR: b.mr, Addr: b.mr.Addr(), Length: 8, Access: rxe.AccessRemoteWrite, Key: mw.Key()}
			spoil(&x)
			b.post(qb, rxe.SendWR{ID: 1, Op: rxe.OpBindMW, Bind: &x})
			b.expect(1, rxe.StatusBindFailed, words)
		}
	})
}

func TestWindowKeyIsNoLocalKey(t *testing.T) {
	twoHosts(t, func(_ *testing.T, a, b *host) {
		qa, _ := connect(a, b, rxe.RC)
		w := a.bind(qa, must(a.pd.AllocMW(rxe.MWType1)), 0, 8, rxe.AccessRemote)
		a.post(qa, rxe.SendWR{ID: 1, SGL: []rxe.SGE{{Addr: w.Addr, Length: 8, LKey: w.RKey}}, Remote: b.mr.Remote(0)})
		a.expect(1, rxe.StatusLocalProtection)
	})
}

func TestFastRegistration(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		qa, qb := connect(a, b, rxe.RC)
		mr, buf := must(b.pd.AllocMR()), []byte{1, 2, 3}
		r := rxe.Registration{MR: mr, Buf: buf, Addr: 0x5000, Access: allAccess, Key: rxe.NextKey(mr.Key())}
		// The invalidation has to wait for the WRITE that reads the region.
		b.post(qb,
			rxe.SendWR{ID: 1, Op: rxe.OpRegisterMR, Register: &r},
			rxe.SendWR{ID: 2, SGL: []rxe.SGE{{Addr: 0x5000, Length: 3, LKey: r.Key}}, Remote: a.mr.Remote(0)},
			rxe.SendWR{ID: 3, Op: rxe.OpLocalInvalidate, InvalidateKey: r.Key})
		for id := range uint64(3) {
			b.expect(id+1, rxe.StatusSuccess)
		}
		if !bytes.Equal(a.buf[:3], buf) {
			t.Errorf("wrote % x", a.buf[:3])
		}
		tryWrite(a, b, nil, rxe.Remote{Addr: 0x5000, RKey: r.Key}, "was invalidated")

		r.Key = rxe.NextKey(r.Key)
		b.post(qb, rxe.SendWR{ID: 4, Op: rxe.OpRegisterMR, Register: &r})
		b.expect(4, rxe.StatusSuccess)
		if tryWrite(a, b, qa, mr.Remote(2), ""); buf[2] != 0xee {
			t.Error("the write missed the region")
		}
		b.post(qb, rxe.SendWR{ID: 5, Op: rxe.OpRegisterMR, Register: &r})
		b.expect(5, rxe.StatusLocalQPOperation, "invalidate it first")
	})
}

func TestLocalInvalidateWaitsForRetransmissions(t *testing.T) {
	twoHosts(t, func(_ *testing.T, a, b *host) {
		qa, _ := connect(a, b, rxe.RC)
		mr := must(a.pd.AllocMR())
		r := rxe.Registration{MR: mr, Buf: a.buf, Key: mr.Key()}
		a.inject("drop dir=out count=1")
		a.post(qa,
			rxe.SendWR{Op: rxe.OpRegisterMR, Register: &r, Flags: rxe.SendUnsignaled},
			rxe.SendWR{ID: 1, SGL: []rxe.SGE{{Length: 8, LKey: r.Key}}, Remote: b.mr.Remote(0)},
			rxe.SendWR{ID: 2, Op: rxe.OpLocalInvalidate, InvalidateKey: r.Key})
		a.expect(1, rxe.StatusSuccess)
		a.expect(2, rxe.StatusSuccess)
	})
}

func TestReregister(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		buf, readOnly, bad := make([]byte, 4), rxe.AccessRemoteRead, rxe.AccessRemoteWrite
		check(t, b.mr.Reregister(rxe.MRChange{Buf: buf}))
		wantError(t, b.mr.Reregister(rxe.MRChange{Buf: b.buf, Access: &bad}), rxe.ErrInvalid, "needs AccessLocalWrite")
		if tryWrite(a, b, nil, b.mr.Remote(3), ""); buf[3] != 0xee || b.mr.Len() != 4 {
			t.Error("the write missed the new memory")
		}
		check(t, b.mr.Reregister(rxe.MRChange{Access: &readOnly}))
		tryWrite(a, b, nil, b.mr.Remote(0), "not RemoteWrite")
		other := must(b.dev.AllocPD())
		check(t, b.mr.Reregister(rxe.MRChange{PD: other}))
		tryWrite(a, b, nil, b.mr.Remote(0), "another PD")
		wantError(t, other.Close(), rxe.ErrBusy, "1 MR")
	})
}

func TestReadNeedsLocalWrite(t *testing.T) {
	twoHosts(t, func(_ *testing.T, a, b *host) {
		qa, _ := connect(a, b, rxe.RC)
		a.post(qa, rxe.SendWR{ID: 1, Op: rxe.OpRead, SGL: []rxe.SGE{must(a.pd.RegisterMR(a.buf, 0)).SGE(0, 8)}, Remote: b.mr.Remote(0)})
		a.expect(1, rxe.StatusLocalProtection, "not LocalWrite")
	})
}

func TestMRReadAtAndWriteAt(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, _ *host) {
		mr, p := must(a.pd.RegisterMR(make([]byte, 4), 0)), make([]byte, 3)
		must(mr.WriteAt([]byte{7, 8}, 2))
		if n, err := mr.ReadAt(p, 2); n != 2 || err != io.EOF || p[1] != 8 { //nolint:errorlint // io.ReaderAt's contract
			t.Errorf("ReadAt = %d, %v and % x", n, err, p)
		}
		_, err := mr.WriteAt(p, 2)
		wantError(t, err, rxe.ErrInvalid, "outside")
		check(t, mr.Close())
		_, err = mr.ReadAt(p, 0)
		wantError(t, err, rxe.ErrClosed)
	})
}

func TestForeignMemoryIsCopiedInLargePieces(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		qa, _ := connect(a, b, rxe.RC)
		from, to := &foreignMemory{data: a.buf}, &foreignMemory{data: b.buf}
		src, dst := must(a.pd.RegisterMemory(from, 0, 1<<20, allAccess)), must(b.pd.RegisterMemory(to, 0, 1<<20, allAccess))
		a.post(qa, rxe.SendWR{ID: 1, SGL: []rxe.SGE{src.SGE(0, 1<<20)}, Remote: dst.Remote(0)})
		a.expect(1, rxe.StatusSuccess)
		if !bytes.Equal(a.buf, b.buf) || from.reads > 64 || to.writes > 64 {
			t.Errorf("1024 packets took %d reads and %d writes; equal: %v", from.reads, to.writes, bytes.Equal(a.buf, b.buf))
		}
	})
}

func TestForeignMemoryThatHasGone(t *testing.T) {
	for _, c := range []struct {
		op     rxe.Op
		remote bool
		status rxe.Status
	}{
		{rxe.OpWrite, false, rxe.StatusLocalProtection}, {rxe.OpRead, false, rxe.StatusLocalProtection},
		{rxe.OpWrite, true, rxe.StatusRemoteAccess}, {rxe.OpRead, true, rxe.StatusRemoteAccess},
		{rxe.OpSend, true, rxe.StatusRemoteOperation},
	} {
		for _, length := range []int{3000, 1 << 20} {
			twoHosts(t, func(_ *testing.T, a, b *host) {
				h := map[bool]*host{false: a, true: b}[c.remote]
				h.mr = must(h.pd.RegisterMemory(&foreignMemory{data: h.buf[:2000]}, 0, 1<<20, allAccess))
				qa, qb := connect(a, b, rxe.RC)
				b.postRecv(qb, 2, 0, length)
				a.post(qa, rxe.SendWR{ID: 1, Op: c.op, SGL: a.sgl(0, length), Remote: b.mr.Remote(0)})
				a.expect(1, c.status)
			})
		}
	}
}

func TestKeyOfAnotherPDCannotBeInvalidated(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		foreign := must(must(s.dev.AllocPD()).AllocMR())
		s.postRecv(s.qp, 1, 0, 8)
		send := data(roce.SendOnlyInvalidate, 0, 8)
		send.RKey = foreign.Key()
		s.send(send)
		s.expectWire("NAK 0x62 0")
		s.expect(1, rxe.StatusLocalAccess, "another PD")
	})
}

func TestBadInvalidations(t *testing.T) {
	twoHosts(t, func(_ *testing.T, a, b *host) {
		owner, _ := connect(a, b, rxe.RC)
		a.mr = must(a.pd.AllocMR())
		r := rxe.Registration{MR: a.mr, Buf: a.buf, Access: allAccess, Key: rxe.NextKey(a.mr.Key())}
		a.post(owner, rxe.SendWR{Op: rxe.OpRegisterMR, Register: &r, Flags: rxe.SendUnsignaled})
		a.bind(owner, must(a.pd.AllocMW(rxe.MWType1)), 0, 8, rxe.AccessRemoteRead)
		for key, words := range map[uint32]string{
			0:                                     "it is not registered",
			rxe.NextKey(r.Key):                    "it is not registered",
			r.Key:                                 "windows are bound to it",
			must(a.pd.AllocMW(rxe.MWType2)).Key(): "the window is not bound",
		} {
			qp, _ := connect(a, b, rxe.RC)
			a.post(qp, rxe.SendWR{ID: 1, Op: rxe.OpLocalInvalidate, InvalidateKey: key})
			a.expect(1, rxe.StatusLocalQPOperation, words)
		}
		tryWrite(b, a, nil, a.mr.Remote(0), "")
	})
}

func TestFastRegistrationNeedsItsOwnKindOfMR(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		s.post(s.qp, rxe.SendWR{ID: 1, Op: rxe.OpRegisterMR, Register: &rxe.Registration{MR: s.mr, Key: s.mr.Key()}})
		if s.expect(1, rxe.StatusLocalQPOperation, "an MR from AllocMR"); s.mr.Len() != len(s.buf) {
			s.t.Errorf("the region now has %d bytes", s.mr.Len())
		}
	})
}
