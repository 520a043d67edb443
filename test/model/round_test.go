package model

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

const (
	requests = 24
	slotSize = 3072 // request i uses slot i of both buffers, and no other memory
)

// round is the life of one connection.
type round struct {
	t              *testing.T
	rng            *rand.Rand
	seen           *tally
	client, server *host
	port           uint16

	near, far end
	wrs       []rxe.SendWR
}

// end is one side of the connection. Its CQ has a handler, so Close waits for every completion.
type end struct {
	conn        *cm.Conn
	cq          *rxe.CQ
	mr          *rxe.MR
	buf, before []byte
	wcs         []rxe.WC
}

// noise is what the buffers start with, each from another offset. It is made once, as
// the race detector slows a generator far more than a copy.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 2*requests*slotSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

func (e *end) config(r *round, h *host, recvs []rxe.SendWR) cm.ConnConfig {
	e.before = noise()[r.rng.IntN(requests*slotSize):][:requests*slotSize]
	e.buf = slices.Clone(e.before)
	var err error
	e.cq, err = h.dev.CreateCQEx(rxe.CQConfig{Handler: func(wc rxe.WC) { e.wcs = append(e.wcs, wc) }})
	noError(r.t, err)
	return cm.ConnConfig{QP: rxe.QPConfig{SendCQ: e.cq, RecvCQ: e.cq}, ACKTimeout: 12, Setup: func(c *cm.Conn) (err error) {
		e.mr, err = c.RegisterMR(e.buf, rxe.AccessLocalWrite|rxe.AccessRemote)
		for _, wr := range recvs {
			if err == nil && wr.Op == rxe.OpSend {
				err = c.QP().PostRecv(rxe.RecvWR{ID: wr.ID, SGL: []rxe.SGE{e.mr.SGE(int(wr.ID)*slotSize, slotSize)}})
			}
		}
		return err
	}}
}

// run reports whether every request succeeded.
func (r *round) run(sabotage bool) bool {
	for id := range uint64(requests) {
		op := []rxe.Op{rxe.OpSend, rxe.OpWrite, rxe.OpRead, rxe.OpFetchAdd}[r.rng.IntN(4)]
		r.wrs = append(r.wrs, rxe.SendWR{ID: id, Op: op, Add: 1})
	}
	defer r.close()
	if !r.connect() {
		r.seen.unconnected.Add(1)
		return false
	}
	far := r.far.mr.Remote(0)
	for i := range r.wrs {
		wr, n := &r.wrs[i], 8
		if wr.Op != rxe.OpFetchAdd {
			n = r.rng.IntN(slotSize)
		}
		wr.SGL, wr.Remote = []rxe.SGE{r.near.mr.SGE(i*slotSize, n)}, rxe.Remote{Addr: far.Addr + uint64(i*slotSize), RKey: far.RKey}
	}
	var saboteurs sync.WaitGroup
	for i := 0; sabotage && i < r.rng.IntN(3); i++ {
		rng := rand.New(rand.NewPCG(r.rng.Uint64(), 0))
		saboteurs.Go(func() { r.sabotage(rng) })
	}
	posted := r.post()
	saboteurs.Wait()
	r.awaitSends()
	r.close()
	return r.verify(posted)
}

func (r *round) connect() bool {
	ctx, cancel := context.WithTimeout(r.t.Context(), []time.Duration{time.Second, 20 * time.Second}[r.rng.IntN(2)])
	defer cancel()
	near, far := r.near.config(r, r.client, nil), r.far.config(r, r.server, r.wrs)
	l, err := r.server.mgr.Listen(fmt.Sprint(":", r.port), cm.ListenConfig{})
	if noError(r.t, err); err != nil {
		return false
	}
	defer l.Close()
	var accepting sync.WaitGroup
	accepting.Go(func() {
		if req, err := l.Next(ctx); err == nil {
			r.far.conn, _ = req.Accept(ctx, far)
		}
	})
	r.near.conn, _ = r.client.mgr.Dial(ctx, netip.AddrPortFrom(r.server.addr, r.port).String(), near)
	accepting.Wait()
	return r.near.conn != nil && r.far.conn != nil
}

