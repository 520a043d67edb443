// Package checksum has the Internet checksum of RFC 1071.
package checksum

import "encoding/binary"

// Of returns the checksum of b, whose length is even. It is 0 if b contains a right one.
func Of(b []byte) uint16 { return ^Add(0, b) }

// Add adds the words of b to sum, in one's complement.
func Add(sum uint32, b []byte) uint16 {
	for ; len(b) >= 2; b = b[2:] {
		sum += uint32(binary.BigEndian.Uint16(b))
	}
	sum = sum>>16 + sum&0xffff
	return uint16(sum + sum>>16)
}
