package uverbs

import (
	"math/bits"
	"net/netip"
	"sync"
	"syscall"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// completionQueue is the ring that a program polls, and the engine's sink.
type completionQueue struct {
	c       *verbsContext
	user    uint64
	channel File

	mu       sync.Mutex
	ring     *shm.Ring
	capacity uint32
	producer uint32
	produced uint64 // ever
	armed    private.Arming
	// notified and solicited are what produced was at the last event, and after the last solicited or failed completion.
	notified, solicited uint64
	qps                 map[*rxe.QP]*queuePair
	// orphans are completions in the ring whose QP has been destroyed, by position.
	orphans map[uint64]trace.Event
	checked uint64 // the position up to which orphans have been reported
}

var _ rxe.CompletionSink = (*completionQueue)(nil)

func checkEntries(what string, n, least uint32) error {
	if n < least || n > maxEntries {
		return failf(syscall.EINVAL, "%s is %d, and must be between %d and %d", what, n, least, maxEntries)
	}
	return nil
}

func (c *verbsContext) createCQ(cmd command, r abi.CreateCQRequest) (Reply, error) {
	if r.Flags != 0 {
		return Reply{}, failf(syscall.EOPNOTSUPP, "the device has none of the CQ flags %#x", r.Flags)
	}
	if r.Vector >= compVectors {
		return Reply{}, failf(syscall.EINVAL, "the completion vector is %d, and must be below %d", r.Vector, compVectors)
	}
	if err := checkEntries("cqe", r.Entries, 1); err != nil {
		return Reply{}, err
	}
	q := &completionQueue{c: c, user: r.User, channel: cmd.request.Ref, qps: map[*rxe.QP]*queuePair{}, orphans: map[uint64]trace.Event{}}
	var err error
	if q.ring, err = c.rings.NewRing(abi.NewGeometry(r.Entries, abi.CQESize)); err != nil {
		return Reply{}, err
	}
	q.capacity = c.capacity(q.ring, r.Entries)
	cq, err := c.dev.CreateCQEx(rxe.CQConfig{Depth: int(q.capacity), Sink: q})
	if err != nil {
		q.free(true)
		return Reply{}, err
	}
	o := c.add(cq, q, r.User)
	return cmd.withProviderPart(abi.Encode([]uint32{o.handle, q.capacity}), abi.Encode(q.ring.Mapping)), nil
}

func (c *verbsContext) findCQ(handle uint32) (*rxe.CQ, *completionQueue, error) {
	cq, o, err := find[*rxe.CQ](c, handle)
	if err != nil {
		return nil, nil, err
	}
	q, _ := o.own.(*completionQueue)
	return cq, q, nil
}

func (q *completionQueue) free(erase bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.reportOrphansLocked()
	q.c.rings.Free(q.ring, erase)
}

func (c *verbsContext) resizeCQ(_ command, r abi.ResizeCQRequest) (Reply, error) {
	cq, q, err := c.findCQ(r.Handle)
	if err != nil {
		return Reply{}, err
	}
	if err := q.resize(r.Entries); err != nil {
		return Reply{}, err
	}
	_ = cq.Resize(int(q.capacity)) // the engine only quotes the depth, and one that overflowed stays so
	return Reply{Data: abi.Append(abi.Encode([]uint32{q.capacity, 0}), q.ring.Mapping)}, nil
}

// resize moves the completions to a new ring. The provider does not poll meanwhile.
func (q *completionQueue) resize(entries uint32) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	waiting := q.waitingLocked()
	if err := checkEntries("cqe", entries, max(waiting, 1)); err != nil {
		return err
	}
	ring, err := q.c.rings.NewRing(abi.NewGeometry(entries, abi.CQESize))
	if err != nil {
		return err
	}
	ring.Fill(q.ring.Ring, q.producer-waiting, waiting)
	q.c.rings.Free(q.ring, true)
	q.ring, q.capacity, q.producer = ring, q.c.capacity(ring, entries), waiting
	return nil
}

func (c *verbsContext) armCQ(_ command, r abi.ArmCQRequest) (Reply, error) {
	_, q, err := c.findCQ(r.Handle)
	if err != nil {
		return Reply{}, err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.armed.Arm(r.SolicitedOnly != 0)
	// UCX polls, arms and then sleeps, since Mellanox adapters report a completion that came
	// in between. A program that arms between an event and its poll needs no second event.
	if polled := q.produced - uint64(q.waitingLocked()); polled < q.produced && polled >= q.notified {
		q.fireLocked(q.solicited > polled)
	}
	return Reply{}, nil
}

func (q *completionQueue) waitingLocked() uint32 {
	return q.ring.Between(q.ring.Consumer(), q.producer)
}

// Complete frees the request's slot, and then shows the completion, because a
// program may post again the moment that it sees one.
func (q *completionQueue) Complete(wc rxe.WC) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.c.port.count(&wc)
	if !q.qps[wc.QP].retire(&wc) {
		return true
	}
	q.reportOrphansLocked()
	if q.waitingLocked() >= q.capacity {
		return false
	}
	e := q.encode(&wc)
	e.Put(q.ring.Slot(q.producer))
	q.producer, q.produced = q.producer+1, q.produced+1
	q.ring.SetProducer(q.producer)
	solicited := wc.Solicited || wc.Status != rxe.StatusSuccess
	if solicited {
		q.solicited = q.produced
	}
	q.fireLocked(solicited)
	return true
}

// fireLocked sends an event if the CQ is armed for such a completion.
func (q *completionQueue) fireLocked(solicited bool) {
	if q.armed.Fire(solicited) {
		q.notified = q.produced
		q.c.s.notify(Notice{Kind: Completion, File: q.channel, User: q.user})
	}
}

func (q *completionQueue) encode(wc *rxe.WC) abi.CQE {
	e := abi.CQE{
		WRID: wc.ID, Status: uint32(wc.Status), Opcode: uint32(wc.Op), ByteLen: uint32(wc.ByteLen),
		Extra: wc.InvalidatedKey, QPN: wc.QP.Num(), SrcQPN: wc.SrcQP, Flags: uint32(wc.Flags),
	}
	if wc.Flags&rxe.WCWithImm != 0 {
		e.Extra = bits.ReverseBytes32(wc.Imm)
	}
	if wc.Flags&rxe.WCGRH != 0 {
		// RoCE has no service level. Mellanox's adapters put the kind of packet here,
		// and UCX 1.13 drops IPv4 datagrams without it.
		const ipv4Packet = 2
		if gids := q.c.port.shown.Load().GIDs; wc.GIDIndex < len(gids) && netip.AddrFrom16(gids[wc.GIDIndex].Value).Is4In6() {
			e.SL = ipv4Packet
		}
	}
	return e
}

func (q *completionQueue) attach(qp *queuePair) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.qps[qp.engine] = qp
}

func (q *completionQueue) inUse() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.qps) > 0
}
