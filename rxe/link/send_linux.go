package link

import (
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/backlog"
	"github.com/gorxe/gorxe/internal/ifstate"
	"github.com/gorxe/gorxe/roce"
)

const (
	sendBuffer = 4 << 20
	sendFrames = 64  // for each sendmmsg
	sendIovecs = 384 // a frame needs at most two for each packet
	// One Send may wait sendWaits times, for sendWait each, for a full queue to move.
	sendWaits = 100
	sendWait  = 100 * time.Microsecond
)

// mmsghdr is the kernel's struct of that name.
type mmsghdr struct {
	hdr unix.Msghdr
	len uint32
}

// mmsg makes a sendmmsg or recvmmsg call that cannot block.
func mmsg(call, fd uintptr, msgs []mmsghdr) (int, syscall.Errno) {
	n, _, errno := unix.RawSyscall6(call, fd, uintptr(unsafe.Pointer(&msgs[0])), uintptr(len(msgs)), unix.MSG_DONTWAIT, 0, 0)
	return int(n), errno
}

// transmitter is the sending socket. It stays out of Go's poller, which the kernel
// would otherwise wake for every frame that it has finished with.
type transmitter struct {
	file    *os.File
	raw     syscall.RawConn
	backlog backlog.Limit

	mu   sync.Mutex
	idle []*sender
}

// open binds with protocol 0, which receives nothing and sends any EtherType.
func (t *transmitter) open(index int) error {
	d, err := newSocket(unix.AF_PACKET, unix.SOCK_RAW, func(fd int) error {
		growBuffer(fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, sendBuffer)
		if err := unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1); err != nil {
			return os.NewSyscallError("setsockopt PACKET_VNET_HDR", err)
		}
		return os.NewSyscallError("bind", unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: index}))
	})
	if err != nil {
		return err
	}
	return t.adopt(d)
}

// adopt takes a socket over.
func (t *transmitter) adopt(d descriptor) error {
	err := unix.SetNonblock(int(d), false) // which keeps NewFile from using the poller
	if t.file = os.NewFile(uintptr(d), "link"); err == nil {
		t.watchBacklog()
		t.raw, err = t.file.SyscallConn()
	}
	return err
}

// growBuffer asks for a socket buffer of size bytes and returns what it got.
func growBuffer(fd, force, option, size int) int {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, force, size) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, option, size) // the result is read back
	}
	got, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, option)
	return got / 2 // the kernel doubles it, for its own overhead
}

// sender is the scratch space of one Send.
type sender struct {
	link    *Socket
	msgs    [sendFrames]mmsghdr
	counts  [sendFrames]int // packets in each frame
	headers [sendFrames][vnetLen + maxHeaders]byte
	iovecs  [sendIovecs]unix.Iovec
	to      unix.RawSockaddrLinklayer
	waits   int
	drained bool       // the queue was found empty, and no frame has left since
	udp     *udpSender // nil for KindPacket

	// The arguments and results of transmit, which is bound once so as not to allocate.
	transmit func(fd uintptr)
	run      []Packet // what is left to send
	skip     int      // packets of run[0] that have been sent
	via      *netif
	taken    int
	err      error
}

func (s *Socket) borrowSender() *sender {
	t := &s.sys.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := len(t.idle); n > 0 {
		w := t.idle[n-1]
		t.idle = t.idle[:n-1]
		return w
	}
	w := &sender{link: s}
	for i := range w.msgs {
		w.msgs[i].hdr.Name, w.msgs[i].hdr.Namelen = (*byte)(unsafe.Pointer(&w.to)), unix.SizeofSockaddrLinklayer
	}
	if u := s.sys.udp; u != nil {
		w.udp = &udpSender{udpSockets: u, icrcs: make([]byte, 0, sendFrames*maxSegments*roce.ICRCLen)}
	}
	w.transmit = w.transmitRun
	return w
}

