package diagnose

import (
	"cmp"
	"hash/crc32"
	"math/bits"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/roce"
)

// lead is the number of 0xff bytes that the ICRC starts with.
const lead = 8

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

func maskedFields(h *roce.Header) []maskedField {
	if h.Dst.Is4() {
		return maskedIPv4
	}
	return maskedIPv6
}

// mask sets the fields in b, which starts at the IP header, but for the bits of skip.
func mask(b []byte, fields []maskedField, skip int) {
	for i, f := range fields {
		if skip>>i&1 == 0 {
			for j, m := range f.mask {
				b[f.at+j] |= m
			}
		}
	}
}

// ICRCMistake names the error that gives a packet's bad ICRC, or returns "". The packet
// must have room for a BTH and an ICRC. It tries these:
//
//   - the bytes in the wrong order, alone or with another mistake
//   - the field missing or left as zero, the result not inverted, or CRC-32C
//   - the padding, the IP and UDP headers or the leading 0xff bytes left out, or those bytes zero
//   - no mask on any combination of the masked fields
//   - an IP ID of 0 in place of the one that was sent
//   - the headers of a FLUSH covered twice, as kernel rxe needs them
func ICRCMistake(h *roce.Header, transport []byte) string {
	stored := le.Uint32(transport[len(transport)-roce.ICRCLen:])
	if stored == 0 {
		return "it was left as zero"
	}
	if roce.VerifyRxeFlush(h, transport) {
		return "it covers the headers twice, as Linux's rxe needs in a FLUSH"
	}
	if bits.ReverseBytes32(stored) == roce.ICRC(h, transport) {
		return "its bytes are in the wrong order"
	}
	order := ""
	mistake := firstMistake(h, transport, func(crc uint32) bool {
		if stored == bits.ReverseBytes32(crc) && stored != crc {
			order = ", and its bytes are in the wrong order"
		}
		return stored == crc || order != ""
	})
	if mistake == "" && lacksICRC(transport) {
		return "it is missing, as the packet ends with the data that its RETH announces"
	}
	return mistake + order
}

// lacksICRC reports whether p would be a whole WRITE if its ICRC were data.
func lacksICRC(transport []byte) bool {
	var p roce.Packet
	if p.Parse(transport) != nil {
		return false
	}
	t := p.Opcode.Traits()
	return t.Any(roce.IsWrite) && t.Any(roce.IsFirst) && t.Any(roce.IsLast) && int(p.Length) == len(p.Payload)+roce.ICRCLen
}

// BadICRC words the result of [ICRCMistake].
func BadICRC(mistake string) string {
	return cmp.Or(mistake, "no usual mistake fits, so the packet may be damaged or rewritten")
}

// icrcAsSent returns the ICRC of b, which runs from the IP header to the padding, whatever its length fields say.
func icrcAsSent(h *roce.Header, b []byte) uint32 {
	b = append(slices.Repeat([]byte{0xff}, lead), b...)
	mask(b[lead:], maskedFields(h), 0)
	return crc32.ChecksumIEEE(b)
}

// firstMistake tries the usual mistakes, the simplest first, until the result of one fits.
func firstMistake(h *roce.Header, transport []byte, fits func(crc uint32) bool) string {
	sum, fields := crc32.ChecksumIEEE, maskedFields(h)
	headers := append(h.AppendIP(slices.Repeat([]byte{0xff}, lead), len(transport)), transport[:bthLen]...)
	b := slices.Concat(headers, transport[bthLen:len(transport)-roce.ICRCLen])
	mask(b[lead:], fields, 0)
	zeroID := *h
	zeroID.ID = 0
	switch {
	case fits(sum(b[:len(b)-int(transport[1]>>4&3)])):
		return "the padding was left out"
	case fits(^sum(b)):
		return "the result was not inverted"
	case fits(sum(b[lead:])):
		return "the eight leading 0xff bytes were left out"
	case fits(crc32.Update(sum(make([]byte, lead)), crc32.IEEETable, b[lead:])):
		return "the eight leading bytes were zeros"
	case fits(sum(b[lead+h.IPLen():])):
		return "the IP and UDP headers were left out"
	case fits(crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli))):
		return "it is a CRC-32C"
	case fits(roce.ICRC(&zeroID, transport)):
		return "it was computed with an IP ID of 0, not the one sent"
	}
	for skip := 1; skip < 1<<len(fields); skip++ {
		copy(b, headers)
		if mask(b[lead:], fields, skip); fits(sum(b)) {
			return "no mask was put on " + fieldNames(fields, skip)
		}
	}
	return ""
}

func fieldNames(fields []maskedField, which int) string {
	var names []string
	for i, f := range fields {
		if which>>i&1 != 0 {
			names = append(names, f.name)
		}
	}
	return strings.Join(names, " or ")
}
