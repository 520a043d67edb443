package roce

import (
	"fmt"
	"net"
	"net/netip"
)

const (
	ethernetLen = 14
	vlanTagLen  = 4
	ipv4Len     = 20
	ipv6Len     = 40
	udpLen      = 8

	etherIPv4 = 0x0800
	etherIPv6 = 0x86dd
	etherVLAN = 0x8100
	etherQinQ = 0x88a8

	protocolUDP  = 17
	flowLabelMax = 1<<20 - 1
)

// DontFragment is the usual value of [Header.IPFlags].
const DontFragment = 0b010

// The explicit congestion notification bits of [Header.TrafficClass].
const (
	ECNMask      = 0b11
	ECNCongested = 0b11
)

// MAC is an Ethernet address.
type MAC [6]byte

// String returns the address in the form 02:00:00:00:00:01.
func (m MAC) String() string { return net.HardwareAddr(m[:]).String() }

// MarshalText returns the same as String.
func (m MAC) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText reads an Ethernet address in any form that [net.ParseMAC] takes.
func (m *MAC) UnmarshalText(text []byte) error {
	addr, err := net.ParseMAC(string(text))
	if err != nil || len(addr) != len(m) {
		return fmt.Errorf("%q is not an Ethernet address such as 02:00:00:00:00:01", text)
	}
	*m = MAC(addr)
	return nil
}

// MulticastMAC returns the Ethernet address of an IPv4 or IPv6 multicast group.
func MulticastMAC(group netip.Addr) MAC {
	a := group.As16()
	if group.Unmap().Is4() {
		return MAC{0x01, 0x00, 0x5e, a[13] & 0x7f, a[14], a[15]}
	}
	return MAC{0x33, 0x33, a[12], a[13], a[14], a[15]}
}

// Header is what precedes the BTH: the Ethernet, IP and UDP headers, without
// the lengths and the IPv4 checksum, which follow from the rest.
//
//	var h roce.Header
//	transport, err := h.ParseFrame(frame)
type Header struct {
	// Src and Dst are both IPv4 or both IPv6, without zone or IPv4 mapping.
	Src, Dst       netip.Addr
	SrcMAC, DstMAC MAC
	// VLAN is the 802.1Q tag control field, priority included. Zero means untagged.
	VLAN uint16

	TrafficClass uint8 // the IPv4 TOS byte, ECN bits included
	HopLimit     uint8
	FlowLabel    uint32 // IPv6 only
	ID           uint16 // IPv4 only; the ICRC covers it
	IPFlags      uint8  // IPv4 only; the ICRC covers them

	SrcPort  uint16
	Checksum uint16 // of UDP; RoCE sends 0 and ignores it
	// Surplus counts the bytes of the IP packet that follow the UDP datagram. RoCE sends
	// none, and Linux ignores them. The IP length includes them, and so the ICRC covers
	// their number. Whoever builds a frame with a Surplus appends them after the ICRC.
	Surplus uint16
}

// ParseFrame decodes the headers of an Ethernet frame and returns the transport
// bytes, from the BTH to the ICRC. Of stacked VLAN tags it keeps the innermost.
// With [ErrTruncated] it returns the transport bytes that are there, if any.
func (h *Header) ParseFrame(frame []byte) (transport []byte, err error) {
	*h = Header{}
	if len(frame) < ethernetLen {
		return nil, ErrTruncated
	}
	h.DstMAC, h.SrcMAC = MAC(frame), MAC(frame[6:])
	etherType, b := be.Uint16(frame[12:]), frame[ethernetLen:]
	for etherType == etherVLAN || etherType == etherQinQ {
		if len(b) < vlanTagLen {
			return nil, ErrTruncated
		}
		h.VLAN, etherType, b = be.Uint16(b), be.Uint16(b[2:]), b[vlanTagLen:]
	}
	switch etherType {
	case etherIPv4:
		return h.parseIPv4(b)
	case etherIPv6:
		return h.parseIPv6(b)
	}
	return nil, ErrNotRoCE
}

// ParseIP is [Header.ParseFrame] for a packet that starts at its IP header.
func (h *Header) ParseIP(packet []byte) (transport []byte, err error) {
	*h = Header{}
	if len(packet) > 0 && packet[0]>>4 == 6 {
		return h.parseIPv6(packet)
	}
	return h.parseIPv4(packet)
}

func (h *Header) parseIPv4(b []byte) ([]byte, error) {
	if len(b) < ipv4Len {
		return nil, ErrTruncated
	}
	headerLen, fragment := int(b[0]&0x0f)*4, be.Uint16(b[6:])
	if b[0]>>4 != 4 || headerLen < ipv4Len || b[9] != protocolUDP || fragment&0x1fff != 0 {
		return nil, ErrNotRoCE
	}
	h.setIPv4(b)
	transport, err := h.parseUDP(b[min(headerLen, len(b)):], int(be.Uint16(b[2:]))-headerLen)
	switch {
	case err == ErrNotRoCE: //nolint:errorlint // never wrapped
		return nil, err
	case headerLen != ipv4Len:
		return nil, ErrIPOptions
	case h.IPFlags&1 != 0:
		return nil, ErrFragment
	}
	return transport, err
}

