package doctor

import (
	"encoding/binary"
	"net/netip"

	"github.com/gorxe/gorxe/internal/checksum"
)

const (
	ipv4Len     = 20
	ipv6Len     = 40
	fragmentLen = 8 // IPv6's fragment header
	icmpLen     = 8

	protoICMP     = 1
	protoUDP      = 17
	protoFragment = 44
	protoICMPv6   = 58

	hopLimit = 64
)

// datagram is an IP packet to send, or a fragment of one.
type datagram struct {
	src, dst netip.Addr
	protocol uint8
	class    uint8
	payload  []byte

	id     uint16
	offset int
	more   bool
}

func (d *datagram) isFragment() bool { return d.more || d.offset > 0 }

// marshal encodes the datagram. Unless it is a fragment, no router may cut it.
func (d *datagram) marshal() []byte {
	be, more := binary.BigEndian, uint16(0)
	if d.more {
		more = 1
	}
	if d.dst.Is4() {
		fragment := uint16(0x4000)
		if d.isFragment() {
			fragment = more<<13 | uint16(d.offset/8)
		}
		b := be.AppendUint16([]byte{0x45, d.class}, uint16(ipv4Len+len(d.payload)))
		b = append(be.AppendUint16(be.AppendUint16(b, d.id), fragment), hopLimit, d.protocol, 0, 0)
		b = append(append(b, d.src.AsSlice()...), d.dst.AsSlice()...)
		be.PutUint16(b[10:], checksum.Of(b))
		return append(b, d.payload...)
	}
	next, extension := d.protocol, []byte(nil)
	if d.isFragment() {
		next = protoFragment
		extension = be.AppendUint32(be.AppendUint16([]byte{d.protocol, 0}, uint16(d.offset)|more), uint32(d.id))
	}
	b := append(be.AppendUint16([]byte{0x60 | d.class>>4, d.class << 4, 0, 0}, uint16(len(extension)+len(d.payload))), next, hopLimit)
	b = append(append(b, d.src.AsSlice()...), d.dst.AsSlice()...)
	return append(append(b, extension...), d.payload...)
}

// split encodes the datagram as fragments of at most size bytes.
func (d *datagram) split(size int) (packets [][]byte) {
	step := (size - ipv6Len - fragmentLen) &^ 7
	for offset := 0; offset < len(d.payload); offset += step {
		part, end := *d, min(offset+step, len(d.payload))
		part.payload, part.offset, part.more = d.payload[offset:end], offset, end < len(d.payload)
		packets = append(packets, part.marshal())
	}
	return packets
}
