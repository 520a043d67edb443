//go:build !purego

package roce

import (
	"hash/crc32"

	"golang.org/x/sys/cpu"
)

// hash/crc32 has the same instructions, but only from 1 KiB on, and it waits for each
// product before it starts the next. Here the packets of a run overlap in the processor.
var canFold = cpu.X86.HasAVX512VPCLMULQDQ && cpu.X86.HasAVX512VL

// foldFills reports whether foldBlocks can copy the payloads of packets of that size.
func foldFills(size int) bool {
	n := size - bthLen - ICRCLen
	return canFold && n > 0 && n%(2*crcBlock) == 0
}

// foldBlocks is [transportCRCs] for each packet's BTH and the whole blocks after it. It
// returns how many bytes of a packet that is, or 0 if it has done nothing. A payload must be
// nil unless foldFills allows it.
func foldBlocks(crcs []uint64, data []byte, size int, payload []byte) (done int) {
	blocks := (size - bthLen - ICRCLen) / crcBlock
	if !canFold || blocks == 0 {
		return 0
	}
	var from *byte
	if payload != nil {
		from = &payload[:len(crcs)*blocks*crcBlock][0]
	}
	foldAVX512(&crcs[0], len(crcs), &data[:len(crcs)*size][0], size, blocks, &foldFactors, from)
	for i, rest := range crcs {
		crcs[i] = uint64(crc32bits(uint32(rest), 0)) ^ rest>>32
	}
	return bthLen + blocks*crcBlock
}

// foldAVX512 replaces each of count registers with a polynomial of 64 bits that has the
// same remainder as the register after its packet.
//
//go:noescape
func foldAVX512(crcs *uint64, count int, data *byte, size, blocks int, k *factors, payload *byte)

// factors are multipliers for the two halves of 128 bits, which move those towards the end
// of the message without changing its remainder.
type factors struct {
	toEnd                [4][2]uint64 // each quarter of the last block, and the CRC's own 32 bits
	byTwoBlocks, byBlock [2]uint64
	by128, by64          [2]uint64
	bthMask              [4]uint32 // the byte that counts as all ones, in a BTH that follows 4 zeros
}

var foldFactors = factors{
	toEnd:       [4][2]uint64{moveBy(384 + 32), moveBy(256 + 32), moveBy(128 + 32), moveBy(32)},
	byTwoBlocks: moveBy(16 * crcBlock), byBlock: moveBy(8 * crcBlock),
	by128: moveBy(128), by64: moveBy(64), bthMask: [4]uint32{2: 0xff},
}

func moveBy(bits int) [2]uint64 { return [2]uint64{powerOfX(bits + 64), powerOfX(bits)} }

// powerOfX returns the factor for xⁿ modulo the CRC's polynomial. Bit 0 is the highest
// coefficient, and in that order a carry-less product is already multiplied by x.
func powerOfX(n int) uint64 {
	r := uint32(1) << 31
	for range n - 1 {
		r = r>>1 ^ crc32.IEEE&-(r&1)
	}
	return uint64(r) << 32
}
