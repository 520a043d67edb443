package rxetest

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/rxe/link"
)

const (
	// maxHeld bounds the bytes that are on their way to one host.
	maxHeld = 16 << 20
	// ethernetOverhead is the preamble, header, checksum and gap around an IP packet.
	ethernetOverhead = 38
)

// shaper gives a real link the network's shape, by holding back what it receives.
// The kernel's netem would do as well, but is a module that a user cannot load.
type shaper struct {
	link.Link
	shape *atomic.Pointer[shape]
	alarm *time.Timer

	// Only Receive uses these.
	held  []heldPacket
	bytes int
	idle  time.Time // when the cable next is
	batch []link.Packet
}

type heldPacket struct {
	link.Packet
	due time.Time
}

var _ link.Wrapper = (*shaper)(nil)

func newShaper(l link.Link, s *atomic.Pointer[shape]) *shaper {
	alarm := time.AfterFunc(time.Hour, l.Wake)
	alarm.Stop()
	return &shaper{Link: l, shape: s, alarm: alarm}
}

// Unwrap implements [link.Wrapper].
func (s *shaper) Unwrap() link.Link { return s.Link }

// Receive implements [link.Link].
func (s *shaper) Receive() []link.Packet {
	packets, wire := s.Link.Receive(), *s.shape.Load()
	if wire == (shape{}) && len(s.held) == 0 {
		return packets
	}
	now := time.Now()
	s.batch = s.batch[:0]
	for _, p := range packets {
		if p.Looped {
			s.batch = append(s.batch, p)
		} else {
			s.hold(p, wire, now)
		}
	}
	for len(s.held) > 0 && !s.held[0].due.After(now) {
		s.batch = append(s.batch, s.held[0].Packet)
		s.bytes -= len(s.held[0].Data)
		s.held[0], s.held = heldPacket{}, s.held[1:]
	}
	if len(s.held) > 0 {
		s.alarm.Reset(s.held[0].due.Sub(now))
	}
	return s.batch
}

func (s *shaper) hold(p link.Packet, wire shape, now time.Time) {
	size := p.Header.IPLen() + len(p.Data)
	if wire.mtu != 0 && size > wire.mtu || s.bytes+len(p.Data) > maxHeld {
		return
	}
	if s.idle.Before(now) {
		s.idle = now
	}
	if wire.bandwidth != 0 {
		s.idle = s.idle.Add(time.Duration(size+ethernetOverhead) * 8 * time.Second / time.Duration(wire.bandwidth))
	}
	p.Data = slices.Clone(p.Data)
	s.held, s.bytes = append(s.held, heldPacket{p, s.idle.Add(wire.latency)}), s.bytes+len(p.Data)
}

// Close implements [link.Link].
func (s *shaper) Close() error {
	s.alarm.Stop()
	return s.Link.Close()
}
