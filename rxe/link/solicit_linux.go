package link

import (
	"net/netip"

	"golang.org/x/sys/unix"
)

// discardPort is where a datagram goes whose only purpose is to make the kernel ask for a neighbour.
const discardPort = 9

// sendEmptyDatagram sends an empty datagram to a neighbour, which needs no privilege.
func sendEmptyDatagram(index int, addr netip.Addr) error {
	return withSocket(familyOf(addr), unix.SOCK_DGRAM, func(fd int) error {
		if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, index); err != nil {
			return err
		}
		if addr.Is4() {
			return unix.Sendto(fd, nil, unix.MSG_DONTROUTE, &unix.SockaddrInet4{Addr: addr.As4(), Port: discardPort})
		}
		return unix.Sendto(fd, nil, 0, &unix.SockaddrInet6{Addr: addr.As16(), Port: discardPort, ZoneId: uint32(index)})
	})
}

func familyOf(addr netip.Addr) int {
	if addr.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}
