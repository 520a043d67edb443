package roce

import (
	"encoding/binary"
	"hash/crc32"
	"math/bits"
)

var le = binary.LittleEndian

// ICRC returns the invariant CRC of a packet. The transport bytes run from the
// BTH to the ICRC's own place, whose content is ignored; ICRC panics if they
// cannot hold both.
//
// It is the IEEE CRC-32 of eight 0xff bytes and everything from the IP header to
// the padding, with all ones in the fields that a router may change: the traffic
// class, flow label, hop limit, both checksums and the BTH's congestion byte.
func ICRC(h *Header, transport []byte) uint32 {
	_ = transport[bthLen+ICRCLen-1]
	crc := [1]uint64{uint64(headerCRC(h, len(transport)) ^ idCRC(h, 0))}
	transportCRCs(crc[:], transport, len(transport), nil)
	return ^uint32(crc[0])
}

// headerCRC returns the CRC register after all that precedes size transport bytes, with an
// IPv4 ID of 0. hash/crc32 would move a masked copy of the headers to the heap, so they go
// through the register as big-endian words.
func headerCRC(h *Header, size int) uint32 {
	udpLength := uint64(udpLen + size)
	ipPayload := udpLength + uint64(h.Surplus)
	src, dst := h.Src.As16(), h.Dst.As16()
	crc := crcAfterOnes
	if h.Dst.Is4() {
		crc = crc64bits(crc, 0x45ff<<48|(ipv4Len+ipPayload)&0xffff<<32|uint64(h.IPFlags&7)<<13)
		crc = crc64bits(crc, (0xff<<24|protocolUDP<<16|0xffff)<<32|uint64(be.Uint32(src[12:])))
		crc = crc32bits(crc, be.Uint32(dst[12:]))
	} else {
		crc = crc64bits(crc, 0x6fffffff<<32|ipPayload&0xffff<<16|protocolUDP<<8|0xff)
		crc = crc64bits(crc64bits(crc, be.Uint64(src[:])), be.Uint64(src[8:]))
		crc = crc64bits(crc64bits(crc, be.Uint64(dst[:])), be.Uint64(dst[8:]))
	}
	return crc64bits(crc, uint64(h.SrcPort)<<48|Port<<32|udpLength&0xffff<<16|0xffff)
}

// idCRC returns what the IPv4 ID adds to [headerCRC], for packet n of a run that starts with h.
func idCRC(h *Header, n int) uint32 {
	if !h.Dst.Is4() {
		return 0
	}
	id := h.ID + uint16(n)
	return idShift[0][id>>8] ^ idShift[1][byte(id)]
}

// idShift[i][b] is what b adds to the register as byte i of the IPv4 ID.
var idShift = func() *[2][256]uint32 {
	var t [2][256]uint32
	for b := range uint64(256) {
		for i := range t {
			t[i][b] = crc64bits(crc32bits(crc64bits(crc64bits(0, b<<(24-8*i)), 0), 0), 0)
		}
	}
	return &t
}()

// transportCRCs takes each CRC register through one packet of size bytes, up to its ICRC.
// The packets lie back to back at the front of data. If payload is not nil, what follows
// their BTHs is first copied from that.
func transportCRCs(crcs []uint64, data []byte, size int, payload []byte) {
	if payload != nil && !foldFills(size) {
		for i := range crcs {
			payload = payload[copy(data[i*size:][bthLen:size-ICRCLen], payload):]
		}
		payload = nil
	}
	done := foldBlocks(crcs, data, size, payload)
	if done == size-ICRCLen {
		return
	}
	for i := range crcs {
		crc, b := uint32(crcs[i]), data[i*size:][done:size-ICRCLen]
		if done == 0 {
			crc, b = crc32bits(crc64bits(crc, be.Uint64(b)|0xff<<24), be.Uint32(b[8:])), b[bthLen:]
		}
		if len(b) < crcBlock { // too short for the call of hash/crc32 to pay
			for ; len(b) >= 8; b = b[8:] {
				crc = crc64bits(crc, be.Uint64(b))
			}
		}
		if len(b) > 0 {
			crc = ^crc32.Update(^crc, crc32.IEEETable, b)
		}
		crcs[i] = uint64(crc)
	}
}

// crcBlock is the unit in which vector instructions take bytes.
const crcBlock = 64

// Seal writes the [ICRC] into the last four transport bytes.
func Seal(h *Header, transport []byte) {
	le.PutUint32(transport[len(transport)-ICRCLen:], ICRC(h, transport))
}

// Verify reports whether the transport bytes end in their [ICRC].
func Verify(h *Header, transport []byte) bool {
	return len(transport) >= bthLen+ICRCLen &&
		le.Uint32(transport[len(transport)-ICRCLen:]) == ICRC(h, transport)
}

// rxeFlushICRC is what Linux's rxe, from 6.2 to at least 7.3, takes for the ICRC of a
// FLUSH. It mistakes the transport headers for a payload, and so covers them twice.
func rxeFlushICRC(h *Header, transport []byte) uint32 {
	return crc32.Update(ICRC(h, transport), crc32.IEEETable, transport[:len(transport)-ICRCLen])
}

// SealRxeFlush is [Seal] for a FLUSH to Linux's rxe, which computes the ICRC of that
// opcode wrongly and drops the right one.
func SealRxeFlush(h *Header, transport []byte) {
	le.PutUint32(transport[len(transport)-ICRCLen:], rxeFlushICRC(h, transport))
}

// VerifyRxeFlush reports whether the transport bytes are a FLUSH with the wrong ICRC
// that Linux's rxe gives it.
func VerifyRxeFlush(h *Header, transport []byte) bool {
	return len(transport) == Flush.HeaderLen()+ICRCLen && Opcode(transport[0]) == Flush &&
		le.Uint32(transport[len(transport)-ICRCLen:]) == rxeFlushICRC(h, transport)
}

// crcShift[n][b] is what byte b adds to the register when n more bytes follow it.
var crcShift = func() *[8][256]uint32 {
	t := &[8][256]uint32{*crc32.IEEETable}
	for n := 1; n < len(t); n++ {
		for b, crc := range t[n-1] {
			t[n][b] = t[0][byte(crc)] ^ crc>>8
		}
	}
	return t
}()

var crcAfterOnes = crc64bits(0xffffffff, 0xffffffffffffffff)

func crc32bits(crc, word uint32) uint32 {
	t, w := crcShift, crc^bits.ReverseBytes32(word)
	return t[3][byte(w)] ^ t[2][byte(w>>8)] ^ t[1][byte(w>>16)] ^ t[0][w>>24]
}

func crc64bits(crc uint32, word uint64) uint32 {
	t, w := crcShift, uint64(crc)^bits.ReverseBytes64(word)
	return t[7][byte(w)] ^ t[6][byte(w>>8)] ^ t[5][byte(w>>16)] ^ t[4][byte(w>>24)] ^
		t[3][byte(w>>32)] ^ t[2][byte(w>>40)] ^ t[1][byte(w>>48)] ^ t[0][w>>56]
}
