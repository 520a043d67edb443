// Package diagnosetest has frames with one mistake each, so that every user of package
// diagnose is held to the same reasons and words.
package diagnosetest

import (
	"encoding/binary"
	"slices"

	"github.com/gorxe/gorxe/internal/checksum"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

// Mistake is a wrong frame, and what must be said of it.
type Mistake struct {
	Name   string
	Frame  []byte
	Reason drop.Reason
	Words  string
}

// Write returns a WRITE of 8 bytes with the header, as a frame.
func Write(h roce.Header) []byte {
	p := roce.Packet{Opcode: roce.WriteOnly, PKey: roce.DefaultPKey, DestQP: 17, Addr: 0x1000, RKey: 7, Length: 8, Payload: []byte("abcdefgh")}
	transport := p.Append(nil, &h)
	return append(h.AppendFrame(nil, len(transport)), transport...)
}

// Headers returns the mistakes in the IP and UDP headers, of untagged frames like v4 and v6.
func Headers(v4, v6 roce.Header) []Mistake {
	const ip, ipLength, flags, sum, udp, udp6 = 14, 14 + 2, 14 + 6, 14 + 10, 14 + 20, 14 + 40
	be := binary.BigEndian
	// set writes 16-bit fields, each given as its offset and its value, and mends the IPv4 checksum.
	set := func(frame []byte, fields ...int) []byte {
		for i := 0; i < len(fields); i += 2 {
			be.PutUint16(frame[fields[i]:], uint16(fields[i+1]))
		}
		if frame[ip]>>4 == 4 {
			be.PutUint16(frame[sum:], 0)
			be.PutUint16(frame[sum:], checksum.Of(frame[ip:][:4*int(frame[ip]&0xf)]))
		}
		return frame
	}
	zeroSum, swappedSum, plainSum := Write(v4), Write(v4), Write(v4)
	be.PutUint16(zeroSum[sum:], 0)
	slices.Reverse(swappedSum[sum:][:2])
	be.PutUint16(plainSum[sum:], ^be.Uint16(plainSum[sum:]))
	return []Mistake{
		{"swapped port", set(Write(v4), udp+2, 0xb712), drop.WrongPort, "port is 46866 (0xb712), and should be 4791 (0x12b7): its bytes are in the wrong order"},
		{"swapped port on IPv6", set(Write(v6), udp6+2, 0xb712), drop.WrongPort, "its bytes are in the wrong order"},
		{"exchanged ports", set(Write(v4), udp, 4791, udp+2, 49152), drop.WrongPort, "port is 49152 (0xc000), and should be 4791 (0x12b7): that is the source port"},
		{"short UDP length", set(Write(v4), udp+4, 44), drop.BadUDPLength, "the UDP length is 44, and should be 48: it leaves out the 4 bytes of the ICRC"},
		{"UDP length of the payload", set(Write(v6), udp6+4, 40), drop.BadUDPLength, "the UDP length is 40, and should be 48: it leaves out the 8 bytes of the UDP header"},
		{"swapped UDP length", set(Write(v4), udp+4, 48<<8), drop.BadUDPLength, "the UDP length is 12288, and should be 48: its bytes are in the wrong order"},
		{"no UDP length", set(Write(v4), udp+4, 0), drop.BadUDPLength, "the UDP length is 0, and should be 48"},
		{"short IP length", set(Write(v4), ipLength, 64), drop.BadIPLength, "the IPv4 total length is 64, and should be 68: it leaves out the 4 bytes of the ICRC"},
		{"IP length of the frame", set(Write(v4), ipLength, 82), drop.BadIPLength, "is 82, and should be 68: it counts the Ethernet header"},
		{"IPv6 length as in IPv4", set(Write(v6), ip+4, 88), drop.BadIPLength, "the IPv6 payload length is 88, and should be 48: it counts the IP header"},
		{"both lengths short", set(Write(v4), ipLength, 64, udp+4, 44), drop.BadIPLength, "should be 68: it leaves out the 4 bytes of the ICRC; the UDP length is 44, and should be 48"},
		{"both lengths swapped", set(Write(v4), ipLength, 68<<8, udp+4, 48<<8), drop.BadIPLength, "should be 68: its bytes are in the wrong order; the UDP length is 12288"},
		{"no ICRC", Write(v4)[:78], drop.ShortFrame, "the frame lacks 4 of the bytes that its headers claim"},
		{"fragment", set(Write(v4), flags, 0x2000), drop.IPFragment, "flags are 0b001, and should be 0b010"},
		{"options", set(slices.Insert(Write(v4), udp, 1, 1, 1, 1), ip, 0x4600, ipLength, 72), drop.IPOptions, "its IHL is 6, and should be 5"},
		{"zero checksum", zeroSum, drop.BadIPChecksum, "checksum is 0x0000, and should be 0x"},
		{"swapped checksum", swappedSum, drop.BadIPChecksum, "its bytes are in the wrong order"},
		{"plain sum", plainSum, drop.BadIPChecksum, "the sum was not inverted"},
	}
}
