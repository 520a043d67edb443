package uverbs

import (
	"errors"
	"fmt"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

// The bits of ibv_send_flags that the engine's flags do not match.
const (
	sendSignaled = 1 << 1
	sendInline   = 1 << 3
)

// maxBatch is how many requests go to the engine in one call.
const maxBatch = 64

// sendBatch is the scratch space of a context's doorbells.
type sendBatch struct {
	doorbells [256 * abi.DoorbellSize]byte
	rung      []*queuePair
	requests  []rxe.SendWR
	sges      []rxe.SGE
}

// refuseSends empties the ring and shows it as full, so that the provider refuses
// every post. A doorbell has no answer by which a post could be refused later.
func (q *queuePair) refuseSends() {
	q.nextSend = q.sends.Producer()
	q.oldest.Store(q.nextSend)
	q.kept.reset()
	q.sends.SetConsumer(q.nextSend + 1)
	q.refusing.Store(true)
}

// acceptSends opens the ring of a QP that is ready to send, or has failed and flushes sends.
func (q *queuePair) acceptSends() {
	if q.refusing.Swap(false) {
		showFree(q.sends, q.oldest.Load(), q.caps.SendWR)
	}
}

// takeSends hands the engine the sends that are new in the ring.
func (q *queuePair) takeSends() {
	if q.refusing.Load() {
		q.c.s.explain("QP %d: ibv_post_send was refused as if the queue were full, because the QP is not yet in RTS", q.engine.Num())
		return
	}
	q.kept.checkStuck(q)
	var err error
	for end := q.sends.Producer(); err == nil && q.sends.Between(q.nextSend, end) > 0; {
		err = q.postBatch(min(q.sends.Between(q.nextSend, end), maxBatch))
	}
	if errors.Is(err, rxe.ErrClosed) {
		q.flushAlone()
	} else if err != nil {
		q.c.s.explain("QP %d: a posted request waits for the next post: %v", q.engine.Num(), err)
	}
}

// postBatch posts up to n requests. ibv_post_send has already accepted them, so
// one that cannot be carried out fails in its completion.
func (q *queuePair) postBatch(n uint32) error {
	b := &q.c.batch
	b.requests, b.sges = b.requests[:0], b.sges[:0]
	var bad error
	for i := uint32(0); i < n && bad == nil; i++ {
		var wr rxe.SendWR
		if bad = q.decodeSend(q.sends.Slot(q.nextSend+i), &wr); bad == nil {
			b.requests = append(b.requests, wr)
		}
	}
	posted := len(b.requests)
	if refused, ok := errors.AsType[*rxe.PostError](q.engine.PostSend(b.requests...)); ok {
		posted, bad = refused.Posted, refused.Err
	}
	q.kept.post(q, uint32(posted))
	q.nextSend += uint32(posted)
	if bad == nil {
		return nil
	}
	err := private.Of(q.engine).PostFailure(abi.WRID(q.sends.Slot(q.nextSend)), bad)
	if err == nil {
		q.kept.post(q, 1)
		q.nextSend++
	}
	return err
}

func (q *queuePair) decodeSend(w abi.SendWQE, wr *rxe.SendWR) error {
	opcode, flags := w.Opcode(), w.Flags()
	if opcode > uint32(rxe.OpAtomicWrite) {
		return fmt.Errorf("unknown opcode %d", opcode)
	}
	wr.ID, wr.Op, wr.Flags = abi.WRID(w), rxe.Op(opcode), rxe.SendFlags(flags)&(rxe.SendFence|rxe.SendSolicited)
	wr.Imm, wr.InvalidateKey = w.Immediate(), w.InvalidateKey()
	switch {
	case q.engine.Config().Type == rxe.UD:
		var number uint32
		number, wr.DestQP, wr.QKey = w.UD()
		wr.DestQP &= qpnBits
		ah, _, err := find[*rxe.AH](q.c, number)
		if err != nil {
			return err
		}
		wr.AH = ah
	case wr.Op == rxe.OpBindMW:
		wr.Bind = q.c.decodeBind(w.Bind())
		return nil
	case wr.Op == rxe.OpLocalInvalidate:
		return nil
	case wr.Op == rxe.OpFlush:
		return decodeFlush(w.Flush(), wr)
	case wr.Op == rxe.OpCompareSwap || wr.Op == rxe.OpFetchAdd:
		wr.Remote.Addr, wr.Remote.RKey, wr.Compare, wr.Swap = w.Atomic()
		wr.Add = wr.Compare
	default:
		wr.Remote.Addr, wr.Remote.RKey = w.RDMA()
	}
	return q.c.batch.decodeData(w, flags, wr)
}

func (b *sendBatch) decodeData(w abi.SendWQE, flags uint32, wr *rxe.SendWR) error {
	list, ok := w.SGEs()
	// ibv_wr_set_inline_data and ibv_wr_atomic_write set no flag, and leave no SGEs.
	if flags&sendInline != 0 || ok && len(list) == 0 {
		wr.Inline, ok = w.Inline()
	} else {
		start := len(b.sges)
		b.sges = appendSGEs(b.sges, list)
		wr.SGL = b.sges[start:]
	}
	if !ok {
		return errors.New("the request's data overruns its slot in the send queue")
	}
	return nil
}

func decodeFlush(r abi.FlushRequest, wr *rxe.SendWR) error {
	const wholeRegion = 1
	if r.Level > wholeRegion {
		return fmt.Errorf("the selectivity level %d is neither IBV_FLUSH_RANGE nor IBV_FLUSH_MR", r.Level)
	}
	wr.Remote = rxe.Remote{Addr: r.Addr, RKey: r.RKey}
	wr.Flush = rxe.Flush{Length: r.Length, Placement: rxe.Placement(r.Type), WholeRegion: r.Level == wholeRegion}
	return nil
}

// decodeBind leaves out an MR or MW that its key does not name, for the engine to
// refuse. The low byte of the window's old key does not count: libibverbs leaves it
// to the program to update that after a bind.
func (c *verbsContext) decodeBind(r abi.BindRequest) *rxe.Binding {
	b := &rxe.Binding{Addr: r.Addr, Length: r.Length, Access: rxe.Access(r.Access &^ accessHints), Key: r.NewKey}
	b.MR, _ = c.findMR(r.MRKey)
	if o := c.keys[keyIndex(r.MWKey)]; o != nil {
		b.MW, _ = o.engine.(*rxe.MW)
	}
	return b
}

// retire frees the slot of a request that has completed, and reports whether
// the program wants to see that.
func (q *queuePair) retire(wc *rxe.WC) (show bool) {
	show = wc.Status != rxe.StatusSuccess
	if show {
		q.acceptSends() // before the program can see the failure, and post to drain the QP
		q.c.s.failed.suspect(q)
		q.c.s.server.ledger.failed(q.c, wc)
		if wc.Status != rxe.StatusFlushed {
			q.c.s.explain("QP %d: work request %d failed with %v: %v", wc.QP.Num(), wc.ID, wc.Status, wc.Err)
		}
	}
	if wc.Op.IsRecv() {
		if q.recvs != nil {
			q.recvs.release()
		}
		return true
	}
	next := q.oldest.Add(1)
	show = show || q.signaled(next-1)
	showFree(q.sends, next-q.kept.retire(show), q.caps.SendWR)
	return show
}

// signaled reports whether the request in a slot wants a completion.
func (q *queuePair) signaled(slot uint32) bool {
	return q.signalAll || abi.SendWQE(q.sends.Slot(slot)).Flags()&sendSignaled != 0
}
