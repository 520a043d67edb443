// Package timelinetest makes up traffic between two hosts, for tests of what records it.
package timelinetest

import (
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// Pair is the hosts "a" and "b" on a timeline. On connection n, QP 100+n of a sends to
// QP 200+n of b. Each packet takes a microsecond.
type Pair struct {
	*timeline.Timeline
	Now time.Time

	a, b link.Tap
	next map[int]roce.PSN
	id   uint16
}

// NewPair returns a pair on a timeline that keeps limit entries whole.
func NewPair(limit int) *Pair {
	t := timeline.New(limit)
	return &Pair{Timeline: t, Now: time.Unix(1700000000, 0), a: t.Tap("a", roce.MAC{1}), b: t.Tap("b", roce.MAC{2}), next: map[int]roce.PSN{}}
}

// Send sends the next request of a connection, with 8 bytes. It arrives when arrive is called.
func (p *Pair) Send(conn int) (arrive func()) {
	p.next[conn]++
	return p.Repeat(conn)
}

// Repeat sends the last request again.
func (p *Pair) Repeat(conn int) (arrive func()) {
	return p.put(conn, false, roce.Packet{Opcode: roce.SendOnly, AckReq: true, DestQP: uint32(200 + conn), Payload: make([]byte, 8)})
}

// Answer sends an ACK or a NAK for the last request, which arrives.
func (p *Pair) Answer(conn int, s roce.Syndrome) {
	p.put(conn, true, roce.Packet{Opcode: roce.Ack, DestQP: uint32(100 + conn), Syndrome: s})()
}

// Exchange sends n requests, which arrive and are acknowledged.
func (p *Pair) Exchange(conn, n int) {
	for range n {
		p.Send(conn)()
		p.Answer(conn, 0)
	}
}

func (p *Pair) put(conn int, back bool, packet roce.Packet) (arrive func()) {
	p.id++
	p.Now = p.Now.Add(time.Microsecond)
	from, to, h := p.a, p.b, roce.Header{
		Src: netip.AddrFrom4([4]byte{192, 0, 2, 1}), Dst: netip.AddrFrom4([4]byte{192, 0, 2, 2}),
		SrcMAC: roce.MAC{1}, DstMAC: roce.MAC{2}, ID: p.id, SrcPort: uint16(conn),
	}
	if back {
		from, to, h.Src, h.Dst, h.SrcMAC, h.DstMAC = to, from, h.Dst, h.Src, h.DstMAC, h.SrcMAC
	}
	packet.PKey, packet.PSN = roce.DefaultPKey, p.next[conn]
	sent := link.Packet{Header: h, Data: packet.Append(make([]byte, 0, 32), &h)}
	from(link.Record{Time: p.Now, Direction: link.Sent, Packet: sent})
	return func() { to(link.Record{Time: p.Now, Direction: link.Received, Packet: sent}) }
}
