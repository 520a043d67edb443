package mad

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
)

// PortSpace is one of RDMA CM's sets of port numbers. They have nothing to do
// with the host's own TCP and UDP ports.
type PortSpace uint16

// The port spaces.
const (
	PortSpaceIPoIB PortSpace = 0x0002
	PortSpaceTCP   PortSpace = 0x0106 // connections
	PortSpaceUDP   PortSpace = 0x0111 // datagrams, found by [SIDRREQ]
	PortSpaceIB    PortSpace = 0x013f // either
)

// Valid reports whether s is one of the four port spaces.
func (s PortSpace) Valid() bool {
	return s == PortSpaceIPoIB || s == PortSpaceTCP || s == PortSpaceUDP || s == PortSpaceIB
}

// String returns "tcp", "udp", "ib", "ipoib" or a number.
func (s PortSpace) String() string {
	switch s {
	case PortSpaceIPoIB:
		return "ipoib"
	case PortSpaceTCP:
		return "tcp"
	case PortSpaceUDP:
		return "udp"
	case PortSpaceIB:
		return "ib"
	}
	return fmt.Sprintf("%#04x", uint16(s))
}

// ServiceID names what a request wants to reach.
type ServiceID uint64

// NewServiceID returns RDMA CM's service ID for a port.
func NewServiceID(space PortSpace, port uint16) ServiceID {
	return ServiceID(space)<<16 | ServiceID(port)
}

// Split is the inverse of [NewServiceID]. It reports whether s is RDMA CM's.
func (s ServiceID) Split() (space PortSpace, port uint16, ok bool) {
	space = PortSpace(s >> 16)
	return space, uint16(s), s>>32 == 0 && space.Valid()
}

// String returns a name such as "tcp/7174", or a number if s is not RDMA CM's.
func (s ServiceID) String() string {
	if space, port, ok := s.Split(); ok {
		return fmt.Sprintf("%v/%d", space, port)
	}
	return fmt.Sprintf("%#016x", uint64(s))
}

// IPHeaderLen is the size of an [IPHeader].
const IPHeaderLen = 36

// ErrIPHeader means that private data does not start with an [IPHeader].
var ErrIPHeader = errors.New("private data does not start with an RDMA CM header")

// IPHeader starts the private data of RDMA CM's [REQ] and [SIDRREQ]. Its
// addresses are of one family. The destination port is in the [ServiceID].
type IPHeader struct {
	Src netip.AddrPort
	Dst netip.Addr
}

// ParseIPHeader splits a request's private data into the header and the bytes
// that belong to the program, which point into private.
func ParseIPHeader(private []byte) (h IPHeader, rest []byte, err error) {
	if len(private) < IPHeaderLen || private[0] != 0 {
		return h, nil, ErrIPHeader
	}
	src, dst := private[4:20], private[20:IPHeaderLen]
	switch private[1] >> 4 {
	case 4:
		src, dst = src[12:], dst[12:]
	case 6:
	default:
		return h, nil, ErrIPHeader
	}
	addr, _ := netip.AddrFromSlice(src)
	h.Src = netip.AddrPortFrom(addr, binary.BigEndian.Uint16(private[2:]))
	h.Dst, _ = netip.AddrFromSlice(dst)
	return h, private[IPHeaderLen:], nil
}

// Append appends the [IPHeaderLen] bytes of h. Unlike in a GID, an IPv4
// address follows twelve zeros.
func (h IPHeader) Append(b []byte) []byte {
	version, src, dst := byte(6), h.Src.Addr().As16(), h.Dst.As16()
	if h.Dst.Is4() {
		version = 4
		clear(src[:12])
		clear(dst[:12])
	}
	b = binary.BigEndian.AppendUint16(append(b, 0, version<<4), h.Src.Port())
	return append(append(b, src[:]...), dst[:]...)
}
