package decode

import (
	"net/netip"

	// This is the maintained fork. The original, which roce/layers serves, would add 2 ms to the start of every command.
	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

const (
	udpLen = 8

	portVXLAN, portLinuxVXLAN, portGeneve, portSFlow = 4789, 8472, 6081, 6343

	etherERSPANIII layers.EthernetType = 0x22eb
)

// ipPacket is an IP packet, with its protocol as gopacket names it.
type ipPacket struct {
	dissect.IP
	protocol layers.IPProtocol
}

// parseIP reports false unless the EtherType and the header agree on a version of IP.
func parseIP(n dissect.Network) (ipPacket, bool) {
	ip, ok := dissect.ParseIP(n.Data)
	if ok && (n.EtherType == dissect.EtherIPv4 && ip.Src.Is4() || n.EtherType == dissect.EtherIPv6 && ip.Src.Is6()) {
		return ipPacket{ip, layers.IPProtocol(ip.Protocol)}, true
	}
	return ipPacket{}, false
}

// ports returns those of a TCP or UDP packet.
func (ip *ipPacket) ports() (src, dst uint16, ok bool) {
	if ip.Offset > 0 || len(ip.Payload) < udpLen || ip.protocol != layers.IPProtocolUDP && ip.protocol != layers.IPProtocolTCP {
		return 0, 0, false
	}
	return be.Uint16(ip.Payload), be.Uint16(ip.Payload[2:]), true
}

// tunnel is what has carried a frame. The zero value is none.
type tunnel struct {
	name string
	from netip.Addr
	// id is its session, key or VNI, or 0.
	id uint32
	// port is where in the switch an ERSPAN header says that the copy was made.
	port uint32
}

// opened is the content of a tunnel's frame.
type opened struct {
	tunnel
	link dissect.LinkType
	data []byte
	// seq is the tunnel's own count of its frames, if numbered is set.
	seq      uint32
	numbered bool
}

// carrying sets the content, which may be cut to nothing, if it is of a known type.
func (o opened) carrying(t layers.EthernetType, data []byte) (opened, bool) {
	switch o.data = data; t {
	case layers.EthernetTypeTransparentEthernetBridging:
		o.link = dissect.LinkEthernet
	case layers.EthernetTypeIPv4, layers.EthernetTypeIPv6:
		o.link = dissect.LinkRaw
	default:
		return o.searching(data)
	}
	return o, true
}

func (o opened) ethernet(data []byte) (opened, bool) {
	return o.carrying(layers.EthernetTypeTransparentEthernetBridging, data)
}

// after returns what follows a header, or nothing if that is cut short.
func after(b []byte, header int) []byte { return b[min(header, len(b)):] }

// openIP opens an IP packet, if it is a tunnel's.
func openIP(ip *ipPacket) (opened, bool) {
	o := opened{tunnel: tunnel{from: ip.Src}}
	_, port, _ := ip.ports()
	switch b := after(ip.Payload, udpLen); {
	case ip.Offset > 0:
	case ip.protocol == layers.IPProtocolGRE:
		return o.gre(ip.Payload)
	case ip.protocol == layers.IPProtocolIPv4 || ip.protocol == layers.IPProtocolIPv6:
		o.name = "IP-in-IP"
		return o.carrying(layers.EthernetTypeIPv4, ip.Payload)
	case ip.protocol != layers.IPProtocolUDP || port == roce.Port || port == portSFlow: // sFlow has only samples
	case port == portVXLAN || port == portLinuxVXLAN:
		var v layers.VXLAN
		_ = v.DecodeFromBytes(b, gopacket.NilDecodeFeedback) // one that is too short has no payload
		o.name, o.id = "VXLAN", v.VNI
		return o.ethernet(v.Payload)
	case port == portGeneve && len(b) >= 8: // gopacket's layer refuses options that are cut short
		o.name, o.id = "Geneve", be.Uint32(b[4:])>>8
		return o.carrying(layers.EthernetType(be.Uint16(b[2:])), after(b, 8+4*int(b[0]&0x3f)))
	default:
		o.name, o.id = "UDP", uint32(port)
		return o.searching(b)
	}
	return o, false
}

func (o opened) gre(b []byte) (opened, bool) {
	// gopacket's layer refuses a header that is cut short, and so reads a copy that is long enough.
	const hasRouting = 0x40
	var header [20]byte
	if copy(header[:], b); header[0]&hasRouting != 0 {
		return o, false
	}
	var g layers.GRE
	_ = g.DecodeFromBytes(header[:], gopacket.NilDecodeFeedback)
	o.name, o.id, o.seq, o.numbered = "GRE", g.Key, g.Seq, g.SeqPresent && len(b) >= len(g.Contents)
	switch b = after(b, len(g.Contents)); {
	case g.Protocol == 0 && len(b) == 0:
		return o.ethernet(nil)
	case g.Protocol == layers.EthernetTypeERSPAN && !g.SeqPresent:
		o.name = "ERSPAN-I"
		return o.ethernet(b)
	case g.Protocol == layers.EthernetTypeERSPAN:
		return o.erspanII(b)
	case g.Protocol == etherERSPANIII:
		return o.erspanIII(b)
	}
	return o.carrying(g.Protocol, b)
}

func (o opened) erspanII(b []byte) (opened, bool) {
	const size = 8
	if o.name = "ERSPAN-II"; len(b) < size {
		return o.ethernet(nil)
	}
	var e layers.ERSPANII
	if e.DecodeFromBytes(b, gopacket.NilDecodeFeedback) != nil { // it has another version
		return o.searching(b)
	}
	o.id, o.port = uint32(e.SessionID), e.Index
	return o.ethernet(e.Payload)
}

func (o opened) erspanIII(b []byte) (opened, bool) {
	const size, platformSize, hasPlatform, hardwareAndDirection, frameTypeIP = 12, 8, 1, 0x3f8, 2
	if o.name = "ERSPAN-III"; len(b) < size {
		return o.ethernet(nil)
	}
	flags := be.Uint16(b[10:])
	o.id, o.port = uint32(be.Uint16(b[2:])&0x3ff), uint32(flags&hardwareAndDirection)
	if b = b[size:]; flags&hasPlatform != 0 {
		b = after(b, platformSize)
	}
	if flags>>10&0x1f == frameTypeIP {
		return o.carrying(layers.EthernetTypeIPv4, b)
	}
	return o.ethernet(b)
}

// searching finds RoCEv2 behind a header that is not understood, such as MPLS labels
// or what a switch's vendor puts before a mirrored frame.
func (o opened) searching(b []byte) (opened, bool) {
	const farthest = 128
	for at := 0; at <= farthest && at < len(b); at += 2 {
		if isRoCE(b[at:]) {
			o.link, o.data = dissect.LinkRaw, b[at:]
			return o, true
		}
	}
	return o, false
}

// isRoCE reports whether b starts with IP and UDP headers of RoCEv2 that agree with each other.
func isRoCE(b []byte) bool {
	const udp = byte(layers.IPProtocolUDP)
	switch {
	case b[0] == 0x45 && len(b) >= 28:
		return b[9] == udp && be.Uint16(b[22:]) == roce.Port && be.Uint16(b[2:]) == 20+be.Uint16(b[24:])
	case b[0]>>4 == 6 && len(b) >= 48:
		return b[6] == udp && be.Uint16(b[42:]) == roce.Port && be.Uint16(b[4:]) == be.Uint16(b[44:])
	}
	return false
}
