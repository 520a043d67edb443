package fabric

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/shaping"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

const (
	// maxHeld bounds the bytes that are on their way to one host. Senders stop at
	// half of it, and ask again after heldRetry.
	maxHeld   = 16 << 20
	heldRetry = time.Millisecond
)

// shaper gives a real link the switch's shape. It paces what the link sends, and
// delays what it receives. The kernel's netem is a module that a user cannot load.
type shaper struct {
	link.Pacer
	sw      *vethSwitch
	out, in shaping.Cable
	alarm   *time.Timer
	bytes   atomic.Int64 // in held
	full    atomic.Uint64

	// Only Receive uses these.
	held  []heldPacket
	batch []link.Packet
}

type heldPacket struct {
	link.Packet
	due time.Time
}

func newShaper(l link.Link, sw *vethSwitch, mac roce.MAC) *shaper {
	s := &shaper{Pacer: l.(link.Pacer), sw: sw, alarm: time.AfterFunc(time.Hour, l.Wake)}
	s.alarm.Stop()
	sw.shapers.Store(mac, s)
	return s
}

// Unwrap implements [link.Wrapper].
func (s *shaper) Unwrap() link.Link { return s.Pacer }

// Room implements [link.Pacer].
func (s *shaper) Room(h roce.Header) (bytes int, retry time.Duration) {
	if bytes, retry = s.Pacer.Room(h); bytes <= 0 || h.DstMAC == h.SrcMAC {
		return bytes, retry
	}
	if to, ok := s.sw.shapers.Load(h.DstMAC); ok {
		if bytes = min(bytes, maxHeld/2-int(to.(*shaper).bytes.Load())); bytes <= 0 {
			return 0, heldRetry
		}
	}
	room, retry := s.sw.shape.Load().Room(&s.out)
	return min(bytes, room), retry
}

// Send implements [link.Link].
func (s *shaper) Send(packets []link.Packet) (int, error) {
	n, err := s.Pacer.Send(packets)
	for i, shape := 0, s.sw.shape.Load(); i < n && shape.Bandwidth != 0; i++ {
		if h := &packets[i].Header; h.DstMAC != h.SrcMAC {
			shape.Book(&s.out, time.Now(), h.IPLen()+len(packets[i].Data))
		}
	}
	return n, err
}

// Receive implements [link.Link].
func (s *shaper) Receive() []link.Packet {
	packets, shape := s.Pacer.Receive(), s.sw.shape.Load()
	if *shape == (shaping.Shape{}) && len(s.held) == 0 {
		return packets
	}
	now := time.Now()
	s.batch = s.batch[:0]
	for _, p := range packets {
		switch size := p.Header.IPLen() + len(p.Data); {
		case p.Looped:
			s.batch = append(s.batch, p)
		case !shape.Passes(size):
		case s.bytes.Load()+int64(len(p.Data)) > maxHeld:
			s.full.Add(1)
		default:
			_, end := shape.Book(&s.in, now, size)
			p.Data = slices.Clone(p.Data)
			s.held = append(s.held, heldPacket{p, end.Add(shape.Latency)})
			s.bytes.Add(int64(len(p.Data)))
		}
	}
	for len(s.held) > 0 && !s.held[0].due.After(now) {
		s.batch = append(s.batch, s.held[0].Packet)
		s.bytes.Add(-int64(len(s.held[0].Data)))
		s.held[0], s.held = heldPacket{}, s.held[1:]
	}
	if len(s.held) > 0 {
		s.alarm.Reset(s.held[0].due.Sub(now))
	}
	return s.batch
}

// Drops implements [link.DropCounter].
func (s *shaper) Drops() link.Drops {
	drops := s.Pacer.(link.DropCounter).Drops()
	drops.ReceiveFull += s.full.Load()
	return drops
}

// Close implements [link.Link].
func (s *shaper) Close() error {
	s.alarm.Stop()
	s.bytes.Store(0) // so that it holds no sender back
	return s.Pacer.Close()
}
