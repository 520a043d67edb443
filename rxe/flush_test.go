package rxe_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

const flushAccess = allAccess | rxe.AccessFlushGlobal | rxe.AccessFlushPersistent

// disk is a PersistentMemory that knows what a loss of power would leave.
type disk struct {
	foreignMemory
	persisted []byte
	syncs     int
	failure   error // of the next Sync
}

func newDisk(size int) *disk { return &disk{foreignMemory: foreignMemory{data: make([]byte, size)}} }

func (d *disk) Sync() (err error) {
	d.syncs++
	if err, d.failure = d.failure, nil; err == nil {
		d.persisted = slices.Clone(d.data)
	}
	return err
}

func flushOf(id uint64, to rxe.Remote, f rxe.Flush) rxe.SendWR {
	return rxe.SendWR{ID: id, Op: rxe.OpFlush, Remote: to, Flush: f}
}

func TestFlushOnTheWire(t *testing.T) {
	scripted(t, rxe.RC, func(s *script) {
		to := rxe.Remote{Addr: 0x1001, RKey: 0x77}
		ranged := flushOf(1, to, rxe.Flush{Length: 5000, Placement: rxe.FlushGlobal})
		ranged.SGL = s.sgl(0, 8) // which it ignores
		s.post(s.qp, ranged, flushOf(2, to, rxe.Flush{Placement: rxe.FlushPersistent, WholeRegion: true}))
		s.expectWire("FLUSH 0!", "FLUSH 1!")
		if p, q := s.packet(0), s.packet(1); p.FlushType != 0x01 || p.Length != 5000 || p.Addr != to.Addr || p.RKey != to.RKey || q.FlushType != 0x12 {
			t.Errorf("the requests are %+v and %+v", p, q)
		}
		s.send(data(roce.ReadResponseOnly, 0, 0))
		if wc := s.expect(1, rxe.StatusSuccess); wc.Op != rxe.WCFlush {
			t.Errorf("the completion is of a %v", wc.Op)
		}
		s.send(ack(1)) // which does not say that the FLUSH was carried out
		s.expect(2, rxe.StatusRetryExceeded, "answers a FLUSH only once")
	})
}

func TestFlushPersistsEarlierWritesBeforeLaterRequests(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		const size = 100_000
		qa, _ := connect(a, b, rxe.RC)
		d := newDisk(size + 8)
		mr := must(b.pd.RegisterMemory(d, 0x1000, size+8, flushAccess))
		a.post(qa, flushOf(1, mr.Remote(0), rxe.Flush{Length: size, Placement: rxe.FlushGlobal}))
		if a.expect(1, rxe.StatusSuccess); d.syncs != 0 {
			t.Error("a FLUSH for visibility called Sync")
		}
		b.inject("drop dir=out op=read_response count=1")
		a.post(qa,
			rxe.SendWR{Op: rxe.OpWrite, Flags: rxe.SendUnsignaled, SGL: a.sgl(0, size), Remote: mr.Remote(0)},
			flushOf(2, mr.Remote(0), rxe.Flush{Length: size, Placement: rxe.FlushPersistent}),
			rxe.SendWR{ID: 3, Op: rxe.OpAtomicWrite, Inline: []byte("complete"), Remote: mr.Remote(size)})
		a.expect(2, rxe.StatusSuccess)
		a.expect(3, rxe.StatusSuccess)
		if want := slices.Concat(a.buf[:size], make([]byte, 8)); !bytes.Equal(d.persisted, want) || d.syncs != 1 {
			t.Errorf("after %d calls of Sync, the disk does not hold just the data", d.syncs)
		}
		if b.dev.Counters().Dropped("duplicate_request") == 0 {
			t.Error("the FLUSH was not repeated")
		}
	})
}

func TestFailedSyncIsNeverAcknowledged(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		d := newDisk(8)
		failure := errors.New("no space left")
		d.failure = failure
		mr := must(b.pd.RegisterMemory(d, 0, 8, flushAccess))
		for range 2 { // the second Sync would succeed, with the data lost
			qa, qb := connect(a, b, rxe.RC)
			a.post(qa, flushOf(1, mr.Remote(0), rxe.Flush{Placement: rxe.FlushPersistent, WholeRegion: true}))
			a.expect(1, rxe.StatusRemoteOperation, "may not be persistent")
			wantError(t, b.expectEvents(rxe.EventQPFatal)[0].Err, failure)
			wantError(t, expectState(t, qb, rxe.StateError).Err, failure)
		}
	})
}

