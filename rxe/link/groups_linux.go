package link

import (
	"fmt"
	"io"

	"golang.org/x/sys/unix"
)

// announce joins a group with an ordinary socket, which makes the kernel open the
// NIC's filter and speak IGMP or MLD for as long as the socket is open.
func (s *Socket) announce(m membership) (io.Closer, error) {
	var d descriptor
	err := s.sys.ns.do(func() (err error) {
		d, err = newSocket(familyOf(m.group), unix.SOCK_DGRAM, func(fd int) error {
			if m.group.Is4() {
				request := unix.IPMreqn{Multiaddr: m.group.As4(), Ifindex: int32(m.iface)}
				return unix.SetsockoptIPMreqn(fd, unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, &request)
			}
			request := unix.IPv6Mreq{Multiaddr: m.group.As16(), Interface: uint32(m.iface)}
			return unix.SetsockoptIPv6Mreq(fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &request)
		})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("join %v on %s: %w", m.group, s.core.view.Load().base().Name, err)
	}
	return d, nil
}
