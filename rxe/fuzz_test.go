package rxe_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// FuzzLiveQP feeds a busy QP packets with good ICRCs and keys, and any headers.
// Every request must complete once, and no byte outside the region may change.
func FuzzLiveQP(f *testing.F) {
	const stepLen = 7
	f.Add(byte(0), []byte{0x00, 0, 64, 0, 0, 0, 0, 0x02, 1, 3, 0, 0, 0, 0, 0x11, 3, 0, 0, 0, 0x1f, 1})
	f.Add(byte(1), []byte{0x26, 0, 64, 1, 70, 0, 0, 0x29, 1, 6, 0, 0, 0, 0})
	f.Add(byte(3), []byte{0x0c, 0, 0, 0, 200, 0, 0, 0x0c, 0, 0, 0, 100, 0, 0, 0x0d, 3, 64, 0, 0, 0, 90, 0x11, 4, 0, 0, 0, 0x21, 3})
	f.Add(byte(2), []byte{0x64, 0, 9, 0, 0, 0, 0})
	f.Fuzz(func(t *testing.T, variant byte, steps []byte) {
		synctest.Test(t, func(t *testing.T) {
			kind := []rxe.QPType{rxe.RC, rxe.UC, rxe.UD, rxe.RC}[variant%4]
			s := newScript(t, rxe.Config{}, rxe.QPConfig{Type: kind}, func(a *rxe.QPAttr) { a.MaxRdAtomic, a.MaxDestRdAtomic = 2, 2 })
			all := s.buf[:48<<10]
			before, inside := slices.Clone(all), all[4096:44<<10]
			if s.mr = must(s.pd.RegisterMR(inside, allAccess)); variant&4 != 0 {
				s.mr = must(s.pd.RegisterMemory(&foreignMemory{data: all[4096:]}, 1<<20, uint64(len(inside)), allAccess))
			}
			pending := map[uint64]bool{}
			for id, op := range []rxe.Op{rxe.OpSend, rxe.OpRead, rxe.OpWrite, rxe.OpFetchAdd, rxe.OpRead, rxe.OpAtomicWrite} {
				pending[uint64(id)] = s.qp.PostSend(s.request(uint64(id), op, []int{600, 600, 300, 8, 0, 8}[id])) == nil
				pending[uint64(id+10)] = true
				s.postRecv(s.qp, uint64(id+10), len(inside)-600, 600)
			}
			for b := range slices.Chunk(steps[:min(len(steps), 64*stepLen)/stepLen*stepLen], stepLen) {
				p := s.at(data(roce.Opcode(b[0]), roce.PSN(int8(b[1])), int(b[2])*4), int(int8(b[3]))*512, int(b[4])*4)
				p.Syndrome, p.QKey, p.SwapAdd = roce.Syndrome(b[5]), scriptQKey, binary.BigEndian.Uint64(before)
				s.send(p)
				time.Sleep(time.Duration(b[6]) * time.Millisecond)
				s.drain()
			}
			check(t, s.qp.Drain(t.Context()))
			wcs := make([]rxe.WC, 64)
			for _, wc := range wcs[:must(s.cq.Poll(wcs))] {
				if !pending[wc.ID] {
					t.Fatalf("request %d completed twice", wc.ID)
				}
				pending[wc.ID] = false
			}
			for id, open := range pending {
				if open {
					t.Errorf("request %d never completed", id)
				}
			}
			if !bytes.Equal(all[:4096], before[:4096]) || !bytes.Equal(all[44<<10:], before[44<<10:]) {
				t.Error("memory outside the region changed")
			}
		})
	})
}
