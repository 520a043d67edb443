package link

import (
	"encoding/binary"

	"github.com/gorxe/gorxe/internal/checksum"
	"github.com/gorxe/gorxe/roce"
)

// A super-frame is one set of Ethernet, IP and UDP headers followed by many whole
// RoCE packets, which the kernel cuts apart only if it has to. Every frame on a
// packet socket, super or not, is preceded by a virtio_net_hdr that describes it.
const (
	vnetLen = 10

	vnetNeedsChecksum = 1 // in flags, at offset 0
	vnetSegmentUDP    = 5 // in gso_type, at offset 1
	vnetSegmentSize   = 4 // offset of gso_size

	udpLen            = 8
	udpChecksumOffset = 6
	protocolUDP       = 17

	// maxHeaders is the size of the Ethernet header, a tag, and the IPv6 and UDP headers.
	maxHeaders = 14 + 4 + 40 + udpLen
	// maxSegments is the most that every kernel with UDP segmentation accepts.
	maxSegments = 64
	// maxSuperData keeps a frame under 64 KiB, beyond which even a veth segments it.
	maxSuperData = 65535 - maxHeaders
	// minSegment is a BTH and an ICRC.
	minSegment = 12 + roce.ICRCLen
)

// packable reports whether p may share a frame, with packets of its own service.
func packable(p *Packet) bool {
	return !p.Alone && len(p.Data) >= minSegment && serviceOf(p) != roce.ServiceCNP
}

func serviceOf(p *Packet) roce.Service { return roce.Opcode(p.Data[0]).Service() }

// pack returns how many single packets at the front make one frame, and their size.
// The first sets the segment size; one shorter packet may end the frame.
func pack(packets []Packet) (count, size int) {
	segment := len(packets[0].Data)
	if !packable(&packets[0]) {
		return 1, segment
	}
	for count, size = 1, segment; count < min(len(packets), maxSegments); {
		p := &packets[count]
		if p.Segment != 0 || len(p.Data) > segment || size+len(p.Data) > maxSuperData || !packable(p) ||
			serviceOf(p) != serviceOf(&packets[0]) || !follows(&p.Header, &packets[0].Header, count) {
			break
		}
		count, size = count+1, size+len(p.Data)
		if len(p.Data) < segment {
			break
		}
	}
	return count, size
}

// frameOf returns the packets at the front of a run that make one frame.
func frameOf(run roce.Run, super bool) roce.Run {
	count := 1
	if super {
		if count = maxSegments; len(run.Data) > maxSuperData {
			count = min(count, maxSuperData/run.Segment)
		}
	}
	frame, _ := run.Cut(count)
	return frame
}

// follows reports whether segmenting a frame with the header first gives h to
// packet n. Comparing with a changed copy of first takes four times as long.
func follows(h, first *roce.Header, n int) bool {
	return h.Src == first.Src && h.Dst == first.Dst && h.SrcMAC == first.SrcMAC && h.DstMAC == first.DstMAC &&
		h.VLAN == first.VLAN && h.TrafficClass == first.TrafficClass && h.HopLimit == first.HopLimit &&
		h.FlowLabel == first.FlowLabel && h.IPFlags == first.IPFlags && h.SrcPort == first.SrcPort &&
		h.Checksum == first.Checksum && (h.ID == first.ID+uint16(n) || !h.Dst.Is4())
}

// appendHeaders appends all that precedes size bytes of packets in a frame.
// It is a super-frame if the first packet, of segment bytes, is not all of them. Any
// other frame has a UDP checksum only if that is asked for.
func appendHeaders(b []byte, h *roce.Header, segment, size int, checksummed bool) []byte {
	if segment == size && !checksummed {
		return h.AppendFrame(append(b, make([]byte, vnetLen)...), size)
	}
	start := len(b)
	b = h.AppendFrame(append(b, make([]byte, vnetLen)...), size)
	vnet, frame := b[start:], b[start+vnetLen:]
	udp := len(frame) - udpLen
	if vnet[0], vnet[1] = vnetNeedsChecksum, vnetSegmentUDP; segment == size {
		vnet[1], segment = 0, 0
	}
	for i, field := range [...]int{len(frame), segment, udp, udpChecksumOffset} {
		binary.NativeEndian.PutUint16(vnet[2+2*i:], uint16(field))
	}

	// The kernel finishes each segment's checksum from the pseudo-header's sum.
	// Both IP headers end with their two addresses.
	sum := checksum.Add(uint32(protocolUDP+udpLen+size), frame[udp-h.Dst.BitLen()/4:udp])
	binary.BigEndian.PutUint16(frame[udp+udpChecksumOffset:], sum)
	return b
}

// checksumIsBad checks the IPv4 header that precedes data in a frame. The ICRC leaves
// its checksum out. Segmentation and receive offload both keep it right.
func checksumIsBad(h *roce.Header, frame, data []byte) bool {
	udp := cap(frame) - cap(data) - udpLen
	return h.Dst.Is4() && checksum.Of(frame[udp+udpLen-h.IPLen():udp]) != 0
}

// endsWith reports whether no more than the padding of a short frame follows data.
func endsWith(h *roce.Header, frame, data []byte) bool {
	return h.Surplus == 0 && cap(frame)-cap(data)+len(data)+roce.ICRCLen > len(frame)
}

// unpack appends the packets of a frame, which starts with its virtio_net_hdr, to
// the batch. The kernel showed it on the interface with index iface, and took tag out
// of it, if it had one.
func (c *core) unpack(v *view, raw []byte, iface int, tag uint16) {
	n := v.find(iface)
	if n == nil || v.removed {
		return
	}
	if len(raw) < vnetLen {
		c.refuseUnreadable()
		return
	}
	var p Packet
	frame := raw[vnetLen:]
	data, err := p.Header.ParseFrame(frame)
	segment := len(data)
	if raw[1] == vnetSegmentUDP {
		segment = int(binary.NativeEndian.Uint16(raw[vnetSegmentSize:]))
	}
	p.Header.VLAN = tag // One in the frame is that of a VLAN interface without reorder_hdr.
	seen := v.classify(n, &p.Header, &c.groups)
	if seen == elsewhere {
		return
	}
	usual := err == nil && seen == take && segment >= minSegment && endsWith(&p.Header, frame, data) && !checksumIsBad(&p.Header, frame, data)
	if !usual && c.refuses(v, n, seen, &p.Header, frame, segment) {
		return
	}
	p.Header.VLAN |= n.VLAN
	p.Interface = n.Index
	if raw[0]&vnetNeedsChecksum != 0 || segment < len(data) {
		p.Header.Checksum = 0 // unfinished, or not this packet's
	}
	c.batch = appendSegments(c.batch, p, data, segment)
}

// appendSegments appends p with the segments of data. Segmentation counts the IPv4 ID up, but
// receive offload also merges packets that all have the first's.
func appendSegments(batch []Packet, p Packet, data []byte, segment int) []Packet {
	if p.Data = data[:len(data):len(data)]; segment >= len(data) {
		return append(batch, p)
	}
	if p.Segment = segment; p.Header.Dst.Is4() {
		p.HasAltID, p.AltID = true, p.Header.ID
	}
	return appendRun(batch, p)
}

// appendRun appends p whole if it is a run, and otherwise packet by packet, so that no
// datagram hides behind another packet.
func appendRun(batch []Packet, p Packet) []Packet {
	if p.ValidRun() {
		return append(batch, p)
	}
	for len(p.Data) > 0 {
		batch = append(batch, p.Take(1))
	}
	return batch
}
