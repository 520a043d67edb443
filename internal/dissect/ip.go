package dissect

import "net/netip"

// IP is an IP packet of any protocol, or a fragment of one.
type IP struct {
	Src, Dst netip.Addr
	// Protocol is the first that is no IPv6 extension header.
	Protocol, TrafficClass uint8
	// Size is that of the whole packet. Payload lacks its last Missing bytes.
	Size, Missing int
	Payload       []byte
	// Offset is where a fragment lies in its datagram, and More says that it is not the last.
	Offset int
	More   bool
}

// ParseIP reads as much of a packet as there is, as a capture or an ICMP error may have
// only its start. gopacket's layers refuse those.
func ParseIP(b []byte) (ip IP, ok bool) {
	const hopByHop, routing, fragment, destination = 0, 43, 44, 60
	var header int
	switch {
	case len(b) >= 20 && b[0]>>4 == 4 && b[0]&0x0f >= 5:
		header, ip.Size = int(b[0]&0x0f)*4, int(be.Uint16(b[2:]))
		ip.Src, ip.Dst = netip.AddrFrom4([4]byte(b[12:])), netip.AddrFrom4([4]byte(b[16:]))
		ip.Protocol, ip.TrafficClass = b[9], b[1]
		ip.Offset, ip.More = int(be.Uint16(b[6:])&0x1fff)*8, b[6]&0x20 != 0
	case len(b) >= 40 && b[0]>>4 == 6:
		header, ip.Size = 40, 40+int(be.Uint16(b[4:]))
		ip.Src, ip.Dst = netip.AddrFrom16([16]byte(b[8:])), netip.AddrFrom16([16]byte(b[24:]))
		ip.Protocol, ip.TrafficClass = b[6], b[0]<<4|b[1]>>4
		for p := ip.Protocol; (p == hopByHop || p == routing || p == fragment || p == destination) && header+8 <= len(b); p = ip.Protocol {
			size := 8 + 8*int(b[header+1])
			if p == fragment {
				size, ip.Offset, ip.More = 8, int(be.Uint16(b[header+2:])&^7), b[header+3]&1 != 0
			}
			ip.Protocol, header = b[header], header+size
		}
	default:
		return ip, false
	}
	if ip.Size <= header { // segmentation offload may leave it 0
		ip.Size = len(b)
	}
	ip.Payload, ip.Missing = b[min(header, len(b)):min(ip.Size, len(b))], max(0, ip.Size-len(b))
	return ip, true
}
