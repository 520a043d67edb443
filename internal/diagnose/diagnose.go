// Package diagnose says what is wrong with a frame, for a device and for a reader of
// captures alike. Finding the reason is cheap, so it can be done for every frame of a
// flood. The words, which have the values, are made only when someone will read them.
//
//	headers.go    the IP and UDP headers
//	frame.go      the Ethernet header, and the words for a frame that a link refuses
//	transport.go  the BTH
//	icrc.go       the mistake behind a bad ICRC
package diagnose

import (
	"encoding/binary"
	"math/bits"
)

const bthLen = 12

var be, le = binary.BigEndian, binary.LittleEndian

// WrongOrder is the clause to append for a field in the other byte order.
const WrongOrder = ": its bytes are in the wrong order"

// Swapped returns [WrongOrder] if got is want, a field of size bytes, in the other
// byte order. Otherwise it returns "".
func Swapped(got, want uint64, size int) string {
	if got != want && got == bits.ReverseBytes64(want)>>(64-8*size) {
		return WrongOrder
	}
	return ""
}
