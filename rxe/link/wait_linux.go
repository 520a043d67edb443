package link

import (
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/spin"
)

// maxMute is how long Wait can miss frames because a goroutine stopped calling Spin.
const maxMute = time.Millisecond

// gate is an epoll instance that stands between the receiving socket and Go's poller.
// Waking the poller's thread doubles a round trip, and is wasted on a frame that a
// spinner is about to take. So the gate is muted from a Spin until the spinner gives
// up, a batch arrives or a Wait begins. It also stays muted while batches are being
// read and nobody is in Wait.
//
// Every use of the socket is inside a callback of raw, which close waits for.
// Only Wait uses raw.Read, which holds a lock while parked; raw.Control takes none.
type gate struct {
	file   *os.File
	raw    syscall.RawConn
	socket int
	more   []int // further sockets; changed under mu
	// portsReady is set when the event is not the socket's, but that of the link's UDP ports.
	portsReady *atomic.Bool

	// Callbacks of raw, bound once so as not to allocate.
	check func(fd uintptr) bool
	apply func(fd uintptr)

	woken, parked atomic.Bool
	unwaited      atomic.Bool // a batch was read since the last Wait

	spins spin.Budget

	muted    atomic.Bool // changed under mu
	mu       sync.Mutex
	unmute   chans.Alarm // ends a mute that nobody else has ended
	unmuting bool        // unmute is set
}

func (g *gate) open(socket int) error {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	err = errors.Join(
		unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, socket, &unix.EpollEvent{Events: unix.EPOLLIN}),
		unix.SetNonblock(fd, true)) // which makes NewFile use the poller
	g.file, g.socket = os.NewFile(uintptr(fd), "epoll"), socket
	g.check, g.apply, g.unmute.Ring = g.isReadable, g.applyMute, g.endMute
	if err != nil {
		return os.NewSyscallError("epoll_ctl", err)
	}
	g.raw, err = g.file.SyscallConn()
	return err
}

func (g *gate) close() error {
	if g.file == nil {
		return nil
	}
	err := g.file.Close()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.unmute.Stop()
	return err
}

// isReadable collects the gate's event. That also takes an emptied socket off the
// kernel's ready list, without which the end of a mute would wake nobody.
func (g *gate) isReadable(fd uintptr) bool {
	var event unix.EpollEvent
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, fd, uintptr(unsafe.Pointer(&event)), 1, 0, 0, 0)
	if event.Fd == portEvent {
		g.portsReady.Store(true)
	}
	if event.Events&unix.EPOLLERR != 0 {
		_, _ = unix.GetsockoptInt(g.socket, unix.SOL_SOCKET, unix.SO_ERROR) // clears the ENETDOWN of an interface that went down
	}
	return n != 0 || errno != 0
}

func (g *gate) setMuted(muted bool) {
	if g.muted.Load() == muted {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.muted.Store(muted)
	if g.raw.Control(g.apply) != nil || !muted || g.unmuting {
		return
	}
	// The timer is left to run out, since stopping and starting it would cost more.
	g.unmuting = true
	g.unmute.Set(maxMute)
}

func (g *gate) endMute() {
	g.mu.Lock()
	g.unmuting = false
	g.mu.Unlock()
	g.listen()
}

// listen ends a mute if a Wait would miss something. A later Wait ends it itself.
func (g *gate) listen() {
	if g.parked.Load() {
		g.setMuted(false)
	}
}

// delivered is called after each received batch. It mutes the gate only from the second
// batch since the last Wait, as muting and unmuting cost a system call each.
func (g *gate) delivered() {
	if g.listen(); !g.parked.Load() && g.unwaited.Swap(true) {
		g.setMuted(true)
	}
}

func (g *gate) applyMute(fd uintptr) {
	var event unix.EpollEvent
	if !g.muted.Load() {
		event.Events = unix.EPOLLIN
	}
	// Changing a registration allocates nothing, and so cannot fail.
	_, _, _ = unix.RawSyscall6(unix.SYS_EPOLL_CTL, fd, unix.EPOLL_CTL_MOD, uintptr(g.socket), uintptr(unsafe.Pointer(&event)), 0, 0)
	for _, socket := range g.more {
		_, _, _ = unix.RawSyscall6(unix.SYS_EPOLL_CTL, fd, unix.EPOLL_CTL_MOD, uintptr(socket), uintptr(unsafe.Pointer(&event)), 0, 0)
	}
}

// add has the frames of another socket end a Wait too. It is muted with the next change.
func (g *gate) add(socket int) (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	closed := g.raw.Control(func(fd uintptr) {
		err = unix.EpollCtl(int(fd), unix.EPOLL_CTL_ADD, socket, &unix.EpollEvent{Events: unix.EPOLLIN})
	})
	if err = errors.Join(closed, os.NewSyscallError("epoll_ctl", err)); err == nil {
		g.more = append(g.more, socket)
	}
	return err
}

// Wait implements [Link].
func (s *Socket) Wait() error {
	// This parks in Go's poller, from which Wake gets it out with a deadline in the past.
	// Each sets its own flag before it reads the other's, so no wake-up is lost.
	g := &s.sys.rx.gate
	g.parked.Store(true)
	defer g.parked.Store(false)
	g.unwaited.Store(false)
	g.setMuted(false)
	for !s.closed.Load() {
		if g.woken.Swap(false) || s.pending() {
			return nil
		}
		err := g.raw.Read(g.check)
		if !errors.Is(err, os.ErrDeadlineExceeded) && !s.closed.Load() {
			return nil
		}
		_ = g.file.SetReadDeadline(time.Time{}) // fails only after Close
	}
	return net.ErrClosed
}

// Wake implements [Link].
func (s *Socket) Wake() {
	g := &s.sys.rx.gate
	if !g.woken.Swap(true) && g.parked.Load() {
		_ = g.file.SetReadDeadline(time.Unix(1, 0)) // fails only after Close
	}
}

// Spin implements [Spinner]. It allows about 50 µs of tries. Meanwhile arriving
// packets are left to the spinner and do not end a Wait; if it stops early without
// having received any, they may wait for another millisecond.
func (s *Socket) Spin(try int) bool {
	g := &s.sys.rx.gate
	if !g.spins.Allows(try) || s.closed.Load() {
		g.listen()
		return false
	}
	g.setMuted(true)
	g.spins.Yield()
	return true
}
