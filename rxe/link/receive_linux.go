package link

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/mdlayher/packet"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const (
	// receiveBuffer is the socket buffer to ask for. With less than minReceiveBuffer,
	// which a few busy queue pairs can fill, the link adds a ring.
	receiveBuffer    = 8 << 20
	minReceiveBuffer = 2 << 20

	// frameRoom holds the largest frame. It is no power of two, so that the starts
	// of the buffers do not compete for the same cache lines.
	frameRoom = 64<<10 + 320
	// A batch has up to receiveFrames frames, or receiveSuperFrames while they are
	// large, so that it is still in the cache when the caller gets to it.
	receiveFrames      = 32
	receiveSuperFrames = 4
	largeFrame         = 16 << 10
)

// auxdata is the control message that carries a frame's VLAN tag.
type auxdata struct {
	hdr  unix.Cmsghdr
	data unix.TpacketAuxdata
}

// receiver is the receiving side of a link.
type receiver struct {
	gate gate
	own  *packetSocket // nil unless open
	// late gets the uppers' frames if the link was opened without any.
	late       atomic.Pointer[packetSocket]
	bufferSize int
	// Only followUppers uses these.
	started bool
	seesAll bool // own is bound to every interface
}

// packetSocket is a receiving socket with its buffers.
type packetSocket struct {
	descriptor
	ring *ring // nil if the socket's buffer is large enough

	// Used by Receive.
	read    func(fd uintptr)
	buffers []byte
	msgs    [receiveFrames]mmsghdr
	iovecs  [receiveFrames]unix.Iovec
	aux     [receiveFrames]auxdata
	names   [receiveFrames]unix.RawSockaddrLinklayer
	limit   int // frames in the next batch
}

func (s *Socket) openReceiver(index, mtu, bufferSize int) (err error) {
	r := &s.sys.rx
	r.bufferSize = bufferSize
	if r.own, err = s.openPacketSocket(index, mtu); err != nil {
		return err
	}
	if err := r.gate.open(int(r.own.descriptor)); err != nil {
		return err
	}
	return attachFilter(int(r.own.descriptor), append(roceFilter(), accept()))
}

// openPacketSocket binds to every protocol, since only then does the kernel report VLAN
// tags. Index 0 is every interface. The filter passes nothing until it is replaced.
func (s *Socket) openPacketSocket(index, mtu int) (*packetSocket, error) {
	nothing, err := bpf.Assemble([]bpf.Instruction{reject()})
	if err != nil {
		return nil, err
	}
	conn, err := packet.Listen(&net.Interface{Index: index}, packet.Raw, unix.ETH_P_ALL, &packet.Config{Filter: nothing})
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	fd, err := duplicate(conn)
	if err != nil {
		return nil, err
	}
	r := &packetSocket{descriptor: descriptor(fd)}
	if err := r.configure(fd, mtu, s.sys.rx.bufferSize); err != nil {
		return nil, errors.Join(err, r.close())
	}

	r.buffers, r.limit = make([]byte, receiveFrames*frameRoom), receiveFrames
	for i := range r.msgs {
		r.iovecs[i].Base = &r.buffers[i*frameRoom]
		r.iovecs[i].SetLen(frameRoom)
		r.msgs[i].hdr = unix.Msghdr{Iov: &r.iovecs[i], Iovlen: 1, Control: (*byte)(unsafe.Pointer(&r.aux[i]))}
		r.msgs[i].hdr.Name = (*byte)(unsafe.Pointer(&r.names[i]))
		r.rewind(i)
	}
	r.read = func(uintptr) { s.readSocket(r) }
	if r.ring != nil {
		r.read = func(uintptr) { s.readRing(r) }
	}
	return r, nil
}

// duplicate returns another descriptor of the socket, which Go's poller does not know.
func duplicate(conn syscall.Conn) (fd int, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return -1, err
	}
	if closed := raw.Control(func(old uintptr) { fd, err = unix.FcntlInt(old, unix.F_DUPFD_CLOEXEC, 0) }); closed != nil {
		return -1, closed
	}
	return fd, os.NewSyscallError("fcntl", err)
}

