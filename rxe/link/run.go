package link

import (
	"encoding/binary"
	"sync"

	"github.com/gorxe/gorxe/roce"
)

// RunCarrier is a [Link] that keeps runs of packets together, and leaves out the ICRC
// of those that meet no wire. Its Send also takes a [Packet] with a Segment or that is
// Unsealed, may fill in the ICRCs of the latter and change those of a run until it returns, and counts
// each packet of a run in its result. Its Receive gives single packets with their ICRCs, like any other.
type RunCarrier interface {
	Link
	// ReceiveRuns is Receive for a caller that takes runs and unsealed packets.
	ReceiveRuns() []Packet
	// Self returns the link. That tells it from a wrapper which has these methods
	// only because it embeds it, and whose Send expects single packets.
	Self() Link
}

// Runs returns l if that is a [RunCarrier], and otherwise an adapter that gives l
// single packets with their ICRCs.
func Runs(l Link) RunCarrier {
	if carrier, ok := l.(RunCarrier); ok && carrier.Self() == l {
		return carrier
	}
	return &splitter{l}
}

type splitter struct{ Link }

func (s *splitter) Send(runs []Packet) (int, error) { return sendSplit(runs, s.Link.Send) }
func (s *splitter) ReceiveRuns() []Packet           { return s.Receive() }
func (s *splitter) Self() Link                      { return s }

// Run returns the packets in p, which is one unless it has a Segment.
func (p *Packet) Run() roce.Run { return roce.Run{Data: p.Data, Segment: p.Segment} }

// Take removes up to n packets from the front of a run, and returns them. Data is
// empty once all are taken.
func (p *Packet) Take(n int) Packet {
	head, rest := p.Run().Cut(n)
	taken := *p
	if taken.Data, p.Data = head.Data, rest.Data; len(head.Data) <= p.Segment {
		taken.Segment, taken.HasAltID = 0, p.HasAltID && p.AltID != p.Header.ID
	}
	if len(p.Data) <= p.Segment {
		p.Segment = 0
	}
	if p.Header.Dst.Is4() {
		p.Header.ID += uint16(n)
	}
	return taken
}

// Seal fills in the ICRCs of a packet or run that is Unsealed.
func (p *Packet) Seal() {
	if p.Unsealed {
		p.Run().Seal(&p.Header)
		p.Unsealed = false
	}
}

// Split appends the packets of the runs to packets, one by one and with their ICRCs.
func Split(packets, runs []Packet) []Packet {
	for i := range runs {
		run := runs[i]
		if run.Seal(); run.Segment == 0 {
			packets = append(packets, run)
			continue
		}
		for len(run.Data) > 0 {
			packets = append(packets, run.Take(1))
		}
	}
	return packets
}

var splitLists = sync.Pool{New: func() any { return new([]Packet) }}

// sendSplit calls send with what [Split] makes of the runs.
func sendSplit(runs []Packet, send func([]Packet) (int, error)) (int, error) {
	if areSplit(runs) {
		return send(runs)
	}
	list, _ := splitLists.Get().(*[]Packet)
	defer splitLists.Put(list)
	*list = Split((*list)[:0], runs)
	return send(*list)
}

func areSplit(runs []Packet) bool {
	for i := range runs {
		if runs[i].Segment != 0 || runs[i].Unsealed {
			return false
		}
	}
	return true
}

// split is [Split] for a Receive, with a list that it reuses.
func split(list *[]Packet, runs []Packet) []Packet {
	if areSplit(runs) {
		return runs
	}
	*list = Split((*list)[:0], runs)
	return *list
}

// Count returns how many packets the runs hold.
func Count(runs []Packet) (packets int) {
	for i := range runs {
		packets += runs[i].Run().Len()
	}
	return packets
}

// ValidRun reports whether p is one packet, or a run that keeps the rules of [Packet.Segment].
func (p *Packet) ValidRun() bool {
	if p.Segment == 0 {
		return true
	}
	if p.Segment < minSegment || len(p.Data) <= p.Segment {
		return false
	}
	// The service, and the destination QP.
	const same = 0xe0<<56 | roce.MulticastQPN
	first := binary.BigEndian.Uint64(p.Data) & same
	for at := p.Segment; at < len(p.Data); at += p.Segment {
		if len(p.Data)-at < minSegment || binary.BigEndian.Uint64(p.Data[at:])&same != first {
			return false
		}
	}
	service := roce.Opcode(p.Data[0]).Service()
	return service == roce.ServiceRC || service == roce.ServiceUC
}
