package link

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/roce"
)

const (
	// datagramBatch is the most that one recvmmsg reads.
	datagramBatch = 16
	// controlRoom holds the control messages of one datagram, sent or received.
	controlRoom = 192
	// ipv6FlowInfo is IPV6_FLOWINFO, which package unix lacks.
	ipv6FlowInfo  = 11
	flowLabelMask = 1<<20 - 1
)

// datagramBuffers is the room for one recvmmsg.
type datagramBuffers struct {
	events  [maxPortQueues]unix.EpollEvent
	msgs    [datagramBatch]mmsghdr
	iovecs  [datagramBatch]unix.Iovec
	names   [datagramBatch]unix.RawSockaddrInet6
	control [datagramBatch][controlRoom]byte
	buffers []byte
}

func newDatagramBuffers() *datagramBuffers {
	c := &datagramBuffers{buffers: make([]byte, datagramBatch*frameRoom)}
	for i := range c.msgs {
		c.iovecs[i].Base = &c.buffers[i*frameRoom]
		c.iovecs[i].SetLen(frameRoom)
		c.msgs[i].hdr = unix.Msghdr{Name: (*byte)(unsafe.Pointer(&c.names[i])), Iov: &c.iovecs[i], Iovlen: 1, Control: &c.control[i][0]}
		c.rewind(i)
	}
	return c
}

func (c *datagramBuffers) rewind(i int) {
	c.msgs[i].hdr.Namelen = unix.SizeofSockaddrInet6
	c.msgs[i].hdr.SetControllen(len(c.control[i]))
}

// ready returns up to limit events of an epoll instance, without waiting.
func (c *datagramBuffers) ready(epoll, limit int) []unix.EpollEvent {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epoll), uintptr(unsafe.Pointer(&c.events[0])), uintptr(min(limit, len(c.events))), 0, 0, 0)
	if errno != 0 {
		return nil
	}
	return c.events[:n]
}

// take returns the i'th datagram, and makes its message ready for the next call.
func (c *datagramBuffers) take(i int) (data []byte, src netip.AddrPort, info control) {
	info = parseControl(c.control[i][:c.msgs[i].hdr.Controllen])
	c.rewind(i)
	return c.buffers[i*frameRoom:][:c.msgs[i].len], senderOf(&c.names[i]), info
}

func senderOf(name *unix.RawSockaddrInet6) netip.AddrPort {
	addr := netip.AddrFrom16(name.Addr)
	if name.Family == unix.AF_INET {
		addr = netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(name)).Addr)
	}
	return netip.AddrPortFrom(addr.Unmap(), binary.BigEndian.Uint16((*[2]byte)(unsafe.Pointer(&name.Port))[:]))
}

// control is what the control messages of a datagram say, as far as the socket asks for it.
type control struct {
	// Header has the destination, the traffic class, the hop limit and the flow label.
	roce.Header
	// segment is the size of the packets of a super-frame, or 0.
	segment int
	// origin is that of an entry in the error queue.
	origin uint8
}

func parseControl(b []byte) (c control) {
	type kind struct{ level, name int32 }
	for len(b) >= unix.SizeofCmsghdr {
		h, data, rest, err := unix.ParseOneSocketControlMessage(b)
		if b = rest; err != nil {
			break
		}
		var value [unix.SizeofInet6Pktinfo]byte // in case the kernel has cut it short
		copy(value[:], data)
		number := binary.NativeEndian.Uint32(value[:])
		switch (kind{h.Level, h.Type}) {
		case kind{unix.IPPROTO_IP, unix.IP_PKTINFO}:
			c.Dst = netip.AddrFrom4([4]byte(value[unsafe.Offsetof(unix.Inet4Pktinfo{}.Addr):]))
		case kind{unix.IPPROTO_IPV6, unix.IPV6_PKTINFO}:
			c.Dst = netip.AddrFrom16([16]byte(value[:])).Unmap()
		case kind{unix.IPPROTO_IP, unix.IP_TOS}:
			c.TrafficClass = value[0]
		case kind{unix.IPPROTO_IPV6, unix.IPV6_TCLASS}:
			c.TrafficClass = uint8(number)
		case kind{unix.IPPROTO_IP, unix.IP_TTL}, kind{unix.IPPROTO_IPV6, unix.IPV6_HOPLIMIT}:
			c.HopLimit = uint8(number)
		case kind{unix.IPPROTO_IPV6, ipv6FlowInfo}:
			c.FlowLabel = binary.BigEndian.Uint32(value[:]) & flowLabelMask
		case kind{unix.IPPROTO_UDP, unix.UDP_GRO}:
			c.segment = int(number)
		case kind{unix.IPPROTO_IP, unix.IP_RECVERR}, kind{unix.IPPROTO_IPV6, unix.IPV6_RECVERR}:
			c.origin = value[unsafe.Offsetof(unix.SockExtendedErr{}.Origin)]
		}
	}
	return c
}

// controlValue is the data of a control message.
type controlValue interface {
	uint16 | int32 | [4]byte | unix.Inet4Pktinfo | unix.Inet6Pktinfo
}

// appendControl appends a control message to b, which is aligned and has room.
func appendControl[T controlValue](b []byte, level, kind int32, value T) []byte {
	size := int(unsafe.Sizeof(value))
	message := b[len(b):][:unix.CmsgSpace(size)]
	h := (*unix.Cmsghdr)(unsafe.Pointer(&message[0]))
	h.Level, h.Type = level, kind
	h.SetLen(unix.CmsgLen(size))
	*(*T)(unsafe.Pointer(&message[unix.CmsgLen(0)])) = value
	return b[:len(b)+len(message)]
}