func (s *Socket) returnSender(w *sender) {
	w.run, w.via, w.err, w.waits, w.drained = nil, nil, nil, 0, false
	t := &s.sys.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	t.idle = append(t.idle, w)
}

func (s *Socket) send(packets []Packet) (int, error) {
	w := s.borrowSender()
	defer s.returnSender(w)
	v, taken := s.view.Load(), 0
	for len(packets) > 0 {
		n, via, err := v.nextRun(packets)
		if err != nil {
			return taken, err
		}
		run := packets[:n]
		looped, onWire := s.loopBack(v, via, run)
		if looped {
			s.Wake()
		}
		if onWire {
			for i := range run {
				if p := &run[i]; p.Unsealed {
					p.Run().Seal(&p.Header)
				}
			}
			w.run, w.skip, w.via, w.taken = run, 0, via, 0
			beforeSend()
			if w.udp != nil {
				w.sendDatagrams()
			} else if s.sys.tx.raw.Control(w.transmit) != nil {
				return taken, net.ErrClosed
			}
			if w.err != nil {
				return taken + w.taken, w.err
			}
		}
		packets, taken = packets[n:], taken+Count(run)
	}
	return taken, nil
}

// transmitRun sends w.run, and sets w.taken and w.err.
func (w *sender) transmitRun(fd uintptr) {
	for len(w.run) > 0 && w.err == nil {
		w.transmitFrames(fd, sendFrames)
	}
}

// transmitFrames tries to send up to limit frames from the front of w.run.
func (w *sender) transmitFrames(fd uintptr, limit int) {
	frames, iovecs := w.build(w.run, w.skip, limit)
	if w.flush(fd, frames); w.udp != nil {
		w.udp.restore()
	}
	clear(w.iovecs[:iovecs]) // they would keep the caller's memory alive
}

// packs reports whether p may leave in a super-frame now.
func (w *sender) packs(p *Packet) bool {
	return w.link.packs(p) && (w.udp == nil || !w.udp.flow.single)
}

// build fills the messages from the front of packets, less the first skip, and returns
// how many messages and iovecs that took. They leave by their own interface, so the kernel
// adds an upper's tags and priority, and picks the port of a bridge or bond.
func (w *sender) build(packets []Packet, skip, limit int) (frames, iovecs int) {
	bytes := 0
	w.to = unix.RawSockaddrLinklayer{Family: unix.AF_PACKET, Ifindex: int32(w.via.Index)}
	for ; len(packets) > 0 && frames < limit && iovecs+2*maxSegments <= sendIovecs; frames++ {
		p := &packets[0]
		h, run := p.Header, p.Run()
		count, joined, size := 1, 1, len(p.Data)
		switch {
		case p.Segment != 0:
			_, run = run.Cut(skip)
			run = frameOf(run, w.packs(p))
			count, size = run.Len(), len(run.Data)
			h.ID += uint16(skip)
		case len(packets) > 1 && w.packs(p):
			count, size = pack(packets)
			joined = count
		}
		iov := w.iovecs[iovecs:iovecs]
		if u := w.udp; u != nil {
			if u.isSwapped(run.Data) || slices.ContainsFunc(packets[1:joined], func(p Packet) bool { return u.isSwapped(p.Data) }) {
				break
			}
			iov = w.buildDatagram(frames, iov, &h, run, packets[1:joined])
		} else {
			if w.via.VLAN != 0 {
				h.VLAN = 0
			}
			iov = appendIovec(iov, appendHeaders(w.headers[frames][:0], &h, len(run.First()), size, p.Checksummed && w.packs(p)))
			iov = appendIovec(iov, run.Data)
			for i := 1; i < joined; i++ {
				iov = appendIovec(iov, packets[i].Data)
			}
		}
		w.msgs[frames].hdr.Iov = &w.iovecs[iovecs]
		w.msgs[frames].hdr.SetIovlen(len(iov))
		w.counts[frames] = count
		packets, skip = after(packets, skip+count)
		iovecs, bytes = iovecs+len(iov), bytes+size
	}
	w.link.sys.tx.backlog.Add(bytes + frames*frameOverhead)
	return frames, iovecs
}

