package decode

import (
	"fmt"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/recent"
	"github.com/gorxe/gorxe/roce"
)

// maxTunnels is how many tunnels are opened in one frame, such as a mirror's and an overlay's.
const maxTunnels = 4

// item is a packet without its payload, or a pause frame with the packet's Frame and Time.
type item struct {
	dissect.Packet
	pause  *pauseFrame
	via    tunnel // the innermost
	isCopy bool
	lost   bool
	// sighting is its number among the packets that may have copies, or 0.
	sighting int
}

// stream turns a capture's frames into items. It holds them back until their copies are known.
type stream struct {
	reader *Reader
	totals *Totals
	copies *copies
	packet dissect.Packet // the one that is being read

	held        []item // a ring
	first, size int
	// start is the time of the first frame, and now that of the latest.
	start, now time.Time

	// longest is the longest frame so far, and cutTo that at which a mirror has cut one.
	longest, cutTo int
	nextSeq        recent.Map[tunnel, uint32]
	lastPause      item
}

func newStream(r *Reader, totals *Totals) *stream {
	return &stream{reader: r, totals: totals, copies: newCopies()}
}

// read takes in one more frame.
func (s *stream) read() error {
	f, err := s.reader.Next()
	if err != nil {
		return err
	}
	if s.now = f.Time; f.Number == 1 {
		s.start = f.Time
	}
	kind := s.addFrame(f)
	if s.totals.frames[kind]++; kind == dissect.KindUnknownLink {
		s.totals.unknownLink = f.Link
	}
	return nil
}

// addFrame opens the tunnels in a frame, and adds what is inside.
func (s *stream) addFrame(f dissect.Frame) dissect.Kind {
	in := inletOf(f)
	var via, outermost tunnel
	for depth := 0; ; depth++ {
		n, kind := dissect.StripLink(f.Link, f.Data)
		ip, isIP := parseIP(n)
		var o opened
		var isTunnel bool
		if isIP {
			o, isTunnel = openIP(&ip)
		} else if kind == dissect.KindOther {
			o, isTunnel = opened{}.searching(n.Data)
		}
		if isTunnel && depth < maxTunnels {
			if !isIP {
				o.name = fmt.Sprintf("EtherType-%#04x", n.EtherType)
			}
			if f.Link, f.Data, via = o.link, o.data, o.tunnel; depth == 0 {
				outermost = via
				s.countTunnel(&o)
			}
			continue
		}
		// A tunnel may carry only the start of a frame without a sign, and so does its first fragment.
		if depth > 0 || s.cutByMirror(f, &ip) {
			f.Length = len(f.Data) + ip.Missing
		}
		if kind = s.packet.Dissect(f, func(p *dissect.Packet) { s.addPacket(p, in, outermost, via) }); kind != dissect.KindOther {
			return kind
		}
		if pause := parsePause(n); pause != nil {
			s.addPause(f, pause)
		} else {
			other := kindOfTraffic(n, &ip, isIP)
			other.tunnel = via.name
			s.totals.other.add(other)
		}
		return kind
	}
}

// cutByMirror reports whether a frame that was captured whole lacks its end because a mirror port
// passes on only so many bytes, and not because its sender has put a wrong length in it.
func (s *stream) cutByMirror(f dissect.Frame, ip *ipPacket) bool {
	const headers = 64 // a sender may count some of them twice
	s.longest = max(s.longest, len(f.Data))
	length := len(ip.Payload) + ip.Missing
	if ip.Missing == 0 || f.Length > len(f.Data) || len(f.Data) < s.longest || len(ip.Payload) < udpLen ||
		int(be.Uint16(ip.Payload[4:])) != length || length%4 != 0 || length > udpLen+roce.MaxTransportLen {
		return false
	}
	if ip.Missing > headers {
		s.cutTo = len(f.Data)
	}
	return len(f.Data) == s.cutTo
}

// countTunnel counts a tunnel's frame, and those that its sequence number shows to be missing.
func (s *stream) countTunnel(o *opened) {
	const longestGap = 1 << 20 // beyond which it has started anew
	if _, known := s.totals.tunnels[o.name]; known || len(s.totals.tunnels) < maxKindsShown {
		s.totals.tunnels[o.name]++
	}
	if !o.numbered {
		return
	}
	session := tunnel{name: o.name, from: o.from, id: o.id}
	next, known := s.nextSeq.Get(session)
	switch ahead := int(int32(o.seq - next)); {
	case !known || ahead > longestGap || ahead < -longestGap:
	case ahead < 0: // it is late, or a copy
		if ahead < -1 && s.totals.tunnelGaps > 0 {
			s.totals.tunnelGaps--
		}
		return
	default:
		s.totals.tunnelGaps += ahead
	}
	s.nextSeq.Put(session, o.seq+1)
}

func (s *stream) addPacket(p *dissect.Packet, in inlet, outermost, via tunnel) {
	s.totals.verdicts[p.ICRC]++
	if p.Obscured() {
		s.totals.obscured++
	}
	it := s.push()
	*it = item{via: via}
	it.Packet = *p
	if it.Payload = nil; p.HasBTH {
		it.sighting = s.copies.add(p, in, outermost)
	}
}

func (s *stream) addPause(f dissect.Frame, pause *pauseFrame) {
	const copyDelay = time.Microsecond // a port repeats a pause only when it runs out
	it, last := s.push(), &s.lastPause
	*it = item{Packet: dissect.Packet{Frame: f.Number, Time: f.Time}, pause: pause}
	it.isCopy = last.pause != nil && *last.pause == *pause && f.Time.Sub(last.Time).Abs() <= copyDelay
	*last = *it
}

func (s *stream) push() *item {
	if s.size == len(s.held) {
		grown := make([]item, max(16, s.size+s.size/2))
		copy(grown[copy(grown, s.held[s.first:]):], s.held[:s.first])
		s.held, s.first = grown, 0
	}
	s.size++
	return &s.held[(s.first+s.size-1)%len(s.held)]
}

// pop returns the oldest item if it has been held long enough, or if all are wanted.
// It is valid until the next read.
func (s *stream) pop(all bool) *item {
	if s.size == 0 {
		return nil
	}
	it := &s.held[s.first]
	if !all && s.size <= judgeAfter && s.now.Sub(it.Time).Abs() <= holdTime {
		return nil
	}
	s.first, s.size = (s.first+1)%len(s.held), s.size-1
	if it.sighting != 0 {
		s.copies.countVotes(all, s.now, it.sighting)
		if it.isCopy = s.copies.judge(it.sighting); it.isCopy {
			s.totals.copies++
		}
	}
	return it
}

// end returns the latest time at which the capture is known to have run.
func (s *stream) end() time.Time {
	if s.reader.stopped.After(s.now) {
		return s.reader.stopped
	}
	return s.now
}