func (h *Header) setIPv4(b []byte) {
	h.TrafficClass, h.ID, h.IPFlags, h.HopLimit = b[1], be.Uint16(b[4:]), b[6]>>5, b[8]
	h.Src, h.Dst = netip.AddrFrom4([4]byte(b[12:])), netip.AddrFrom4([4]byte(b[16:]))
}

func (h *Header) parseIPv6(b []byte) ([]byte, error) {
	if len(b) < ipv6Len {
		return nil, ErrTruncated
	}
	if b[0]>>4 != 6 || b[6] != protocolUDP {
		return nil, ErrNotRoCE
	}
	h.setIPv6(b)
	return h.parseUDP(b[ipv6Len:], int(be.Uint16(b[4:])))
}

func (h *Header) setIPv6(b []byte) {
	word := be.Uint32(b)
	h.TrafficClass, h.FlowLabel, h.HopLimit = uint8(word>>20), word&flowLabelMax, b[7]
	h.Src, h.Dst = netip.AddrFrom16([16]byte(b[8:])), netip.AddrFrom16([16]byte(b[24:]))
}

// parseUDP takes the length from the IP header, since Ethernet pads short frames.
func (h *Header) parseUDP(b []byte, length int) ([]byte, error) {
	if len(b) < udpLen {
		return nil, ErrTruncated
	}
	if be.Uint16(b[2:]) != Port {
		return nil, ErrNotRoCE
	}
	h.SrcPort, h.Checksum = be.Uint16(b), be.Uint16(b[6:])
	end := int(be.Uint16(b[4:]))
	if end < udpLen || end > length {
		return nil, ErrLength
	}
	if h.Surplus = uint16(length - end); length > len(b) {
		return b[udpLen:min(end, len(b))], ErrTruncated
	}
	return b[udpLen:end], nil
}

// IPLen returns the size of the IP and UDP headers, which count against a link's MTU.
func (h *Header) IPLen() int {
	if h.Dst.Is4() {
		return ipv4Len + udpLen
	}
	return ipv6Len + udpLen
}

// AppendFrame appends the Ethernet, IP and UDP headers of a frame with
// transportLen bytes from the BTH to the ICRC.
func (h *Header) AppendFrame(b []byte, transportLen int) []byte {
	b = append(append(b, h.DstMAC[:]...), h.SrcMAC[:]...)
	if h.VLAN != 0 {
		b = be.AppendUint16(be.AppendUint16(b, etherVLAN), h.VLAN)
	}
	if h.Dst.Is4() {
		return h.AppendIP(be.AppendUint16(b, etherIPv4), transportLen)
	}
	return h.AppendIP(be.AppendUint16(b, etherIPv6), transportLen)
}

// AppendIP is [Header.AppendFrame] without the Ethernet header.
func (h *Header) AppendIP(b []byte, transportLen int) []byte {
	b = h.appendNetwork(b, transportLen)
	b = be.AppendUint16(be.AppendUint16(b, h.SrcPort), Port)
	return be.AppendUint16(be.AppendUint16(b, uint16(udpLen+transportLen)), h.Checksum)
}

func (h *Header) appendNetwork(b []byte, transportLen int) []byte {
	src, dst := h.Src.As16(), h.Dst.As16()
	if !h.Dst.Is4() {
		b = be.AppendUint32(b, 6<<28|uint32(h.TrafficClass)<<20|h.FlowLabel&flowLabelMax)
		b = append(be.AppendUint16(b, uint16(udpLen+transportLen)+h.Surplus), protocolUDP, h.HopLimit)
		return append(append(b, src[:]...), dst[:]...)
	}
	start := len(b)
	b = be.AppendUint16(append(b, 0x45, h.TrafficClass), uint16(ipv4Len+udpLen+transportLen)+h.Surplus)
	b = append(be.AppendUint16(b, h.ID), h.IPFlags<<5, 0, h.HopLimit, protocolUDP, 0, 0)
	b = append(append(b, src[12:]...), dst[12:]...)
	var sum uint32
	for i := start; i < len(b); i += 2 {
		sum += uint32(be.Uint16(b[i:]))
	}
	sum = sum>>16 + sum&0xffff
	be.PutUint16(b[start+10:], ^uint16(sum+sum>>16))
	return b
}

// AppendGRH appends the [GRHLen] bytes that start a datagram's receive buffer:
// the IPv6 header, or 20 zeros and the IPv4 header.
func (h *Header) AppendGRH(b []byte, transportLen int) []byte {
	if h.Dst.Is4() {
		b = append(b, make([]byte, GRHLen-ipv4Len)...)
	}
	return h.appendNetwork(b, transportLen)
}

// ParseGRH reads the IP fields back from the start of a datagram's receive buffer.
func (h *Header) ParseGRH(grh []byte) error {
	*h = Header{}
	switch {
	case len(grh) < GRHLen:
		return ErrTruncated
	case grh[0]>>4 == 6:
		h.setIPv6(grh)
	case grh[GRHLen-ipv4Len] == 0x45:
		h.setIPv4(grh[GRHLen-ipv4Len:])
	default:
		return ErrNotRoCE
	}
	return nil
}
