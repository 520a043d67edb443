package uverbs

import (
	"syscall"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
)

// newRing makes a ring in a part of the memory file that was never used.
func (c *verbsContext) newRing(entries, slotSize uint32) (*shm.Ring, error) {
	g := abi.NewGeometry(entries, slotSize)
	span := uint64(shm.Span(g))
	if span > c.ringsEnd-c.nextRing {
		return nil, failf(syscall.ENOMEM, "the context has used up its %d bytes for queues: open the device again", c.ringsEnd)
	}
	if err := c.s.account.take(ringCost(g)); err != nil {
		return nil, err
	}
	ring, err := shm.Map(c.rings, c.nextRing, g)
	if err != nil {
		c.s.account.give(ringCost(g))
		return nil, err
	}
	c.nextRing += span
	ring.Announce()
	return ring, nil
}

func ringCost(g abi.Geometry) Limits { return Limits{Rings: 1, RingBytes: int64(shm.Span(g))} }

func (c *verbsContext) freeRing(ring *shm.Ring, erase bool) {
	if ring == nil {
		return
	}
	if erase {
		ring.Erase()
	}
	ring.Unmap()
	c.s.account.give(ringCost(ring.Geometry))
}

// moveRing copies n entries, from index first on, to the start of another ring.
func moveRing(to, from *shm.Ring, first, n uint32) {
	for i := range n {
		copy(to.Slot(i), from.Slot(first+i))
	}
	to.SetProducer(n)
}

func placement(ring *shm.Ring) Placement {
	if ring == nil {
		return Placement{}
	}
	return Placement{ring.Offset, ring.Geometry}
}
