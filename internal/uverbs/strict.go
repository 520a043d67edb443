package uverbs

import (
	"sync"

	"github.com/gorxe/gorxe/internal/memlock"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
)

// The engine of a strict device holds sends back and watches their buffers. The rest of
// rxe.Config.Strict concerns the rings and the program's process, and so is here.

// capacity returns how many entries a program may have in a ring, when it has asked for some.
func (c *verbsContext) capacity(ring *shm.Ring, asked uint32) uint32 {
	if c.strict {
		return asked
	}
	return ring.Mask
}

// showFree tells the provider that the slots before head are free. Those by which the ring
// exceeds its capacity are shown as taken.
func showFree(ring *shm.Ring, head, capacity uint32) { ring.SetConsumer(head - (ring.Mask - capacity)) }

// keptSlots is the slots of a strict send queue. That of any other is nil.
type keptSlots struct {
	mu sync.Mutex
	private.SendSlots
}

// post notes the requests of the n slots from nextSend on.
func (k *keptSlots) post(q *queuePair, n uint32) {
	if k == nil {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	for i := range n {
		k.Post(q.signaled(q.nextSend + i))
	}
}

// retire returns how many slots are kept, now that another request is over.
func (k *keptSlots) retire(completion bool) uint32 {
	if k == nil {
		return 0
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.Retire(completion)
	return uint32(k.Kept)
}

func (k *keptSlots) reset() {
	if k != nil {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.SendSlots = private.SendSlots{}
	}
}

// checkStuck precedes the taking of new sends. The provider rings the doorbell even
// for a post that it has refused.
func (k *keptSlots) checkStuck(q *queuePair) {
	if k == nil || q.sends.Between(q.nextSend, q.sends.Producer()) > 0 {
		return
	}
	k.mu.Lock()
	stuck := k.Stuck(int(q.caps.SendWR))
	k.mu.Unlock()
	if stuck {
		private.Of(q.engine).TraceStuck(int(q.caps.SendWR))
	}
}

// ringTrapped takes a doorbell whose thread is still in ibv_post_send.
func (c *verbsContext) ringTrapped(doorbell []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.takeDoorbells(); c.state != contextClosed {
		c.listRung(doorbell)
		c.takeRung()
	}
}

// pin counts a region's memory against its process's RLIMIT_MEMLOCK.
func (r *region) pin(start, length uint64, request *Request) (unpin func(), err error) {
	if !r.c.strict || r.access&accessOnDemand != 0 {
		return func() {}, nil
	}
	unpin, err = r.c.s.server.pinned.Pin(request.Memory, start, length, memlock.Limit(int(request.callerID())))
	if err != nil {
		return nil, private.Of(r.c.dev).RefusePin(r.pd, err)
	}
	return unpin, nil
}
