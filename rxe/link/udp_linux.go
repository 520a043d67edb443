package link

import (
	"errors"
	"fmt"
	"io"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/roce"
)

// discardPort is where a datagram goes whose only purpose is to make the kernel ask for a neighbour.
const discardPort = 9

// holdPorts keeps a socket on the RoCE port of each interface, so that the host's own
// stack, which sees every frame too, does not answer "port unreachable".
func (s *Socket) holdPorts(v *view) {
	for index, d := range s.sys.ports {
		if v.removed || v.find(index) == nil {
			_ = d.Close() // it is released either way
			delete(s.sys.ports, index)
		}
	}
	for _, n := range v.netifs {
		if _, held := s.sys.ports[n.Index]; held || v.removed {
			continue
		}
		err := s.sys.ns.do(func() error {
			d, err := holdPort(unix.AF_INET6, n.Index)
			if errors.Is(err, unix.EAFNOSUPPORT) {
				d, err = holdPort(unix.AF_INET, n.Index)
			}
			if err == nil {
				s.sys.ports[n.Index] = d
			}
			return err
		})
		if err != nil { // a loaded rdma_rxe has the port, and keeps the stack quiet as well
			s.sys.log.Debug("UDP port 4791 is not held", "on", n.Name, "error", err)
		}
	}
}

func holdPort(family, index int) (descriptor, error) {
	return newSocket(family, unix.SOCK_DGRAM, func(fd int) error {
		dropAll := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
		err := errors.Join(
			unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &dropAll),
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, index))
		if kernelAtLeast(6, 2) {
			// Without this the stack cuts each super-frame up only to drop the pieces.
			// With it, older kernels would build frames that a packet socket cannot read.
			err = errors.Join(err, unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_GRO, 1))
		}
		if family == unix.AF_INET {
			return errors.Join(err, unix.Bind(fd, &unix.SockaddrInet4{Port: roce.Port}))
		}
		return errors.Join(err,
			unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0),
			unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1),
			unix.Bind(fd, &unix.SockaddrInet6{Port: roce.Port}))
	})
}

func kernelAtLeast(major, minor int) bool {
	var name unix.Utsname
	var gotMajor, gotMinor int
	if unix.Uname(&name) != nil {
		return false
	}
	_, err := fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &gotMajor, &gotMinor)
	return err == nil && (gotMajor > major || gotMajor == major && gotMinor >= minor)
}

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

// prod sends an empty datagram to a neighbour, which needs no privilege.
func prod(index int, addr netip.Addr) error {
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