func (r *packetSocket) configure(fd, mtu, bufferSize int) (err error) {
	for _, option := range []int{unix.PACKET_VNET_HDR, unix.PACKET_AUXDATA, unix.PACKET_IGNORE_OUTGOING} {
		if err := unix.SetsockoptInt(fd, unix.SOL_PACKET, option, 1); err != nil {
			return os.NewSyscallError("setsockopt (Linux 5.0 or later is needed)", err)
		}
	}
	if growBuffer(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, bufferSize) < minReceiveBuffer {
		r.ring, err = newRing(fd, mtu)
	}
	return err
}

func (r *receiver) close() error {
	err := r.gate.close() // after which neither the sockets nor their rings are in use
	r.each(func(p *packetSocket) { err = errors.Join(err, p.close()) })
	return err
}

func (r *receiver) each(f func(*packetSocket)) {
	for _, p := range [...]*packetSocket{r.own, r.late.Load()} {
		if p != nil {
			f(p)
		}
	}
}

func (r *packetSocket) close() (err error) {
	if r.ring != nil {
		err = unix.Munmap(r.ring.memory)
	}
	return errors.Join(err, r.Close())
}

func (s *Socket) receive() {
	if s.catchUp() {
		return
	}
	r := &s.sys.rx
	r.each(func(p *packetSocket) { _ = r.gate.raw.Control(p.read) }) // fails only after Close
	if s.holdBack(); len(s.batch) > 0 {
		afterReceive()
		r.gate.delivered()
	}
}

func (s *Socket) readSocket(r *packetSocket) {
	n := s.recvmmsg(uintptr(r.descriptor), r.msgs[:r.limit])
	if n == 0 {
		return
	}
	v, size := s.view.Load(), 0
	for i := range n {
		size += s.unpackMessage(r, v, i, &r.names[i])
	}
	if r.limit = receiveFrames; size > n*largeFrame {
		r.limit = receiveSuperFrames
	}
}

// recvmmsg returns how many messages it filled.
func (s *Socket) recvmmsg(fd uintptr, msgs []mmsghdr) int {
	// The socket reports once, ahead of its frames, that the interface went down.
	for range 2 {
		switch n, errno := mmsg(unix.SYS_RECVMMSG, fd, msgs); errno {
		case 0:
			return n
		case unix.EAGAIN:
			return 0
		case unix.EINVAL: // a super-frame that this kernel cannot describe, and has discarded
			s.refuseUnreadable()
		}
	}
	return 0
}

// unpackMessage adds the packets of the i'th message to the batch and returns its size.
func (s *Socket) unpackMessage(r *packetSocket, v *view, i int, from *unix.RawSockaddrLinklayer) int {
	size := int(r.msgs[i].len)
	r.rewind(i)
	s.unpack(v, r.buffers[i*frameRoom:][:size], int(from.Ifindex), vlanTag(r.aux[i].data.Status, r.aux[i].data.Vlan_tci))
	return size
}

// rewind restores the lengths that the kernel overwrites in the i'th message.
func (r *packetSocket) rewind(i int) {
	r.msgs[i].hdr.Namelen = unix.SizeofSockaddrLinklayer
	r.msgs[i].hdr.SetControllen(int(unsafe.Sizeof(r.aux[i])))
}

func vlanTag(status uint32, tci uint16) uint16 {
	if status&unix.TP_STATUS_VLAN_VALID == 0 {
		return 0
	}
	return tci
}

func (s *Socket) countKernelDrops() {
	r := &s.sys.rx
	_ = r.gate.raw.Control(func(uintptr) { // fails only after Close
		r.each(func(p *packetSocket) {
			if stats, err := unix.GetsockoptTpacketStats(int(p.descriptor), unix.SOL_PACKET, unix.PACKET_STATISTICS); err == nil {
				s.receiveFull.Add(uint64(stats.Drops)) // reading resets them
			}
		})
	})
}
