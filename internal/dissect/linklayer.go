package dissect

// LinkType says which header a frame starts with, by pcap's numbers.
type LinkType uint16

// The link types that [Dissect] knows.
const (
	LinkNull       LinkType = 0
	LinkEthernet   LinkType = 1
	LinkRaw        LinkType = 101
	LinkLoop       LinkType = 108
	LinkCooked     LinkType = 113
	LinkERF        LinkType = 197
	LinkIPv4       LinkType = 228
	LinkIPv6       LinkType = 229
	LinkInfiniBand LinkType = 247
	LinkCooked2    LinkType = 276

	linkRawBSD     LinkType = 12
	linkRawOpenBSD LinkType = 14
)

// Kind is what a frame holds.
type Kind int

// The kinds of frames.
const (
	KindOther Kind = iota
	KindRoCEv2
	KindRoCEv1
	KindInfiniBand
	KindTooShort    // cut before its UDP header ends, so it may be RoCEv2
	KindUnknownLink // of a link type that is not understood
	Kinds           // how many there are
)

// network is a frame from its IP header on.
type network struct {
	ip    []byte
	vlans []uint16 // outermost first
}

// stripLink removes the link header. KindRoCEv2 stands for any IP packet here.
func stripLink(link LinkType, b []byte) (network, Kind) {
	switch link {
	case LinkEthernet:
		return stripEther(b, 12, 14)
	case LinkCooked:
		return stripEther(b, 14, 16)
	case LinkCooked2:
		return stripEther(b, 0, 20)
	case LinkNull, LinkLoop:
		return network{ip: b[min(4, len(b)):]}, KindRoCEv2
	case LinkRaw, LinkIPv4, LinkIPv6, linkRawBSD, linkRawOpenBSD:
		return network{ip: b}, KindRoCEv2
	case LinkInfiniBand:
		return network{}, KindInfiniBand
	case LinkERF:
		return stripERF(b)
	}
	return network{}, KindUnknownLink
}

// stripEther removes a header of size bytes that has an EtherType at typeAt,
// and the VLAN tags after it.
func stripEther(b []byte, typeAt, size int) (network, Kind) {
	const maxTags = 8
	var n network
	for len(b) >= size {
		switch be.Uint16(b[typeAt:]) {
		case 0x0800, 0x86dd:
			n.ip = b[size:]
			return n, KindRoCEv2
		case 0x8915:
			return n, KindRoCEv1
		case 0x8100, 0x88a8, 0x9100:
			if len(n.vlans) == maxTags {
				return n, KindOther
			}
			if b, typeAt, size = b[size:], 2, 4; len(b) >= size {
				n.vlans = append(n.vlans, be.Uint16(b)&0xfff)
			}
		default:
			return n, KindOther
		}
	}
	return n, KindTooShort
}

// stripERF removes the header of Endace's format, in which ibdump stores InfiniBand.
func stripERF(b []byte) (network, Kind) {
	const header, extension, more = 16, 8, 0x80
	const ethernet, infiniBand, infiniBandLink = 2, 21, 25
	if len(b) < header {
		return network{}, KindTooShort
	}
	switch b[8] &^ more {
	case infiniBand, infiniBandLink:
		return network{}, KindInfiniBand
	case ethernet:
		size := header
		for flag := b[8]; flag&more != 0 && size < len(b); size += extension {
			flag = b[size]
		}
		size += 2 + 14 // padding, and the Ethernet header
		return stripEther(b, size-2, size)
	}
	return network{}, KindOther
}
