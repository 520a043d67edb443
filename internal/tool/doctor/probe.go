package doctor

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/gorxe/gorxe/internal/checksum"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// A prober asks three kinds of question, none of which leaves state at the peer.
//
// A DREQ for a connection that does not exist draws a DREP from any connection
// manager, with no listener needed. It has a fixed size, but Linux and gorxe take
// padding after its UDP datagram, which tries the path to the peer. For other peers
// its Ethernet frame is padded, which tries the switches up to the first router.
//
// A REQ for port 0, where nothing can listen, draws a REJ. Its reason tells whether
// the peer objects to the path MTU.
//
// An ICMP echo draws an answer of its own size from the peer's IP stack, and so
// tries the whole path both ways. Sent in fragments it arrives whatever the path
// takes, and the way in which the answer is cut shows the peer's MTU.
//
// A prober has a socket of its own, beside the device, in order to see what the
// device would discard: ICMP errors and packets with a wrong ICRC.

const (
	// snapLen holds a MAD with its headers. Of other packets the start is enough.
	snapLen = 512

	// A first contact is tried contactTries times, contactWait apart.
	contactTries = 6
	contactWait  = 500 * time.Millisecond
	// A question counts as lost once lossTries small ones that followed it have
	// been answered, each overtake before it.
	lossTries = 5
	overtake  = 15 * time.Millisecond
)

var errWentSilent = errors.New("the peer stopped answering")

// question makes the packets of one question, whose answer will carry tag.
type question func(tag uint16) [][]byte

type answer struct {
	// size is that of the answer or of its first fragment.
	size       int
	fragmented bool
	dscp       uint8
	// reason is that of a REJ.
	reason mad.RejectReason
}

// complaint is an ICMP error about a question.
type complaint struct {
	from netip.Addr
	// noPort marks "port unreachable", and mtu is set in "packet too big".
	noPort bool
	mtu    int
}

type prober struct {
	conn     net.PacketConn
	nextHop  net.Addr
	src, dst netip.Addr
	// class is the traffic class of every question.
	class uint8
	// hops is the hop limit of CM messages.
	hops uint8
	// nonce tells this prober's answers from those of others.
	nonce   uint16
	lastTag uint16
	lastID  uint16

	answers map[uint16]answer
	// tails counts the ICMP fragments from the peer that were not the first.
	tails int
	// refused is about a DREQ, and tooBig about any question.
	refused, tooBig complaint
	// quotes has the first from each host for each port.
	quotes  []quote
	badICRC bool
	mistake string
}

func newProber(conn net.PacketConn, nextHop net.Addr, src, dst netip.Addr) *prober {
	return &prober{
		conn: conn, nextHop: nextHop, src: src, dst: dst, hops: hopLimit,
		nonce: uint16(rand.Uint32()), lastID: uint16(rand.Uint32()), answers: map[uint16]answer{},
	}
}

func (p *prober) srcPort() uint16 { return 0xc000 | p.nonce }

// message returns the IP packet of a CM message. If that has less than size bytes,
// zeros after the UDP datagram make up for it.
func (p *prober) message(tag uint16, m mad.Message, size int) []byte {
	p.lastID++
	h := roce.Header{
		Src: p.src, Dst: p.dst, TrafficClass: p.class, HopLimit: p.hops,
		ID: p.lastID, IPFlags: roce.DontFragment, SrcPort: p.srcPort(),
	}
	h.Surplus = uint16(max(size-p.messageSize(), 0))
	packet := roce.Packet{
		Opcode: roce.SendOnly.In(roce.ServiceUD), PKey: roce.DefaultPKey,
		DestQP: roce.GSIQPN, SrcQP: roce.GSIQPN, QKey: roce.GSIQKey,
		Payload: mad.MAD{TID: uint64(p.nonce)<<16 | uint64(tag), Message: m}.Append(nil),
	}
	transport := packet.Append(nil, &h)
	return slices.Concat(h.AppendIP(nil, len(transport)), transport, make([]byte, h.Surplus))
}

// messageSize returns the size of a CM message's IP packet, without padding.
func (p *prober) messageSize() int {
	return (&roce.Header{Dst: p.dst}).IPLen() + roce.SendOnly.In(roce.ServiceUD).HeaderLen() + mad.Size + roce.ICRCLen
}

// dreq returns a question whose IP packet is padded to size bytes.
func (p *prober) dreq(size int) question {
	return func(tag uint16) [][]byte {
		// To hit a real connection, 64 random bits and the QP number would have to match.
		return [][]byte{p.message(tag, &mad.DREQ{LocalID: rand.Uint32(), RemoteID: rand.Uint32()}, size)}
	}
}

