// Package roce is the RoCEv2 wire format: the Ethernet, IP and UDP headers
// that carry a packet, the InfiniBand transport headers inside, sequence number
// arithmetic and the invariant CRC.
//
// A frame splits into a [Header] and the transport bytes, which run from the
// base transport header to the ICRC. [Packet] decodes the transport bytes.
// Nothing here does I/O, and nothing allocates unless it returns an error or
// grows a slice that it appends to.
//
// All types are plain values whose zero value is ready to parse into. Different
// values may be used concurrently. The caller owns every buffer: parsing returns
// slices of its input, and nothing else keeps one.
package roce

import "errors"

const (
	// Port is the UDP destination port of RoCEv2.
	Port = 4791
	// DefaultPKey is the partition key of full members of the default partition.
	DefaultPKey = 0xffff
	// GSIQPN is the number of the management queue pair.
	GSIQPN = 1
	// GSIQKey is the Q_Key of the management queue pair.
	GSIQKey = 0x80010000
	// MulticastQPN is the destination of multicast datagrams.
	MulticastQPN = 0xffffff
	// ICRCLen is the size of the invariant CRC that ends every packet.
	ICRCLen = 4
	// GRHLen is the space that the network header takes at the start of a
	// datagram's receive buffer.
	GRHLen = 40
	// MaxPayload is the largest path MTU.
	MaxPayload = 4096
	// MaxTransportLen is the size of the largest packet from its BTH to its ICRC.
	MaxTransportLen = bthLen + rethLen + immLen + MaxPayload + ICRCLen
)

// Errors from parsing. They are returned as they are, so that a flood of bad
// packets allocates nothing.
var (
	// ErrNotRoCE means that a frame is no UDP datagram to [Port].
	ErrNotRoCE = errors.New("not a RoCEv2 packet")
	// ErrTruncated means that there are fewer bytes than the headers need or claim.
	ErrTruncated = errors.New("packet is shorter than its headers say")
	// ErrLength means that the IP and UDP lengths contradict each other.
	ErrLength = errors.New("IP and UDP lengths disagree")
	// ErrIPOptions means that an IPv4 header has options, which RoCEv2 forbids.
	ErrIPOptions = errors.New("IPv4 header has options")
	// ErrFragment means that the packet is an IPv4 fragment, which RoCEv2 forbids.
	ErrFragment = errors.New("packet is an IP fragment")
	// ErrOpcode means that the opcode is not one of RC, UC, UD or the CNP.
	ErrOpcode = errors.New("unknown opcode")
)
