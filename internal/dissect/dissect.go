// Package dissect finds the RoCEv2 packets in a frame, checks them and describes them.
package dissect

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

const bthLen, madHeaderLen = 12, 24

// filledTo is how far a packet that is cut is filled up with zeros, to be parsed: past
// the end of any header or CM message.
const filledTo = 320

var be = binary.BigEndian

// Frame is one record of a capture.
type Frame struct {
	Number int // from 1, as Wireshark counts
	Time   time.Time
	Link   LinkType
	Data   []byte
	// Length is the size on the wire, if the snap length made Data shorter.
	Length int
	// Interface is the index of its interface in a pcapng file.
	Interface int
}

// Verdict is what is known of a packet's ICRC.
type Verdict string

// The verdicts.
const (
	ICRCGood      Verdict = "ok"
	ICRCBad       Verdict = "bad"
	ICRCUnchecked Verdict = "unchecked" // the packet is not all there
)

// Packet is a RoCEv2 packet and what is wrong with it. Its Payload points into
// the frame, and is nil if the packet is Cut.
type Packet struct {
	roce.Packet
	Header roce.Header // its VLAN is the outermost tag
	VLANs  []uint16    // outermost first

	Frame int
	// Segment counts the packets of a super-frame from 1. It is otherwise 0.
	Segment int
	// Rest is how many bytes of a super-frame follow this packet, if the snap length has left no
	// BTH of them. Where it has hidden the packet's own end too, Size includes them instead.
	Rest int
	Time time.Time
	// Size is the length of the payload on the wire.
	Size int
	// HasBTH and HasHeaders say how much of the embedded packet is set: the
	// base header, and the extension headers too.
	HasBTH, HasHeaders bool
	// Cut means that the snap length has removed the packet's end.
	Cut bool
	// CM is the connection manager's message in the payload, if there is one.
	CM mad.Message
	// ECE is that message's vendor options.
	ECE mad.ECE
	// CutCM says which message it is if the packet is Cut, and so CM is nil.
	CutCM mad.Attribute
	// StartOfCM is that message with zeros for what is missing, if its IDs are there.
	StartOfCM mad.Message

	ICRC Verdict
	// Mistake is the sender's error that would give this bad ICRC, if one does.
	Mistake string
	// Malformed says why a receiver would refuse the packet, its ICRC apart.
	Malformed string
	// Reason is what a device would count it as, if that is known without its QP.
	Reason drop.Reason
}

// Dissect calls yield with each RoCEv2 packet in a frame: one, or several for a
// super-frame. It returns what kind of frame it was.
func Dissect(f Frame, yield func(*Packet)) Kind { return new(Packet).Dissect(f, yield) }

// Dissect is [Dissect] without an allocation for each frame: yield may get p itself.
func (p *Packet) Dissect(f Frame, yield func(*Packet)) Kind {
	n, kind := StripLink(f.Link, f.Data)
	if kind != KindRoCEv2 {
		return kind
	}
	*p = Packet{Frame: f.Number, Time: f.Time, VLANs: n.VLANs, ICRC: ICRCUnchecked}
	d, isRoCE := diagnose.Headers(&p.Header, n.Data, max(f.Length-len(f.Data), 0))
	p.Header.SrcMAC, p.Header.DstMAC, p.Header.VLAN = n.SrcMAC, n.DstMAC, n.Tag
	switch {
	case !isRoCE:
		return KindOther
	case d.Reason == drop.BadFrame:
		return KindTooShort
	case d.Reason != drop.None:
		p.Reason, p.Malformed = d.Reason, d.Explain()
	case n.DstMAC == diagnose.Broadcast && !p.Header.Dst.IsMulticast():
		r := diagnose.Refusal{Reason: drop.BroadcastMAC, Header: p.Header}
		p.Reason, p.Malformed = r.Reason, r.Explain()
	}
	switch {
	case !p.headersFitICRC():
		p.dissect(d.Transport, d.Length)
		yield(p)
	case len(d.Transport) == d.Length && roce.Verify(&p.Header, d.Transport):
		p.ICRC = ICRCGood
		p.dissect(d.Transport, d.Length)
		yield(p)
	default:
		p.split(d.Transport, d.Length, yield)
	}
	return KindRoCEv2
}

// headersFitICRC reports whether the IP and UDP headers are right as far as the ICRC covers them.
func (p *Packet) headersFitICRC() bool {
	return p.Reason == drop.None || p.Reason == drop.BroadcastMAC || p.Reason == drop.BadIPChecksum || p.Reason == drop.ShortFrame
}

// split yields the packets of a datagram that is not one good packet. In a
// super-frame, which segmentation offload has yet to cut up or GRO has joined,
// all but the last have one size. Their IP IDs count up or are all the same.
func (p *Packet) split(transport []byte, length int, yield func(*Packet)) {
	size := segmentSize(&p.Header, transport)
	if size == 0 {
		p.dissect(transport, length)
		yield(p)
		return
	}
	for i := 0; i == 0 || i*size+bthLen <= len(transport); i++ {
		s, b := *p, transport[i*size:min((i+1)*size, len(transport))]
		if s.Segment = i + 1; s.Header.Dst.Is4() && !roce.Verify(&s.Header, b) {
			s.Header.ID += uint16(i)
		}
		if next := (i + 1) * size; next+bthLen > len(transport) && next+bthLen <= length {
			s.Rest = length - next
		}
		s.dissect(b, min(size, length-i*size))
		yield(&s)
	}
}