// framedDREQ returns a question whose frame is padded as if it held size bytes.
func (p *prober) framedDREQ(size int) question {
	return func(tag uint16) [][]byte {
		b := p.dreq(0)(tag)[0]
		return [][]byte{append(b, make([]byte, max(size-len(b), 0))...)}
	}
}

// rejectsMTU reports whether the peer turns down a request for its path MTU.
func (p *prober) rejectsMTU(ctx context.Context, mtu roce.MTU) (bool, error) {
	req := &mad.REQ{
		LocalID: rand.Uint32(), GUID: rand.Uint64(), QPN: 2, ServiceID: mad.NewServiceID(mad.PortSpaceTCP, 0),
		PKey: roce.DefaultPKey, PathMTU: mtu,
		Primary: mad.Path{
			LocalLID: mad.PermissiveLID, RemoteLID: mad.PermissiveLID, LocalGID: p.src, RemoteGID: p.dst,
			TrafficClass: p.class, HopLimit: hopLimit,
		},
	}
	mad.IPHeader{Src: netip.AddrPortFrom(p.src, p.srcPort()), Dst: p.dst}.Append(req.PrivateData[:0])
	a, err := p.ask(ctx, func(tag uint16) [][]byte { return [][]byte{p.message(tag, req, 0)} }, p.dreq(0))
	return a.reason == mad.RejectInvalidMTU, err
}

// checksummedDREQ is a question for IPv6, where a host without a RoCE device
// discards the usual zero checksum before it can complain of the closed port.
func (p *prober) checksummedDREQ(tag uint16) [][]byte {
	b := p.dreq(0)(tag)[0]
	p.addChecksum(b[ipv6Len:])
	return [][]byte{b}
}

func (p *prober) addChecksum(udp []byte) {
	covered := append(append(p.src.AsSlice(), p.dst.AsSlice()...), udp[4], udp[5], 0, protoUDP)
	binary.BigEndian.PutUint16(udp[6:], cmp.Or(checksum.Of(append(covered, udp...)), 0xffff))
}

// echo returns a question that is an IP packet of size bytes, cut into fragments
// of at most fragmentSize bytes unless that is 0.
func (p *prober) echo(size, fragmentSize int) question {
	return func(tag uint16) [][]byte {
		p.lastID++
		d := datagram{src: p.src, dst: p.dst, class: p.class, id: p.lastID, protocol: protoICMP}
		m, headerLen, pseudoHeader := icmp.Message{Type: ipv4.ICMPTypeEcho}, ipv4Len, []byte(nil)
		if p.dst.Is6() {
			d.protocol, m.Type, headerLen = protoICMPv6, ipv6.ICMPTypeEchoRequest, ipv6Len
			pseudoHeader = icmp.IPv6PseudoHeader(p.src.AsSlice(), p.dst.AsSlice())
		}
		m.Body = &icmp.Echo{ID: int(p.nonce), Seq: int(tag), Data: make([]byte, max(size-headerLen-icmpLen, 0))}
		d.payload, _ = m.Marshal(pseudoHeader) // It fails only for an unknown type.
		if fragmentSize > 0 {
			return d.split(fragmentSize)
		}
		return [][]byte{d.marshal()}
	}
}

func (p *prober) newTag() uint16 {
	p.lastTag++
	return p.lastTag
}

func (p *prober) send(q question, tag uint16) error {
	for _, packet := range q(tag) {
		// A veth reports a frame that its other end refuses, which a cable would lose.
		if _, err := p.conn.WriteTo(packet, p.nextHop); err != nil && !errors.Is(err, syscall.ENOBUFS) {
			return err
		}
	}
	return nil
}

// contact repeats q for a while, and returns its round trip, or 0 if no answer came.
func (p *prober) contact(ctx context.Context, q question) (time.Duration, error) {
	sent := map[uint16]time.Time{}
	for range contactTries {
		tag := p.newTag()
		sent[tag] = time.Now()
		if err := p.send(q, tag); err != nil {
			return 0, err
		}
		var rtt time.Duration
		answered, err := p.listen(ctx, contactWait, func() bool {
			for tag, at := range sent {
				if p.answered(tag) {
					rtt = max(time.Since(at), time.Microsecond)
				}
			}
			return rtt > 0
		})
		if answered || err != nil {
			return rtt, err
		}
	}
	return 0, nil
}

