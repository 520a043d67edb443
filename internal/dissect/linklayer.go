package dissect

import "github.com/gorxe/gorxe/roce"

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

// Network is a frame behind its link header.
type Network struct {
	// EtherType says what Data is. It is 0 if the link header is cut short or unknown.
	EtherType uint16
	Data      []byte
	VLANs     []uint16 // outermost first
	// Tag is the outermost VLAN tag's control field, with the priority that a switch goes by.
	Tag uint16
	// SrcMAC and DstMAC are zero if the link type lacks them.
	SrcMAC, DstMAC roce.MAC
}

// The EtherTypes of IP.
const (
	EtherIPv4 = 0x0800
	EtherIPv6 = 0x86dd
)

// StripLink removes the link header. KindRoCEv2 stands for any IP packet here.
func StripLink(link LinkType, b []byte) (Network, Kind) {
	switch link {
	case LinkEthernet:
		return stripEthernet(b)
	case LinkCooked:
		return stripEther(b, 6, 14, 16)
	case LinkCooked2:
		return stripEther(b, 12, 0, 20)
	case LinkNull, LinkLoop:
		return bareIP(b[min(4, len(b)):]), KindRoCEv2
	case LinkRaw, LinkIPv4, LinkIPv6, linkRawBSD, linkRawOpenBSD:
		return bareIP(b), KindRoCEv2
	case LinkInfiniBand:
		return Network{}, KindInfiniBand
	case LinkERF:
		return stripERF(b)
	}
	return Network{}, KindUnknownLink
}

func bareIP(b []byte) Network {
	if len(b) > 0 && b[0]>>4 == 6 {
		return Network{EtherType: EtherIPv6, Data: b}
	}
	return Network{EtherType: EtherIPv4, Data: b}
}

func stripEthernet(b []byte) (Network, Kind) {
	n, kind := stripEther(b, 6, 12, 14)
	if kind != KindTooShort {
		n.DstMAC = roce.MAC(b)
	}
	return n, kind
}

// stripEther removes a header of size bytes that has a source address at srcAt and an
// EtherType at typeAt, and the VLAN tags after it.
func stripEther(b []byte, srcAt, typeAt, size int) (Network, Kind) {
	const maxTags = 8
	var n Network
	if len(b) >= size {
		n.SrcMAC = roce.MAC(b[srcAt:])
	}
	for len(b) >= size {
		etherType := be.Uint16(b[typeAt:])
		if tagged := etherType == 0x8100 || etherType == 0x88a8 || etherType == 0x9100; !tagged || len(n.VLANs) == maxTags {
			n.EtherType, n.Data = etherType, b[size:]
			return n, kindOf(etherType)
		}
		if b, typeAt, size = b[size:], 2, 4; len(b) >= size {
			if n.VLANs == nil {
				n.Tag = be.Uint16(b)
			}
			n.VLANs = append(n.VLANs, be.Uint16(b)&0xfff)
		}
	}
	return n, KindTooShort
}

func kindOf(etherType uint16) Kind {
	switch etherType {
	case EtherIPv4, EtherIPv6:
		return KindRoCEv2
	case 0x8915:
		return KindRoCEv1
	}
	return KindOther
}

// stripERF removes the header of Endace's format, in which ibdump stores InfiniBand.
func stripERF(b []byte) (Network, Kind) {
	const header, extension, more = 16, 8, 0x80
	const ethernet, infiniBand, infiniBandLink = 2, 21, 25
	if len(b) < header {
		return Network{}, KindTooShort
	}
	switch b[8] &^ more {
	case infiniBand, infiniBandLink:
		return Network{}, KindInfiniBand
	case ethernet:
		size := header
		for flag := b[8]; flag&more != 0 && size < len(b); size += extension {
			flag = b[size]
		}
		return stripEthernet(b[min(size+2, len(b)):]) // after two bytes of padding
	}
	return Network{}, KindOther
}
