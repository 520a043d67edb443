package ibcm

import (
	"time"

	"github.com/gorxe/gorxe/roce"
)

// State is the state of a [Conn].
type State uint8

// The states. MRAREQSent means that an MRA for the peer's REQ is armed: it is
// sent if the REQ is repeated. MRAREPSent is the same for a REP.
const (
	Idle State = iota
	REQSent
	REQRcvd
	MRAREQSent
	MRAREQRcvd
	REPSent
	REPRcvd
	MRAREPSent
	MRAREPRcvd
	Established
	DREQSent
	DREQRcvd
	Timewait
	SIDRREQSent
	SIDRREQRcvd
)

// String returns the name that a kernel trace has for s.
func (s State) String() string {
	return [...]string{
		"IDLE", "REQ_SENT", "REQ_RCVD", "MRA_REQ_SENT", "MRA_REQ_RCVD", "REP_SENT", "REP_RCVD",
		"MRA_REP_SENT", "MRA_REP_RCVD", "ESTABLISHED", "DREQ_SENT", "DREQ_RCVD", "TIMEWAIT",
		"SIDR_REQ_SENT", "SIDR_REQ_RCVD",
	}[s]
}

// The four phases of the handshake, each with or without an MRA.
func (s State) awaitsREP() bool { return s == REQSent || s == MRAREQRcvd }
func (s State) owesREP() bool   { return s == REQRcvd || s == MRAREQSent }
func (s State) awaitsRTU() bool { return s == REPSent || s == MRAREPRcvd }
func (s State) owesRTU() bool   { return s == REPRcvd || s == MRAREPSent }

// The protocol's constants, as Linux's RDMA CM chooses them.
const (
	// PacketLifetime is the default bound on a packet's way to the peer.
	PacketLifetime roce.Timeout = 16

	responseTimeout roce.Timeout = 20
	serviceTimeout  roce.Timeout = 24
	ackDelay        roce.Timeout = 15
	maxRetries                   = 15
)

// wait returns how long the CM waits for a timeout code. Like Linux it counts
// whole milliseconds, and takes code 8 for one.
func wait(t roce.Timeout) time.Duration {
	return time.Millisecond << (max(t, 8) - 8)
}

// ackTimeout returns the code for a round trip plus the responder's delay,
// rounded to the nearer power of two.
func ackTimeout(delay, lifetime roce.Timeout) roce.Timeout {
	long, short := max(delay, lifetime+1), min(delay, lifetime+1)
	if long-short <= 1 {
		long++
	}
	return min(long, 31)
}
