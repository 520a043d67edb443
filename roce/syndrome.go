package roce

import (
	"fmt"
	"time"
)

// Syndrome is the verdict in an acknowledgement.
type Syndrome uint8

// The syndromes. A positive acknowledgement may carry a credit count in place
// of SyndromeAck's low five bits, and [RNRNak] makes the remaining kind.
const (
	SyndromeAck        Syndrome = 0x1f
	NakSequence        Syndrome = 0x60
	NakInvalidRequest  Syndrome = 0x61
	NakRemoteAccess    Syndrome = 0x62
	NakRemoteOperation Syndrome = 0x63
)

// RNRNak returns the syndrome that says "receiver not ready, try again after t".
func RNRNak(t RNRTimer) Syndrome { return 0x20 | Syndrome(t&0x1f) }

// IsAck reports whether s is a positive acknowledgement.
func (s Syndrome) IsAck() bool { return s&0x60 == 0 }

// IsRNR reports whether s says that the receiver is not ready.
func (s Syndrome) IsRNR() bool { return s&0x60 == 0x20 }

// IsNak reports whether s is a negative acknowledgement other than RNR.
func (s Syndrome) IsNak() bool { return s&0x60 == 0x60 }

// RNRTimer returns the wait that an RNR NAK asks for.
func (s Syndrome) RNRTimer() RNRTimer { return RNRTimer(s & 0x1f) }

// String describes s in a few words.
func (s Syndrome) String() string {
	switch {
	case s.IsAck():
		return "ACK"
	case s.IsRNR():
		return fmt.Sprintf("RNR NAK (wait %v)", s.RNRTimer().Duration())
	case s == NakSequence:
		return "NAK sequence error"
	case s == NakInvalidRequest:
		return "NAK invalid request"
	case s == NakRemoteAccess:
		return "NAK remote access error"
	case s == NakRemoteOperation:
		return "NAK remote operational error"
	}
	return fmt.Sprintf("reserved syndrome 0x%02x", uint8(s))
}

// RNRTimer is the five-bit code for the wait after an RNR NAK. Code 1 is the
// shortest, 10 µs, and code 0 the longest, 655.36 ms.
type RNRTimer uint8

// Duration returns the wait that t stands for.
func (t RNRTimer) Duration() time.Duration {
	const unit = 10 * time.Microsecond
	// From code 2 on the scale runs 2, 3, 4, 6, 8, 12 units, and 0 follows 31.
	switch t &= 0x1f; t {
	case 0:
		t = 32
	case 1:
		return unit
	}
	return unit * time.Duration(2+t&1) << (t/2 - 1)
}

// Timeout is the five-bit code for a time of 4.096 µs × 2ⁿ.
type Timeout uint8

// Duration returns the time that t stands for.
func (t Timeout) Duration() time.Duration { return 4096 << (t & 0x1f) }
