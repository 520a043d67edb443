package link

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/ifstate"
	"github.com/gorxe/gorxe/roce"
)

const (
	// maxPortQueues bounds the sockets that make up for a low net.core.rmem_max.
	maxPortQueues = 16
	// serviceMask selects the service from an opcode.
	serviceMask = 0xe0
)

// port is what a link has of the RoCE port on one interface.
type port struct {
	// sink keeps the stack from answering "port unreachable", and discards everything
	// but UD packets. It is nil if another has the port.
	sink *descriptor
	// queues get the UD packets that the stack delivers.
	queues []*portQueue
	// err says why there are no queues.
	err error
}

type portQueue struct {
	descriptor
	// raw is the family of a raw socket, whose datagrams come with their headers, or 0.
	raw   int
	drops uint32
}

func (p *port) close() (err error) {
	if p.sink != nil {
		err = p.sink.Close()
	}
	for _, q := range p.queues {
		err = errors.Join(err, q.Close())
	}
	return err
}

// holdPort takes the RoCE port of an interface, with an SO_REUSEPORT group of the sink
// and the queues. The kernel counts what a socket's filter discards together with what
// overflows it, so the queues have no filter, and get nothing but UD packets.
func holdPort(index, bufferSize int) (*port, error) {
	family := unix.AF_INET6
	sink, err := openSink(family, index)
	if errors.Is(err, unix.EAFNOSUPPORT) {
		family = unix.AF_INET
		sink, err = openSink(family, index)
	}
	if err != nil {
		return nil, err
	}
	p := &port{sink: &sink}
	for room := 0; err == nil && room < minReceiveBuffer && len(p.queues) < maxPortQueues; {
		var d descriptor
		d, err = newSocket(family, unix.SOCK_DGRAM, func(fd int) error {
			room += growBuffer(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, bufferSize)
			if err := errors.Join(reusePort(fd), askDestination(fd, family)); err != nil {
				return err
			}
			return bindPort(fd, family, index, len(p.queues) == 0)
		})
		if err == nil {
			p.queues = append(p.queues, &portQueue{descriptor: d})
		}
	}
	if err == nil {
		err = attachProgram(int(sink), unix.SO_ATTACH_REUSEPORT_CBPF, steering(len(p.queues)))
	}
	if err != nil {
		return nil, errors.Join(err, p.close())
	}
	return p, nil
}

// openSink binds before it allows sharing, so as never to join another's group.
func openSink(family, index int) (descriptor, error) {
	return newSocket(family, unix.SOCK_DGRAM, func(fd int) error {
		if err := attachFilter(fd, []bpf.Instruction{reject()}); err != nil {
			return err
		}
		if err := bindPort(fd, family, index, false); err != nil {
			return err
		}
		return reusePort(fd)
	})
}

func reusePort(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) }

// steering sends UD packets to any of the queues, and the rest to the sink, which is socket 0.
func steering(queues int) []bpf.Instruction {
	return []bpf.Instruction{
		bpf.LoadAbsolute{Size: 1},
		bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: serviceMask},
		bpf.JumpIf{Val: uint32(roce.ServiceUD), SkipTrue: 1},
		bpf.RetConstant{},
		bpf.LoadExtension{Num: bpf.ExtRand},
		bpf.ALUOpConstant{Op: bpf.ALUOpMod, Val: uint32(queues)},
		bpf.ALUOpConstant{Op: bpf.ALUOpAdd, Val: 1},
		bpf.RetA{},
	}
}

// bindPort binds a socket to the RoCE port. Multicast is not steered, but goes to every
// socket that takes it.
func bindPort(fd, family, index int, multicast bool) error {
	err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, index)
	if kernelAtLeast(6, 2) {
		// Without this the stack cuts each super-frame up only to drop the pieces.
		// With it, older kernels would build frames that a packet socket cannot read.
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_GRO, 1))
	}
	allGroups := 0
	if multicast {
		allGroups = 1
	}
	err = errors.Join(err, unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_MULTICAST_ALL, allGroups))
	if family == unix.AF_INET {
		return errors.Join(err, unix.Bind(fd, &unix.SockaddrInet4{Port: roce.Port}))
	}
	return errors.Join(err,
		unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_ALL, allGroups),
		unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0),
		unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1),
		unix.Bind(fd, &unix.SockaddrInet6{Port: roce.Port}))
}

func askDestination(fd, family int) error {
	if family == unix.AF_INET {
		return unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_PKTINFO, 1)
	}
	return unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1)
}

// watchPort stands in for holdPort where another has the port, such as a loaded
// rdma_rxe. Raw sockets are behind the firewall too, but cost every UDP packet a clone.
func watchPort(index, bufferSize int) *port {
	p := new(port)
	for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
		d, err := newProtocolSocket(family, unix.SOCK_RAW, unix.IPPROTO_UDP, func(fd int) error {
			growBuffer(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, bufferSize)
			return errors.Join(attachFilter(fd, rawFilter(family)),
				unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, index), askDestination(fd, family))
		})
		if err == nil {
			p.queues = append(p.queues, &portQueue{descriptor: d, raw: family})
		} else if !errors.Is(err, unix.EAFNOSUPPORT) {
			return &port{err: errors.Join(err, p.close())}
		}
	}
	return p
}

// rawFilter accepts UD packets for the RoCE port. Only for IPv4 does it see the IP header.
func rawFilter(family int) []bpf.Instruction {
	var findUDP bpf.Instruction = bpf.LoadConstant{Dst: bpf.RegX}
	if family == unix.AF_INET {
		findUDP = bpf.LoadMemShift{}
	}
	return []bpf.Instruction{
		findUDP,
		bpf.LoadIndirect{Off: 2, Size: 2},
		bpf.JumpIf{Val: roce.Port, SkipFalse: 4},
		bpf.LoadIndirect{Off: udpLen, Size: 1},
		bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: serviceMask},
		bpf.JumpIf{Val: uint32(roce.ServiceUD), SkipFalse: 1},
		bpf.RetConstant{Val: ifstate.MaxIPLen},
		bpf.RetConstant{},
	}
}

// attachProgram gives a socket a classic BPF program, by the socket option that says what for.
func attachProgram(fd, option int, program []bpf.Instruction) error {
	raw, err := bpf.Assemble(program)
	if err != nil {
		return err
	}
	code := make([]unix.SockFilter, len(raw))
	for i, r := range raw {
		code[i] = unix.SockFilter{Code: r.Op, Jt: r.Jt, Jf: r.Jf, K: r.K}
	}
	err = unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, option, &unix.SockFprog{Len: uint16(len(code)), Filter: &code[0]})
	return os.NewSyscallError("attach a BPF program", err)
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
