package rxe_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

// TestEveryRequestCompletesOnce has two hosts send each other random requests
// over a network that loses, repeats, reorders and delays packets, and compares
// the completions and both memories with what executing the requests one by one gives.
func TestEveryRequestCompletesOnce(t *testing.T) {
	for seed := range uint64(120) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { runWorkload(t, seed) })
		})
	}
}

func runWorkload(t *testing.T, seed uint64) {
	rng := rand.New(rand.NewPCG(seed, 0))
	network := link.NewNetwork()
	network.SetLatency(time.Duration(rng.IntN(3)) * 50 * time.Microsecond)
	cfg := rxe.Config{NoProbes: seed%2 == 0}
	a, b := newHost(t, network, 1, cfg), newHost(t, network, 2, cfg)
	for _, h := range []*host{a, b} {
		if seed%3 == 0 { // take the path of memory that is no slice
			mem := []rxe.Memory{&foreignMemory{data: h.buf}, &vectorMemory{foreignMemory: foreignMemory{data: h.buf}}}[seed/6%2]
			h.mr = must(h.pd.RegisterMemory(mem, 0x7000, uint64(len(h.buf)), allAccess))
		}
		for _, action := range []fault.Action{fault.Drop, fault.Duplicate, fault.Reorder} {
			must(h.faults.Add(fault.Rule{Action: action, Direction: link.Sent, Rate: 0.001 + 0.04*rng.Float64(), Seed: rng.Uint64()}))
		}
		h.inject(fmt.Sprintf("delay dir=out by=3ms rate=0.5%% seed=%d", rng.Uint32()))
	}
	mtu, depth, psn := roce.MTU(256<<rng.IntN(3)), 1+rng.IntN(5), roce.MaxPSN.Add(-rng.IntN(500))
	qa, qb := a.newQP(rxe.QPConfig{}), b.newQP(rxe.QPConfig{})
	join(t, qa, qb, ipv4Index+rng.IntN(2), func(attr *rxe.QPAttr) {
		attr.PathMTU, attr.MaxRdAtomic, attr.MaxDestRdAtomic, attr.SQPSN, attr.RQPSN = mtu, depth, depth, psn, psn
	})

	// Each direction has its own half of both memories.
	half := len(a.buf) / 2
	modelA, modelB := slices.Clone(a.buf), slices.Clone(b.buf)
	ab := &workload{rng: rng, from: a, to: b, local: modelA, remote: modelB, free: 0, end: half, mtu: int(mtu)}
	ba := &workload{rng: rng, from: b, to: a, local: modelB, remote: modelA, free: half, end: 2 * half, mtu: int(mtu)}
	ab.generate()
	ba.generate()
	a.post(qa, ab.sends...)
	b.post(qb, ba.sends...)
	time.Sleep(time.Duration(rng.IntN(3)) * time.Millisecond) // late receives draw RNR NAKs
	check(t, qb.PostRecv(ab.recvs...))
	check(t, qa.PostRecv(ba.recvs...))

	a.expectAll(ab.sendWCs, ba.recvWCs)
	b.expectAll(ba.sendWCs, ab.recvWCs)
	time.Sleep(time.Second) // for stragglers to do harm, if they can
	a.expectNothing()
	b.expectNothing()
	if !bytes.Equal(a.buf, modelA) || !bytes.Equal(b.buf, modelB) {
		t.Fatal("memory differs from the model's")
	}
}

// outcome is the part of a successful completion that the model predicts.
type outcome struct {
	id     uint64
	op     rxe.WCOp
	length int
	imm    uint32
}

func (h *host) expectAll(sends, recvs []outcome) {
	h.t.Helper()
	for len(sends)+len(recvs) > 0 {
		wc, queue := h.next(), &sends
		if wc.Op.IsRecv() {
			queue = &recvs
		}
		if got := (outcome{wc.ID, wc.Op, wc.ByteLen, wc.Imm}); wc.Err != nil || len(*queue) == 0 || got != (*queue)[0] {
			h.t.Fatalf("completion %+v (%v), want the first of %+v", got, wc.Err, *queue)
		}
		*queue = (*queue)[1:]
	}
}

// workload makes one direction's requests, and executes them on model memories.
type workload struct {
	rng           *rand.Rand
	from, to      *host
	local, remote []byte
	free, end     int // the range that is not yet used, in both memories
	mtu           int

	sends            []rxe.SendWR
	recvs            []rxe.RecvWR
	sendWCs, recvWCs []outcome
}

func (w *workload) alloc(n int) int {
	at := w.free
	w.free += (n + 15) &^ 7
	return at
}

