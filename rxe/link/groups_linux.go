package link

import (
	"fmt"
	"io"
	"maps"

	"golang.org/x/sys/unix"
)

// stackInterface returns the interface on which the host's IP stack gets the frames of
// the one with that index: its bridge or bond, if it is a port.
func (v *view) stackInterface(index int) int {
	for range v.netifs { // a bound, in case events have made a circle
		if n := v.find(index); n != nil && n.Master != 0 && v.find(n.Master) != nil {
			index = n.Master
		}
	}
	return index
}

// followMasters moves the announcements when a port joins or leaves a bridge or bond.
func (s *Socket) followMasters(v *view) {
	masters := map[int]int{}
	for _, n := range v.netifs {
		if top := v.stackInterface(n.Index); top != n.Index {
			masters[n.Index] = top
		}
	}
	if maps.Equal(masters, s.sys.masters) {
		return
	}
	s.sys.masters = masters
	if err := s.groups.renew(s.announce); err != nil {
		s.sys.log.Warn("cannot keep a multicast membership", "error", err)
	}
}

// announce joins a group with an ordinary socket, which makes the kernel open the
// NIC's filter and speak IGMP or MLD for as long as the socket is open.
func (s *Socket) announce(m membership) (io.Closer, error) {
	var d descriptor
	m.iface = s.view.Load().stackInterface(m.iface)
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
		return nil, fmt.Errorf("join %v on %s: %w", m.group, s.view.Load().base().Name, err)
	}
	return d, nil
}
