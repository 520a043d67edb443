package uverbs

import (
	"syscall"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
)

// maxRings keeps the process below Linux's default of 65,530 mappings.
const maxRings = 60000

// newRing makes a ring in a part of the memory file that was never used.
func (c *verbsContext) newRing(entries, slotSize uint32) (*shm.Ring, error) {
	g := abi.NewGeometry(entries, slotSize)
	span := uint64(shm.Span(g))
	if span > c.ringsEnd-c.nextRing {
		return nil, failf(syscall.ENOMEM, "the context has used up its %d bytes for queues: open the device again", c.ringsEnd)
	}
	s := c.s.server
	if s.rings.Add(1) > s.maxRings {
		s.rings.Add(-1)
		return nil, failf(syscall.ENOMEM, "all programs together may have at most %d queues", s.maxRings)
	}
	ring, err := shm.Map(c.rings, c.nextRing, g)
	if err != nil {
		s.rings.Add(-1)
		return nil, err
	}
	c.nextRing += span
	ring.Announce()
	return ring, nil
}

func (c *verbsContext) freeRing(ring *shm.Ring, erase bool) {
	if ring == nil {
		return
	}
	if erase {
		ring.Erase()
	}
	ring.Unmap()
	c.s.server.rings.Add(-1)
}

// moveRing copies n entries, from index first on, to the start of another ring.
func moveRing(to, from *shm.Ring, first, n uint32) {
	for i := range n {
		copy(to.Slot(i), from.Slot(first+i))
	}
	to.SetProducer(n)
}