// post posts the requests in a few lists, and returns how many were accepted.
func (r *round) post() (posted int) {
	for list := range slices.Chunk(r.wrs, 1+r.rng.IntN(8)) {
		if r.near.conn.QP().PostSend(list...) != nil {
			break // closed; the lists are valid, so it is all or nothing
		}
		posted += len(list)
		sleep(r.t.Context(), r.rng, pace/4)
	}
	return posted
}

func (r *round) sabotage(rng *rand.Rand) {
	ctx := r.t.Context()
	sleep(ctx, rng, pace)
	switch e := []*end{&r.near, &r.far}[rng.IntN(2)]; rng.IntN(4) {
	case 0:
		_ = e.conn.Disconnect(ctx) // it may fail, and must return
	case 1:
		_ = e.conn.QP().Drain(ctx) // or the QP is closed already
	case 2:
		noError(r.t, e.mr.Close())
	default:
		// A request that is posted between Close's drain and its destroy would be
		// flushed after the drain, so only the end that posts nothing is closed here.
		noError(r.t, r.far.conn.Close())
	}
}

// awaitSends fails if a request hangs.
func (r *round) awaitSends() {
	for waited := time.Duration(0); waited < time.Minute; waited += pace {
		if info, err := r.near.conn.QP().Query(); err != nil || info.Sends == 0 {
			return
		}
		time.Sleep(pace)
	}
	r.t.Errorf("port %d: requests still hang after a minute", r.port)
}

func (r *round) close() {
	for _, e := range []*end{&r.near, &r.far} {
		if e.conn != nil {
			noError(r.t, e.conn.Close())
		}
		noError(r.t, e.cq.Close())
	}
}

// succeeded checks that the requests with these IDs completed once each, in
// order, with no success after a failure, and returns how many succeeded.
func (r *round) succeeded(e *end, ids []uint64) (n int) {
	var got []uint64
	for i, wc := range e.wcs {
		if got = append(got, wc.ID); wc.Err == nil {
			if n++; n != i+1 {
				r.t.Errorf("port %d: request %d succeeded after a failure", r.port, wc.ID)
			}
		}
	}
	if !slices.Equal(got, ids) {
		r.t.Errorf("port %d: completions %v, want %v", r.port, got, ids)
	}
	return n
}

func (r *round) verify(posted int) bool {
	var sends, recvs []uint64
	for i, wr := range r.wrs {
		if i < posted {
			sends = append(sends, wr.ID)
		}
		if wr.Op == rxe.OpSend {
			recvs = append(recvs, wr.ID)
		}
	}
	done, received := r.succeeded(&r.near, sends), recvs[:min(r.succeeded(&r.far, recvs), len(recvs))]
	for i, wr := range r.wrs {
		delivered := slices.Contains(received, wr.ID)
		if wr.Op == rxe.OpSend && i < done && !delivered {
			r.t.Errorf("port %d: SEND %d succeeded and was not received", r.port, i)
		}
		r.verifySlot(i, i < done || delivered)
	}
	r.seen.succeeded.Add(int64(done))
	r.seen.failed.Add(int64(posted - done))
	return done == requests
}

// verifySlot checks that request i had its whole effect or, if it need not have,
// the start of that, and no other.
func (r *round) verifySlot(i int, whole bool) {
	slot := func(b []byte) []byte { return b[i*slotSize:][:slotSize] }
	near, far, n := slices.Clone(slot(r.near.before)), slices.Clone(slot(r.far.before)), r.wrs[i].SGL[0].Length
	switch r.wrs[i].Op {
	case rxe.OpRead:
		copy(near[:n], far)
	case rxe.OpFetchAdd:
		copy(near[:n], far)
		binary.NativeEndian.PutUint64(far, binary.NativeEndian.Uint64(far)+1)
	default:
		copy(far[:n], near)
	}
	for e, want := range map[*end][]byte{&r.near: near, &r.far: far} {
		got, same := slot(e.buf), 0
		if bytes.Equal(got, want) {
			continue
		}
		for got[same] == want[same] {
			same++
		}
		if whole || !bytes.Equal(got[same:], slot(e.before)[same:]) {
			r.t.Errorf("port %d: after %v %d, byte %d of its slot is wrong", r.port, r.wrs[i].Op, i, same)
		}
	}
}
