package roce

import "math/bits"

// MTU is a path MTU: the most payload bytes that one packet carries.
// It is 256, 512, 1024, 2048 or 4096.
type MTU int

// MTUFromCode returns the MTU that verbs and the connection manager encode as
// 1 to 5, or 0 for any other code.
func MTUFromCode(code uint8) MTU {
	if code < 1 || code > 5 {
		return 0
	}
	return 128 << code
}

// LargestMTU returns the largest MTU of at most n bytes, but no less than 256.
func LargestMTU(n int) MTU {
	return 1 << (bits.Len(uint(min(max(n, 256), MaxPayload))) - 1)
}

// Valid reports whether m is one of the five path MTUs.
func (m MTU) Valid() bool { return m == LargestMTU(int(m)) }

// Code returns the encoding of m, 1 to 5, or 0 if m is not valid.
func (m MTU) Code() uint8 {
	if !m.Valid() {
		return 0
	}
	return uint8(bits.Len(uint(m)) - 8)
}
