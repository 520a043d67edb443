package vswitch

import (
	"cmp"
	"math"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/runsize"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

const (
	// While the ring of a client on this host holds more than receiverBacklog, its senders wait
	// up to receiverTimeout with every receiverQuantum bytes. So a receiver that is slow loses
	// nothing, and one that has stopped costs them 2 s in all, however small their packets are.
	receiverQuantum = 64 << 10
	receiverBacklog = 2 << 20
	receiverTimeout = 20 * time.Millisecond

	// A link that has no room for linkTimeout gets the packets anyway.
	linkTimeout  = time.Second
	pollInterval = 100 * time.Microsecond
	// ownPriority is how long clients give way to the own device once that was held back.
	ownPriority = 2 * time.Millisecond

	// The teardown messages of a client are not repeated, so they leave at a pace that a peer can read.
	teardownBurst = 128
	teardownPause = 4 * time.Millisecond
)

// lane is the loop or the wire, as something that senders wait for.
type lane struct {
	// mu is held by the client that is next. A mutex serves those that wait long in order.
	mu sync.Mutex
	// stuck says that the link had no room for linkTimeout. It is guarded by mu.
	stuck bool
	// ownHeld is when the own device was last held back, unless it has sent since.
	ownHeld atomic.Pointer[time.Time]
}

func (s *Switch) laneOf(h *roce.Header) *lane {
	if s.addresses.Load().isLocal(h.Dst) {
		return &s.lanes[0]
	}
	return &s.lanes[1]
}

// Room implements [link.Pacer].
func (s *Switch) Room(h roce.Header) (int, time.Duration) {
	if s.pacer == nil {
		return attach.MaxRecord, 0
	}
	room, retry := s.pacer.Room(h)
	if s.attached.Load() > 0 {
		if l := s.laneOf(&h); room <= 0 {
			l.ownHeld.Store(new(time.Now()))
		} else if l.ownHeld.Load() != nil {
			l.ownHeld.Store(nil)
		}
	}
	return room, retry
}

// Send implements [link.Link].
func (s *Switch) Send(packets []link.Packet) (int, error) {
	for i := range packets {
		p := &packets[i]
		if destQP(p) != roce.GSIQPN {
			break // a batch is one QP's
		}
		s.admitMAD(s.own, p) // for its row; the own device needs no permission
	}
	if len(packets) > 0 && s.attached.Load() > 0 && roce.Opcode(packets[0].Data[0]).Service() != roce.ServiceRC {
		s.awaitReceiver(packets)
	}
	return s.runs.Send(packets)
}

// pump sends what a client puts in its ring, until that is empty and the client gone.
func (s *Switch) pump(m *member) error {
	ring, bell := m.files.ToDaemon, m.files.Bell
	record := make([]byte, 0, attach.MaxRecord)
	var packets []link.Packet
	for try, left := 0, attach.FileLen; left > 0; try++ {
		ending := m.ending.Load()
		shared, err := ring.Next()
		switch {
		case err != nil:
			return err
		case shared == nil && ending:
			return nil
		case shared == nil:
			if !bell.Spin(try) && ring.Sleep(ring.Position()) && !bell.Await() {
				m.channel.Close()
				m.ending.Store(true)
			}
			continue
		case ending:
			left -= len(shared) // a client that has hung up may still be writing
		}
		record = append(record[:0], shared...)
		ring.Release()
		if packets, err = attach.Decode(packets[:0], record); err != nil {
			return err
		}
		s.forward(s.admit(m, packets))
		try = -1
	}
	return nil
}

// forward sends packets that have one header, as fast as the link and a local receiver take them.
func (s *Switch) forward(packets []link.Packet) {
	if len(packets) > 0 {
		s.awaitReceiver(packets)
	}
	for len(packets) > 0 {
		n, room := 0, s.awaitRoom(&packets[0].Header)
		for ; n < len(packets) && room > len(packets[n].Data)-len(packets[n].Run().First()); n++ {
			room -= len(packets[n].Data)
		}
		if n > 0 {
			s.transmit(packets[:n])
			packets = packets[n:]
			continue
		}
		rest := packets[0] // a run, of which the link takes a part
		packets[0] = rest.Take((room + rest.Segment - 1) / rest.Segment)
		s.transmit(packets[:1])
		if packets[0] = rest; len(rest.Data) == 0 {
			packets = packets[1:]
		}
	}
}

func (s *Switch) transmit(packets []link.Packet) {
	n, _ := s.runs.Send(packets) // the client hears of the cause as an interface event
	s.traffic.sent(packets, n)
	s.traffic.failed.add(link.Count(packets)-n, &packets[len(packets)-1])
}

// awaitRoom returns how many bytes may be sent, which is at least one.
func (s *Switch) awaitRoom(h *roce.Header) int {
	if s.pacer == nil {
		return attach.MaxRecord
	}
	l := s.laneOf(h)
	l.mu.Lock()
	defer l.mu.Unlock()
	var since time.Time
	for {
		room, retry := s.pacer.Room(*h)
		if held := l.ownHeld.Load(); room > 0 && (held == nil || time.Since(*held) > ownPriority) {
			l.stuck = false
			return room
		}
		if since.IsZero() {
			since = time.Now()
		}
		if l.stuck = l.stuck || time.Since(since) > linkTimeout; l.stuck {
			return attach.MaxRecord
		}
		time.Sleep(max(retry, pollInterval))
	}
}

// awaitReceiver waits a moment if the packets are for a client on this host that is behind.
func (s *Switch) awaitReceiver(packets []link.Packet) {
	p := &packets[0]
	if !s.addresses.Load().isLocal(p.Header.Dst) {
		return
	}
	to := s.behind(destQP(p))
	if to == nil {
		return
	}
	if _, bytes := runsize.Measure(packets, math.MaxInt); to.sentBehind.Add(uint64(bytes)) < receiverQuantum {
		return
	}
	to.sentBehind.Store(0)
	for start := time.Now(); s.behind(destQP(p)) != nil && time.Since(start) < receiverTimeout; {
		time.Sleep(pollInterval)
	}
}

// behind returns the client with that QP if it is behind, and its ring not yet full.
func (s *Switch) behind(qpn uint32) *member {
	s.mu.RLock()
	defer s.mu.RUnlock()
	to := s.blocks[attach.Block(qpn)]
	if to == nil || to == s.own || to.files.FromDaemon.Queued() <= receiverBacklog || to.files.FromDaemon.Full() {
		return nil
	}
	return to
}

func (s *Switch) sendTeardowns(packets []link.Packet) {
	pause := min(teardownPause, time.Second/2/time.Duration(len(packets)/teardownBurst+1))
	macs := map[netip.Addr]roce.MAC{} // a peer may have moved since it connected
	for i := range packets {
		h := &packets[i].Header
		if _, known := macs[h.Dst]; !known {
			route, _ := s.LookupRoute(h.Src, h.Dst, packets[i].Interface, false) // without one the old MAC stays
			macs[h.Dst] = route.MAC
		}
		h.DstMAC = cmp.Or(macs[h.Dst], h.DstMAC)
		if s.transmit(packets[i : i+1]); (i+1)%teardownBurst == 0 {
			time.Sleep(pause)
		}
	}
}
