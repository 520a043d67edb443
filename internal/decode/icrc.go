package decode

import (
	"hash/crc32"
	"math/bits"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/roce"
)

// maskedField is a field that the ICRC takes as all ones.
type maskedField struct {
	name string
	at   int // from the IP header
	mask []byte
}

var (
	maskedIPv4 = []maskedField{
		{"the TOS byte", 1, []byte{0xff}},
		{"the TTL", 8, []byte{0xff}},
		{"the IP checksum", 10, []byte{0xff, 0xff}},
		{"the UDP checksum", 26, []byte{0xff, 0xff}},
		{"the BTH's congestion byte", 32, []byte{0xff}},
	}
	maskedIPv6 = []maskedField{
		{"the traffic class", 0, []byte{0x0f, 0xf0}},
		{"the flow label", 1, []byte{0x0f, 0xff, 0xff}},
		{"the hop limit", 7, []byte{0xff}},
		{"the UDP checksum", 46, []byte{0xff, 0xff}},
		{"the BTH's congestion byte", 52, []byte{0xff}},
	}
)

// covered returns the bytes that the ICRC is computed over, and the names of the
// fields that the bits of skip leave unmasked.
func covered(h *roce.Header, transport []byte, skip int) (b []byte, unmasked []string) {
	b = h.AppendIP(slices.Repeat([]byte{0xff}, 8), len(transport))
	b = append(b, transport[:len(transport)-roce.ICRCLen]...)
	fields := maskedIPv6
	if h.Dst.Is4() {
		fields = maskedIPv4
	}
	for i, f := range fields {
		if skip>>i&1 != 0 {
			unmasked = append(unmasked, f.name)
			continue
		}
		for j, m := range f.mask {
			b[8+f.at+j] |= m
		}
	}
	return b, unmasked
}

// icrcMistake names the error that gives a packet's bad ICRC, or returns "".
func icrcMistake(h *roce.Header, transport []byte) string {
	stored := le.Uint32(transport[len(transport)-roce.ICRCLen:])
	if stored == 0 {
		return "it was left as zero"
	}
	if bits.ReverseBytes32(stored) == roce.ICRC(h, transport) {
		return "its bytes are in the wrong order"
	}
	for mistake, crc := range wrongICRCs(h, transport) {
		switch stored {
		case crc:
			return mistake
		case bits.ReverseBytes32(crc):
			return mistake + ", and its bytes are in the wrong order"
		}
	}
	return ""
}

// wrongICRCs yields the usual mistakes and their results, the simplest first.
func wrongICRCs(h *roce.Header, transport []byte) func(yield func(string, uint32) bool) {
	sum := crc32.ChecksumIEEE
	return func(yield func(string, uint32) bool) {
		b, _ := covered(h, transport, 0)
		zeroID := *h
		zeroID.ID = 0
		if !yield("the padding was left out", sum(b[:len(b)-int(transport[1]>>4&3)])) ||
			!yield("the result was not inverted", ^sum(b)) ||
			!yield("the eight leading 0xff bytes were left out", sum(b[8:])) ||
			!yield("the eight leading bytes were zeros", sum(append(make([]byte, 8), b[8:]...))) ||
			!yield("the IP and UDP headers were left out", sum(b[8+h.IPLen():])) ||
			!yield("it is a CRC-32C", crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli))) ||
			!yield("it was computed with an IP ID of 0, not the one sent", roce.ICRC(&zeroID, transport)) {
			return
		}
		for skip := 1; skip < 1<<len(maskedIPv4); skip++ {
			b, unmasked := covered(h, transport, skip)
			if !yield("no mask was put on "+strings.Join(unmasked, " or "), sum(b)) {
				return
			}
		}
	}
}
