package uverbs

import (
	"cmp"
	"math"
	"sync"
	"syscall"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
	"github.com/gorxe/gorxe/rxe"
)

// receiveQueue is the ring in which a program posts receives, without a system
// call. The engine looks there when a message arrives.
type receiveQueue struct {
	c      *verbsContext
	maxSGE uint32
	// shared says that this is an SRQ, whose receives complete in any order. A slot
	// is then freed when its receive is taken, and otherwise when that completes.
	shared bool

	mu       sync.Mutex
	ring     *shm.Ring
	capacity uint32
	next     uint32 // the first that the engine has not taken
	head     uint32 // the first whose slot is not free
}

var _ rxe.RecvSource = (*receiveQueue)(nil)

func checkSGEs(n uint32) error {
	if n > rxe.MaxSGE {
		return failf(syscall.EINVAL, "a request may have %d SGEs, not %d", rxe.MaxSGE, n)
	}
	return nil
}

func (c *verbsContext) newReceiveQueue(entries, sges uint32, shared bool) (*receiveQueue, error) {
	if err := cmp.Or(checkEntries("the number of receives", entries, uint32(flag(shared))), checkSGEs(sges)); err != nil {
		return nil, err
	}
	ring, err := c.rings.NewRing(abi.NewGeometry(entries, abi.RecvWQESize+sges*abi.SGESize))
	if err != nil {
		return nil, err
	}
	q := &receiveQueue{c: c, maxSGE: sges, shared: shared, ring: ring, capacity: c.capacity(ring, entries)}
	showFree(ring, 0, q.capacity)
	return q, nil
}

func (q *receiveQueue) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return int(q.lenLocked())
}

func (q *receiveQueue) lenLocked() uint32 {
	if q.ring == nil { // the engine may be asked about a QP that has just been destroyed
		return 0
	}
	return q.ring.Between(q.next, q.ring.Producer())
}

func (q *receiveQueue) Take(wr *rxe.RecvWR) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.lenLocked() == 0 {
		return false
	}
	slot := q.ring.Slot(q.next)
	list, ok := abi.RecvWQE(slot).SGEs()
	wr.ID, wr.SGL = abi.WRID(slot), appendSGEs(wr.SGL, list)
	if !ok || len(wr.SGL) > rxe.MaxSGE {
		wr.SGL = append(wr.SGL[:0], rxe.SGE{Addr: math.MaxUint64, Length: math.MaxUint32}) // in no region
	}
	q.next++
	if q.shared {
		q.releaseLocked()
	}
	return true
}

func appendSGEs(sgl []rxe.SGE, list []byte) []rxe.SGE {
	for i := range len(list) / abi.SGESize {
		sgl = append(sgl, rxe.SGE(abi.SGEAt(list, i)))
	}
	return sgl
}

// release frees the oldest slot.
func (q *receiveQueue) release() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.releaseLocked()
}

func (q *receiveQueue) releaseLocked() {
	q.head++
	showFree(q.ring, q.head, q.capacity)
}

// rewind offers again the receives that were taken and have not completed.
func (q *receiveQueue) rewind() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.next = q.head
}

func (q *receiveQueue) discard() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.head = q.ring.Producer()
	q.next = q.head
	showFree(q.ring, q.head, q.capacity)
}

func (q *receiveQueue) free(erase bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.c.rings.Free(q.ring, erase)
	q.ring = nil
}

// resize moves an SRQ's receives to a new ring. The provider posts none meanwhile.
func (q *receiveQueue) resize(entries uint32, limit int) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	posted := q.lenLocked()
	if err := checkEntries("max_wr", entries, max(posted, uint32(limit), 1)); err != nil {
		return err
	}
	ring, err := q.c.rings.NewRing(abi.NewGeometry(entries, 1<<q.ring.SlotShift))
	if err != nil {
		return err
	}
	ring.Fill(q.ring.Ring, q.next, posted)
	q.c.rings.Free(q.ring, true)
	q.ring, q.capacity, q.next, q.head = ring, q.c.capacity(ring, entries), 0, 0
	showFree(ring, 0, q.capacity)
	return nil
}