// segmentSize returns where a second packet starts in transport, or 0. The sign
// is a BTH with the first one's P_Key that either follows a good ICRC or goes
// on with the same QP's next PSN.
func segmentSize(h *roce.Header, transport []byte) int {
	var first, second roce.Packet
	if _ = first.Parse(transport); len(transport) < bthLen || !first.Opcode.Valid() {
		return 0
	}
	for n := first.Opcode.HeaderLen() + roce.ICRCLen; n <= min(roce.MaxTransportLen, len(transport)-bthLen); n += 4 {
		if be.Uint16(transport[n+2:]) != first.PKey {
			continue
		}
		_ = second.Parse(transport[n : n+bthLen])
		follows := second.DestQP == first.DestQP && second.PSN == first.PSN.Add(1)
		if second.Opcode.Valid() && (follows || roce.Verify(h, transport[:n])) {
			return n
		}
	}
	return 0
}

// dissect fills p in from b, the bytes captured of a packet that had length.
func (p *Packet) dissect(b []byte, length int) {
	captured := len(b)
	if p.Cut = captured < length; p.Cut {
		b = append(b[:captured:captured], make([]byte, min(length, max(captured, filledTo))-captured)...)
	} else if p.ICRC != ICRCGood && p.headersFitICRC() {
		p.checkICRC(b)
	}
	err := p.Parse(b)
	p.HasBTH = captured >= bthLen
	p.HasHeaders = err == nil && captured >= p.Opcode.HeaderLen()
	if p.Size = len(p.Payload); err == nil {
		p.Size += length - len(b)
	}
	if p.Cut {
		if p.isGSI() && captured >= p.Opcode.HeaderLen()+madHeaderLen {
			if attr, err := mad.Peek(p.Payload); err == nil {
				p.CutCM, p.StartOfCM = attr, startOfCM(p.Payload, captured-p.Opcode.HeaderLen())
			}
		}
		p.Payload = nil
	}
	reason := diagnose.BTH(&p.Packet, err)
	switch {
	case p.Malformed != "" || p.Cut && !p.HasBTH:
	case reason != drop.None:
		p.Reason, p.Malformed = reason, diagnose.Transport(reason, &p.Header, b)
	case length%4 != 0:
		p.Malformed = "the payload is not padded to four bytes"
	case p.Size > roce.MaxPayload && !p.Cut:
		p.Malformed = "the payload is larger than any path MTU"
	case p.Size > 0 && !p.Opcode.Traits().Any(roce.HasPayload) && !p.Cut:
		p.Malformed = "this opcode carries no payload"
	case p.PKey&0x7fff == 0: // which is no partition's
		p.Reason, p.Malformed = drop.BadPKey, diagnose.Transport(drop.BadPKey, &p.Header, b)
	case p.isGSI() && !p.Cut:
		p.dissectMAD()
	}
	if p.ICRC == ICRCBad && (p.Reason == drop.None || p.Reason == drop.BadPKey) {
		p.Reason = drop.BadICRC
	}
}

// startOfCM parses a copy of a MAD of which some bytes were captured. It leaves out
// what may be only part of a field.
func startOfCM(b []byte, captured int) mad.Message {
	const ids, longestField = 8, 8
	if captured < madHeaderLen+ids {
		return nil
	}
	clear(b[min(captured&^(longestField-1), len(b)):])
	m, _ := mad.Parse(b)
	return m.Message
}

func (p *Packet) isGSI() bool { return p.Opcode.Service() == roce.ServiceUD && p.DestQP == roce.GSIQPN }

// Obscured reports whether the snap length has removed what a summary depends on.
func (p *Packet) Obscured() bool {
	return p.Cut && (!p.HasBTH || p.isGSI() || !p.HasHeaders && p.Opcode.Traits().Any(roce.HasAETH))
}

func (p *Packet) checkICRC(b []byte) {
	switch {
	case len(b) < bthLen+roce.ICRCLen:
	case roce.Verify(&p.Header, b):
		p.ICRC = ICRCGood
	default:
		p.ICRC, p.Mistake = ICRCBad, diagnose.ICRCMistake(&p.Header, b)
	}
}

func (p *Packet) dissectMAD() {
	m, err := mad.Parse(p.Payload)
	switch {
	case errors.Is(err, mad.ErrClass): // other managers may use QP1
	case err != nil:
		p.Malformed = err.Error()
	case p.QKey != roce.GSIQKey:
		p.CM, p.ECE, p.Malformed = m.Message, m.ECE(), fmt.Sprintf("the Q_Key is %#x, and QP1 needs %#x", p.QKey, uint32(roce.GSIQKey))
	default:
		p.CM, p.ECE = m.Message, m.ECE()
	}
}
