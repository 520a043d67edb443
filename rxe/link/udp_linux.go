package link

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netdev"
	"github.com/gorxe/gorxe/roce"
)

// A link of KindUDP differs from one of KindPacket only in its sockets. The host's IP stack
// builds and strips the headers, so the link must know what that writes in the fields
// which the ICRC covers:
//
//	Field            Sent                                      Received
//	Addresses        Those asked for, unless NAT changes them  Shown
//	Source port      That of the one sending socket            Shown
//	Don't fragment   Set                                       Assumed
//	IPv4 ID          0, and counting up within a super-frame   Solved for
//
// udp_send_linux.go corrects each ICRC for that, udp_check_linux.go makes sure that the
// host does so, and udp_receive_linux.go solves.

// RoCE's source ports are the dynamic ones.
const (
	firstSourcePort = 0xc000
	sourcePortTries = 100
)

// hiddenMAC stands for an Ethernet address that the link cannot see, or that there is not.
// The host's stack finds the real one.
var hiddenMAC = roce.MAC{2, 'u', 'd', 'p', 0, 0}

// udpSockets is what a [Socket] of KindUDP has besides its transmitter and its gate.
type udpSockets struct {
	family  int    // AF_INET6, which serves IPv4 too, unless the host has none
	srcPort uint16 // of all that is sent
	// ownMAC is made up for an interface that is not Ethernet, and is otherwise zero. It
	// is random, since a peer tells hosts apart by the GUID that is made from it.
	ownMAC roce.MAC

	numbering numbering
	flows     answers[udpFlow]
	rx        udpReceiver

	filtered, noRoute atomic.Uint64

	warnAltered, warnFiltered, warnTooBig, warnUnchecked sync.Once
}

// openUDP opens the sockets, in the current thread's namespace.
func (s *Socket) openUDP(l netlink.Link, bufferSize int) error {
	u := &udpSockets{family: unix.AF_INET6, flows: answers[udpFlow]{least: time.Second}}
	s.sys.udp = u
	s.sys.ipsec.none.Store(true) // The stack applies the policies.
	if !netdev.Ethernet(l) {
		u.ownMAC = roce.MAC{2, byte(rand.Int()), byte(rand.Int()), byte(rand.Int()), byte(rand.Int()), byte(rand.Int())}
	}
	if withSocket(u.family, unix.SOCK_DGRAM, func(int) error { return nil }) != nil {
		u.family = unix.AF_INET
	}
	if err := u.rx.open(s, l.Attrs(), bufferSize); err != nil {
		return err
	}
	d, err := u.openFirstSender()
	if err != nil {
		return fmt.Errorf("open a UDP socket to send on %s: %w", l.Attrs().Name, err)
	}
	if tester, err := u.openSender(askForEchoes); err == nil {
		u.numbering = testNumbering(tester)
		_ = tester.Close() // it is released either way
	}
	return s.sys.tx.adopt(d)
}

// openFirstSender picks a free source port. It shares that only once it has it.
func (u *udpSockets) openFirstSender() (d descriptor, err error) {
	for range sourcePortTries {
		u.srcPort = uint16(firstSourcePort + rand.N(1<<16-firstSourcePort))
		d, err = u.openSender(func(fd int) error { return errors.Join(bindWildcard(fd, u.family, u.srcPort), shareAddress(fd)) })
		if !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	return d, err
}

func shareAddress(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) }

// openSender returns a sending socket. It is never connected: that would give it IPv4 IDs of its own.
func (u *udpSockets) openSender(bind func(fd int) error) (descriptor, error) {
	return newSocket(u.family, unix.SOCK_DGRAM, func(fd int) error {
		growBuffer(fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, sendBuffer)
		err := u.setOptions(fd, []option{
			{unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO},
			{unix.IPPROTO_IP, unix.IP_MULTICAST_LOOP, 0}, // The link loops packets itself.
			{unix.IPPROTO_IP, unix.IP_RECVERR, 1},        // Without it, a full qdisc drops in silence.
			{unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0},
			{unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_DO},
			{unix.IPPROTO_IPV6, unix.IPV6_DONTFRAG, 1},
			{unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_LOOP, 0},
			{unix.IPPROTO_IPV6, unix.IPV6_RECVERR, 1},
			{unix.IPPROTO_IPV6, unix.IPV6_AUTOFLOWLABEL, 0},
			{unix.IPPROTO_IPV6, unix.IPV6_FREEBIND, 1}, // An address has its GID while it is still tentative.
		})
		if err == nil {
			err = attachFilter(fd, []bpf.Instruction{reject()})
		}
		if err != nil {
			return err
		}
		return bind(fd)
	})
}

// option is a socket option with its value.
type option struct{ level, name, value int }

// setOptions leaves out those of IPv6 if the host has none.
func (u *udpSockets) setOptions(fd int, options []option) error {
	for _, o := range options {
		if o.level == unix.IPPROTO_IPV6 && u.family == unix.AF_INET {
			continue
		}
		if err := unix.SetsockoptInt(fd, o.level, o.name, o.value); err != nil {
			return os.NewSyscallError(fmt.Sprintf("setsockopt %d of level %d", o.name, o.level), err)
		}
	}
	return nil
}

func bindWildcard(fd, family int, port uint16) error {
	if family == unix.AF_INET {
		return unix.Bind(fd, &unix.SockaddrInet4{Port: int(port)})
	}
	return unix.Bind(fd, &unix.SockaddrInet6{Port: int(port)})
}

// close follows that of the gate.
func (u *udpSockets) close() error {
	if u == nil {
		return nil
	}
	u.flows.forget()
	return u.rx.close()
}
