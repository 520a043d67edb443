// Package nic stands in for a NIC that cuts super-frames apart itself, rightly or wrongly.
package nic

import (
	"math/rand/v2"
	"sync"

	"github.com/gorxe/gorxe/rxe/link"
)

// Segmenter is what a NIC makes of packet n of a super-frame. It reports whether that leaves.
type Segmenter func(p *link.Packet, n int) bool

// CountsIDs numbers the packets as the kernel does.
func CountsIDs(*link.Packet, int) bool { return true }

// RepeatsID gives every packet the first one's IPv4 ID.
func RepeatsID(p *link.Packet, n int) bool {
	p.Header.ID -= uint16(n)
	return true
}

// LosesFrames sends nothing of a super-frame.
func LosesFrames(*link.Packet, int) bool { return false }

// Link groups packets into frames as a socket does, and sends what a [Segmenter] leaves of them.
type Link struct {
	link.Link

	mu      sync.Mutex
	segment Segmenter
	loss    float64
	random  *rand.Rand
	packed  int
}

// New returns a link around l.
func New(l link.Link, segment Segmenter) *Link {
	return &Link{Link: l, segment: segment, random: rand.New(rand.NewPCG(1, 2))}
}

// Unwrap implements [link.Wrapper].
func (l *Link) Unwrap() link.Link { return l.Link }

// NICSegments implements [link.Offloader].
func (l *Link) NICSegments() bool { return true }

// Change replaces the segmenter, and has that share of all packets lost.
func (l *Link) Change(segment Segmenter, loss float64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.segment, l.loss = segment, loss
}

// Packed returns how many packets have shared a frame.
func (l *Link) Packed() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.packed
}

// Send implements [link.Link].
func (l *Link) Send(packets []link.Packet) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var wire []link.Packet
	for rest := packets; len(rest) > 0; {
		n := frameLen(rest)
		for i, p := range rest[:n] {
			if p.Alone = true; (n == 1 || l.segment(&p, i)) && l.random.Float64() >= l.loss {
				wire = append(wire, p)
			}
		}
		if rest = rest[n:]; n > 1 {
			l.packed += n
		}
	}
	if _, err := l.Link.Send(wire); err != nil {
		return 0, err
	}
	return len(packets), nil
}

// frameLen returns how many packets at the front make one frame.
func frameLen(packets []link.Packet) int {
	const most = 62
	size, n := len(packets[0].Data), 1
	for n < min(len(packets), most) && !packets[0].Alone && !packets[n].Alone && len(packets[n].Data) <= size && len(packets[n-1].Data) == size {
		n++
	}
	return n
}