func TestOnlyPersistentMemoryAllowsAFlushForPersistence(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		access := flushAccess
		onDisk := must(b.pd.RegisterMemory(newDisk(8), 0, 8, access))
		for _, err := range []error{
			second(b.pd.RegisterMR(b.buf, access)),
			second(b.pd.RegisterMemory(&foreignMemory{}, 0, 8, access)),
			b.mr.Reregister(rxe.MRChange{Access: &access}),
			onDisk.Reregister(rxe.MRChange{Buf: b.buf}),
		} {
			wantError(t, err, rxe.ErrInvalid, "not persistent")
		}
		for status, wr := range map[rxe.Status]rxe.SendWR{
			rxe.StatusBindFailed: {Op: rxe.OpBindMW, Bind: &rxe.Binding{
				MW: must(b.pd.AllocMW(rxe.MWType1)), MR: b.mr, Addr: b.mr.Addr(), Length: 8, Access: rxe.AccessFlushPersistent,
			}},
			rxe.StatusLocalQPOperation: {Op: rxe.OpRegisterMR, Register: &rxe.Registration{MR: must(b.pd.AllocMR()), Buf: b.buf, Access: access}},
		} {
			qb, _ := connect(b, a, rxe.RC)
			b.post(qb, wr)
			b.expect(0, status, "not persistent")
		}
	})
}

func TestFlushOfAFileThroughAWindow(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		f := must(os.Create(filepath.Join(t.TempDir(), "log")))
		b.mr = must(b.pd.RegisterMemory(f, 0, 4096, allAccess))
		qa, qb := connect(a, b, rxe.RC)
		to := b.bind(qb, must(b.pd.AllocMW(rxe.MWType2)), 2, 3, rxe.AccessRemoteWrite|rxe.AccessFlushPersistent)
		whole := flushOf(2, rxe.Remote{RKey: to.RKey}, rxe.Flush{Length: 1 << 20, Placement: rxe.FlushPersistent, WholeRegion: true})
		a.post(qa, rxe.SendWR{ID: 1, Inline: []byte("abc"), Remote: to}, whole)
		a.expect(1, rxe.StatusSuccess)
		a.expect(2, rxe.StatusSuccess)
		if got := string(must(os.ReadFile(f.Name()))); got != "\x00\x00abc" {
			t.Errorf("the file holds %q", got)
		}
		check(t, f.Close()) // so that Sync shows itself by failing
		a.post(qa, whole)
		a.expect(2, rxe.StatusRemoteOperation)
	})
}

func TestBadFlushes(t *testing.T) {
	twoHosts(t, func(t *testing.T, a, b *host) {
		rc, _ := connect(a, b, rxe.RC)
		uc, _ := connect(a, b, rxe.UC)
		shallow, _ := connect(a, b, rxe.RC, func(attr *rxe.QPAttr) { attr.MaxRdAtomic = 0 })
		denying, _ := connect(a, b, rxe.RC, func(attr *rxe.QPAttr) { attr.Access = rxe.AccessRemote })
		good := flushOf(1, b.mr.Remote(0), rxe.Flush{Length: 8, Placement: rxe.FlushGlobal})
		for words, err := range map[string]error{
			"not 0x0":         rc.PostSend(rxe.SendWR{Op: rxe.OpFlush}),
			"not 0x5":         rc.PostSend(flushOf(0, rxe.Remote{}, rxe.Flush{Placement: 5})),
			"whole region":    rc.PostSend(flushOf(0, rxe.Remote{}, rxe.Flush{Placement: rxe.FlushGlobal, Length: 1<<31 + 1})),
			"cannot do FLUSH": uc.PostSend(good),
			"MaxRdAtomic":     shallow.PostSend(good),
		} {
			wantError(t, err, rxe.ErrInvalid, words)
		}
		a.post(rc, good)
		a.expect(1, rxe.StatusRemoteAccess, "FLUSH of 8 bytes", "region does not allow the placement type")
		a.post(denying, good)
		a.expect(1, rxe.StatusRemoteInvalid, "QP does not allow the placement type")
	})
}
