package roce

import "math/bits"

// The ICRC is linear: a change to the headers changes it by an amount that depends only
// on the change and on the number of bytes that follow. So it can be carried over to
// other headers without reading the packet, and 32 adjacent bits can be solved for.

// AppendResealed appends the four ICRC bytes that each packet needs if the run leaves with the
// header to, and not with the header from that it was sealed for. A wrong ICRC stays wrong,
// and one of [SealRxeFlush] stays such. It stops at a packet too short to have one.
func (r Run) AppendResealed(icrcs []byte, from, to *Header) []byte {
	var size int
	var change, factor uint32
	for i := 0; ; i++ {
		var packet Run
		if packet, r = r.Cut(1); len(packet.Data) < bthLen+ICRCLen {
			return icrcs
		}
		if len(packet.Data) != size {
			size = len(packet.Data)
			change, factor = headerCRC(from, size)^headerCRC(to, size), afterBytes.power(size-ICRCLen)
		}
		delta := multiply(change^idCRC(from, i)^idCRC(to, i), factor)
		if Opcode(packet.Data[0]) == Flush {
			h := *from
			if h.ID += uint16(i); VerifyRxeFlush(&h, packet.Data) {
				delta = multiply(delta, factor)
			}
		}
		icrcs = le.AppendUint32(icrcs, le.Uint32(packet.Data[size-ICRCLen:])^delta)
	}
}

// SolveID is [Verify] for an IPv4 packet whose ID is unknown, as on a UDP socket. If an ID
// makes the ICRC right, also that of [VerifyRxeFlush], it sets that in h. This leaves 16 bits
// to detect damage: any one wrong bit fails, and of other damaged packets one in 65,536 passes.
func SolveID(h *Header, transport []byte) bool {
	if len(transport) < bthLen+ICRCLen || !h.Dst.Is4() {
		return false
	}
	const fromID = ipv4Len - 4 + udpLen
	covered, guess := len(transport)-ICRCLen, *h
	guess.ID = 0
	solve := func(icrc uint32, distance int) bool {
		// How the ID, the flags and the fragment offset differ from the guess.
		word := bits.ReverseBytes32(multiply(icrc^le.Uint32(transport[covered:]), beforeBytes.power(distance)))
		if uint16(word) != 0 {
			return false
		}
		h.ID = uint16(word >> 16)
		return true
	}
	return solve(ICRC(&guess, transport), fromID+covered) ||
		len(transport) == Flush.HeaderLen()+ICRCLen && Opcode(transport[0]) == Flush && solve(rxeFlushICRC(&guess, transport), fromID+2*covered)
}

// powers has the powers of a polynomial modulo the CRC's, for each byte of the exponent.
type powers [3][256]uint32

// In a CRC register the top bit is the coefficient of 1.
const (
	polynomialOne      = 1 << 31
	polynomialX        = 1 << 30
	polynomialInverseX = 0xdb710641
)

// A byte that follows multiplies a change to the register by x to the 8th.
var afterBytes, beforeBytes = bytePowers(polynomialX), bytePowers(polynomialInverseX)

func bytePowers(x uint32) *powers {
	for range 3 {
		x = multiply(x, x)
	}
	var t powers
	for i := range t {
		product := uint32(polynomialOne)
		for n := range t[i] {
			t[i][n], product = product, multiply(product, x)
		}
		x = product
	}
	return &t
}

func (t *powers) power(n int) uint32 {
	product := multiply(t[0][byte(n)], t[1][byte(n>>8)])
	if n>>16 != 0 {
		product = multiply(product, t[2][byte(n>>16)])
	}
	return product
}

// multiply returns the product of two registers modulo the CRC's polynomial. An integer
// product of every fourth bit leaves room for its carries, which the masks then drop.
func multiply(a, b uint32) uint32 {
	const m = 0x1111111111111111
	a0, a1, a2, a3 := uint64(a)&m, uint64(a)&(m<<1), uint64(a)&(m<<2), uint64(a)&(m<<3)
	b0, b1, b2, b3 := uint64(b)&m, uint64(b)&(m<<1), uint64(b)&(m<<2), uint64(b)&(m<<3)
	product := (a0*b0^a1*b3^a2*b2^a3*b1)&m | (a0*b1^a1*b0^a2*b3^a3*b2)&(m<<1) |
		(a0*b2^a1*b1^a2*b0^a3*b3)&(m<<2) | (a0*b3^a1*b2^a2*b1^a3*b0)&(m<<3)
	return uint32(product>>31) ^ crc32bits(uint32(product<<1), 0)
}