// after returns the runs without their first n packets, of which skip are still in the first.
func after(runs []Packet, n int) (rest []Packet, skip int) {
	for n > 0 {
		count := runs[0].Run().Len()
		if count > n {
			break
		}
		runs, n = runs[1:], n-count
	}
	return runs, n
}

// appendIovec adds b to iov, by extending the last element if b follows it in memory.
func appendIovec(iov []unix.Iovec, b []byte) []unix.Iovec {
	if len(b) == 0 {
		return iov
	}
	if len(iov) > 0 {
		last := &iov[len(iov)-1]
		if uintptr(unsafe.Pointer(last.Base))+uintptr(last.Len) == uintptr(unsafe.Pointer(&b[0])) {
			last.SetLen(int(last.Len) + len(b))
			return iov
		}
	}
	iov = append(iov, unix.Iovec{Base: &b[0]})
	iov[len(iov)-1].SetLen(len(b))
	return iov
}

// flush sends the frames that were built, and adds their packets to w.taken.
// It stops early on an error, or if the rest must be built again.
func (w *sender) flush(fd uintptr, frames int) {
	for next := 0; next < frames; {
		n, errno := mmsg(unix.SYS_SENDMMSG, fd, w.msgs[next:frames])
		switch {
		case errno == 0:
			w.drained = false
		case errno == unix.EINTR, (errno == unix.EAGAIN || errno == unix.ENOBUFS) && w.awaitRoom(fd):
			continue
		case errno == unix.EAGAIN, errno == unix.ENOBUFS, errno == unix.ENOMEM:
			w.link.sendFull.Add(uint64(w.counts[next]))
			n = 1
		case w.udp != nil:
			if n = 1; !w.refused(fd, errno, w.counts[next]) {
				return
			}
		case errno == unix.EINVAL && w.counts[next] > 1:
			if w.link.super.Swap(false) {
				w.link.sys.log.Info("the kernel refuses super-frames, which need Linux 6.2; sending single frames")
			}
			return
		default:
			w.err = w.explain(errno)
			return
		}
		if w.udp != nil {
			w.udp.failed, w.udp.tries = 0, 0
		}
		for ; n > 0; n, next = n-1, next+1 {
			w.taken += w.counts[next]
			w.run, w.skip = after(w.run, w.skip+w.counts[next])
		}
	}
}

// awaitRoom follows a refusal by the socket's buffer or the qdisc, and reports whether to try
// again. It waits a moment for that, unless this Send has waited enough.
func (w *sender) awaitRoom(fd uintptr) bool {
	if w.waits == sendWaits {
		return false
	}
	// The queue may have run empty since the refusal, if this thread lost its processor.
	// If an empty queue refuses the frame too, waiting will not help.
	before := w.drained
	if w.drained = queuedBytes(fd) == 0; w.drained {
		return !before
	}
	w.waits++
	pause := unix.NsecToTimespec(int64(sendWait)) // time.Sleep would take a millisecond
	_ = unix.Nanosleep(&pause, nil)               // a signal only shortens it
	return true
}

// explain names a failure that the kernel knew of before netlink told the link.
func (w *sender) explain(errno syscall.Errno) error {
	name := w.via.Name
	switch errno {
	case unix.ENETDOWN:
		return ifstate.DownError(name, false)
	case unix.ENXIO, unix.ENODEV:
		return removedError(name)
	case unix.EMSGSIZE:
		return fmt.Errorf("%s: %w, which was just lowered; lower the path MTU too", name, ErrTooBig)
	default:
		return fmt.Errorf("send on %s: %w", name, errno)
	}
}
