package decode

import (
	"net/netip"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

// maxRemembered is how many packets may pass between one and its copy, at least.
const maxRemembered = 1 << 14

// place is where in a host a frame was captured.
type place struct {
	source int    // the interface of a pcapng file
	index  uint32 // the kernel's interface, in a cooked capture
	kind   uint8  // of a cooked capture's packet, such as outgoing
}

func placeOf(f dissect.Frame) place {
	at := place{source: f.Interface}
	switch {
	case f.Link == dissect.LinkCooked && len(f.Data) >= 16:
		at.kind = f.Data[1]
	case f.Link == dissect.LinkCooked2 && len(f.Data) >= 20:
		at.index, at.kind = be.Uint32(f.Data[4:]), f.Data[10]
	}
	return at
}

// identity is what a packet keeps on its way through a bridge or a router.
type identity struct {
	src, dst    netip.Addr
	id, srcPort uint16
	opcode      roce.Opcode
	syndrome    roce.Syndrome
	qp, srcQP   uint32
	psn         roce.PSN
}

func identityOf(p *dissect.Packet) identity {
	return identity{p.Header.Src, p.Header.Dst, p.Header.ID, p.Header.SrcPort, p.Opcode, p.Syndrome, p.DestQP, p.SrcQP, p.PSN}
}

// sighting is a packet at one place.
type sighting struct {
	identity
	place
}

// copies finds the packets that a capture on several interfaces holds more than once.
// A packet that was really sent again shows again at the same place, so one is a copy
// if its place has seen it less often than some other place has.
type copies struct{ current, previous sightings }

type sightings struct {
	most map[identity]int
	at   map[sighting]int
}

func (c *copies) isCopy(p *dissect.Packet, at place) bool {
	if !p.HasBTH {
		return false
	}
	if c.current.at == nil || len(c.current.at) >= maxRemembered {
		c.previous, c.current = c.current, sightings{map[identity]int{}, map[sighting]int{}}
	}
	id := identityOf(p)
	here := sighting{id, at}
	times, most := max(c.current.at[here], c.previous.at[here])+1, max(c.current.most[id], c.previous.most[id])
	c.current.at[here], c.current.most[id] = times, max(times, most)
	return times <= most
}