// split names a range of h's memory in up to three pieces, some perhaps empty.
func (w *workload) split(h *host, at, n int) []rxe.SGE {
	var sgl []rxe.SGE
	for range w.rng.IntN(3) {
		part := w.rng.IntN(n + 1)
		sgl, at, n = append(sgl, h.mr.SGE(at, part)), at+part, n-part
	}
	return append(sgl, h.mr.SGE(at, n))
}

func (w *workload) generate() {
	ops := []rxe.Op{rxe.OpSend, rxe.OpSendImm, rxe.OpWrite, rxe.OpWriteImm, rxe.OpRead, rxe.OpRead, rxe.OpFetchAdd, rxe.OpCompareSwap, rxe.OpAtomicWrite}
	counter := w.alloc(8)
	for id := range uint64(60) {
		n := []int{0, w.rng.IntN(8), w.mtu, w.mtu + 1, w.rng.IntN(5 * w.mtu), w.rng.IntN(5 * w.mtu)}[w.rng.IntN(6)]
		if id%20 == 10 {
			n = w.rng.IntN(150 << 10) // longer than the first window, and than a piece of a READ
		}
		if w.free+n > w.end-60*16 {
			n = 0
		}
		wr := rxe.SendWR{ID: id, Op: ops[w.rng.IntN(len(ops))], Imm: w.rng.Uint32(), Flags: rxe.SendFlags(w.rng.IntN(8))}
		if id == 59 {
			wr.Flags = 0
		}
		done := w.execute(&wr, n, counter)
		if w.sends = append(w.sends, wr); wr.Flags&rxe.SendUnsignaled == 0 {
			w.sendWCs = append(w.sendWCs, done)
		}
	}
}

func (w *workload) execute(wr *rxe.SendWR, n, counter int) outcome {
	if wr.Op == rxe.OpFetchAdd || wr.Op == rxe.OpCompareSwap || wr.Op == rxe.OpAtomicWrite {
		n = 8
	}
	at, order := w.alloc(n), binary.NativeEndian
	local, remote := w.local[at:at+n], w.remote[at:at+n]
	wr.SGL, wr.Remote = w.split(w.from, at, n), w.to.mr.Remote(at)
	done, recv := outcome{id: wr.ID, length: n}, outcome{id: wr.ID, op: rxe.WCRecv, length: n}
	switch wr.Op {
	case rxe.OpRead:
		done.op = rxe.WCRead
		copy(local, remote)
		return done
	case rxe.OpFetchAdd, rxe.OpCompareSwap: // all on one word, so that a repeat shows
		old := order.Uint64(w.remote[counter:])
		wr.Remote, wr.Add, wr.Compare, wr.Swap = w.to.mr.Remote(counter), w.rng.Uint64(), old+w.rng.Uint64N(2), w.rng.Uint64()
		order.PutUint64(local, old)
		if done.op = rxe.WCCompareSwap; wr.Op == rxe.OpFetchAdd {
			done.op = rxe.WCFetchAdd
			order.PutUint64(w.remote[counter:], old+wr.Add)
		} else if wr.Compare == old {
			order.PutUint64(w.remote[counter:], wr.Swap)
		}
		return done
	case rxe.OpAtomicWrite:
		done.op = rxe.WCAtomicWrite
	case rxe.OpWrite, rxe.OpWriteImm:
		done.op, recv.op = rxe.WCWrite, rxe.WCRecvWriteImm
	default:
	}
	copy(remote, local)
	if n <= rxe.MaxInline && w.rng.IntN(2) == 0 {
		wr.SGL, wr.Inline = nil, local
	}
	if wr.Op == rxe.OpSendImm || wr.Op == rxe.OpWriteImm {
		recv.imm = wr.Imm
	}
	if wr.Op == rxe.OpSend || wr.Op == rxe.OpSendImm || wr.Op == rxe.OpWriteImm {
		w.recvs, w.recvWCs = append(w.recvs, rxe.RecvWR{ID: wr.ID, SGL: w.split(w.to, at, n+4)}), append(w.recvWCs, recv)
	}
	return done
}

// foreignMemory is a slice behind the Memory interface, whose end can be taken away.
type foreignMemory struct {
	data          []byte
	reads, writes int
}

func (m *foreignMemory) ReadAt(p []byte, offset int64) (int, error) {
	m.reads++
	return copy(p, m.data[min(int(offset), len(m.data)):]), nil
}

func (m *foreignMemory) WriteAt(p []byte, offset int64) (int, error) {
	m.writes++
	return copy(m.data[min(int(offset), len(m.data)):], p), nil
}