// ask returns the answer to q, or the zero answer if q is lost where control is
// not. A slow or lossy peer therefore does not pass for a limit on size.
func (p *prober) ask(ctx context.Context, q, control question) (answer, error) {
	tag := p.newTag()
	for range lossTries {
		if err := p.send(q, tag); err != nil {
			return answer{}, err
		}
		if rtt, err := p.contact(ctx, control); rtt == 0 {
			return answer{}, cmp.Or(err, errWentSilent)
		}
		if answered, err := p.listen(ctx, overtake, func() bool { return p.answered(tag) }); answered || err != nil {
			return p.answers[tag], err
		}
	}
	return answer{}, nil
}

func (p *prober) answered(tag uint16) bool { return p.answers[tag].size > 0 }

// listen takes packets in until done reports true or the time is over.
func (p *prober) listen(ctx context.Context, wait time.Duration, done func() bool) (bool, error) {
	if err := cmp.Or(ctx.Err(), p.conn.SetReadDeadline(time.Now().Add(wait))); err != nil {
		return false, err
	}
	for buf := make([]byte, snapLen); !done(); {
		n, _, err := p.conn.ReadFrom(buf)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return false, nil
		}
		if err != nil {
			return false, err
		}
		p.receive(buf[:n])
	}
	return true, nil
}

func (p *prober) receive(b []byte) {
	switch d, ok := dissect.ParseIP(b); {
	case !ok || d.Dst != p.src:
	case d.Protocol == protoICMP || d.Protocol == protoICMPv6:
		p.receiveICMP(&d)
	case d.Protocol == protoUDP && d.Src == p.dst:
		dissect.Dissect(dissect.Frame{Link: dissect.LinkRaw, Data: b}, func(packet *dissect.Packet) {
			if packet.ICRC == dissect.ICRCBad {
				p.badICRC, p.mistake = true, cmp.Or(packet.Mistake, p.mistake)
			} else if m, err := mad.Parse(packet.Payload); err == nil && m.TID>>16 == uint64(p.nonce) {
				a := answer{size: d.Size, dscp: d.TrafficClass >> 2}
				if rej, ok := m.Message.(*mad.REJ); ok {
					a.reason = rej.Reason
				}
				p.answers[uint16(m.TID)] = a
			}
		})
	}
}

func (p *prober) receiveICMP(d *dissect.IP) {
	if d.Offset > 0 {
		if d.Src == p.dst {
			p.tails++
		}
		return
	}
	m, err := icmp.ParseMessage(int(d.Protocol), d.Payload)
	if err != nil || len(d.Payload) < icmpLen {
		return
	}
	be := binary.BigEndian
	if echo, ok := m.Body.(*icmp.Echo); ok {
		isReply := m.Type == ipv4.ICMPTypeEchoReply || m.Type == ipv6.ICMPTypeEchoReply
		if isReply && d.Src == p.dst && echo.ID == int(p.nonce) {
			p.answers[uint16(echo.Seq)] = answer{size: d.Size, fragmented: d.More, dscp: d.TrafficClass >> 2}
		}
		return
	}
	quoted, ok := dissect.ParseIP(d.Payload[icmpLen:])
	if !ok || quoted.Dst != p.dst || len(quoted.Payload) < icmpLen {
		return
	}
	unreachable := m.Type == ipv4.ICMPTypeDestinationUnreachable || m.Type == ipv6.ICMPTypeDestinationUnreachable
	expired := m.Type == ipv4.ICMPTypeTimeExceeded || m.Type == ipv6.ICMPTypeTimeExceeded
	ours, port := quoted.Protocol == protoUDP && be.Uint16(quoted.Payload) == p.srcPort(), be.Uint16(quoted.Payload[2:])
	if ours && (expired || unreachable) {
		p.addQuote(quote{from: d.Src, port: port, dscp: quoted.TrafficClass >> 2})
	}
	const portUnreachable, fragmentationNeeded, portUnreachable6 = 3, 4, 4
	switch {
	case m.Type == ipv6.ICMPTypePacketTooBig || unreachable && p.dst.Is4() && m.Code == fragmentationNeeded:
		p.tooBig = complaint{from: d.Src, mtu: int(be.Uint16(d.Payload[6:]))}
	case unreachable && ours && port == roce.Port:
		noPort := p.dst.Is4() && m.Code == portUnreachable || p.dst.Is6() && m.Code == portUnreachable6
		p.refused = complaint{from: d.Src, noPort: noPort}
	}
}
