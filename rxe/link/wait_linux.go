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
)

const (
	spinTime     = 50 * time.Microsecond
	maxSpinTries = 512
	// maxMute is how long Wait can stay deaf because a spinner left in mid-spin.
	maxMute = time.Millisecond
	// A spinner is trusted to come back after minStreak prompt returns in a row.
	// Each time that it then does not, it takes twice as many, up to maxStreak.
	minStreak = 8
	maxStreak = 1024
	// packetTime is a generous estimate of what the caller spends on a packet.
	packetTime = 2 * time.Microsecond
	bulkBatch  = 16
)

// gate is an epoll instance that stands between the receiving socket and Go's poller.
// Waking the poller's thread doubles a round trip, and is wasted on a frame that a
// spinner is about to take. So the gate is muted from a Spin until the spinner gives
// up, a batch arrives or a Wait begins. For a spinner that keeps coming back, such as
// a program in a loop of requests and replies, it stays muted across batches too.
//
// Every use of the socket is inside a callback of raw, which close waits for.
// Only Wait uses raw.Read, which holds a lock while parked; raw.Control takes none.
type gate struct {
	file   *os.File
	raw    syscall.RawConn
	socket int

	// Callbacks of raw, bound once so as not to allocate.
	check func(fd uintptr) bool
	apply func(fd uintptr)

	woken, parked atomic.Bool

	epoch     time.Time
	spinStart atomic.Int64 // since epoch
	lastBatch atomic.Int64 // when the caller should be done with it, since epoch
	streak    atomic.Int32 // how often in a row the caller came back soon after a batch
	trusted   atomic.Int32 // the streak that keeps the gate muted

	muted   atomic.Bool // changed under mu
	mu      sync.Mutex
	guard   *time.Timer // ends a mute that nobody else has
	guarded bool
}

func (g *gate) open(socket int) error {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	err = errors.Join(
		unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, socket, &unix.EpollEvent{Events: unix.EPOLLIN}),
		unix.SetNonblock(fd, true)) // which makes NewFile use the poller
	g.file, g.socket, g.epoch = os.NewFile(uintptr(fd), "epoll"), socket, time.Now()
	g.check, g.apply = g.isReadable, g.applyMute
	g.trusted.Store(minStreak)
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
	if g.guard != nil {
		g.guard.Stop()
	}
	return err
}

// isReadable collects the gate's event. That also takes an emptied socket off the
// kernel's ready list, without which the end of a mute would wake nobody.
func (g *gate) isReadable(fd uintptr) bool {
	var event unix.EpollEvent
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, fd, uintptr(unsafe.Pointer(&event)), 1, 0, 0, 0)
	if event.Events&unix.EPOLLERR != 0 {
		_, _ = unix.GetsockoptInt(g.socket, unix.SOL_SOCKET, unix.SO_ERROR) // clears the news that the interface went down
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
	if g.raw.Control(g.apply) != nil || !muted || g.guarded {
		return
	}
	// The timer is left to run out, since stopping and starting it would cost more.
	if g.guarded = true; g.guard == nil {
		g.guard = time.AfterFunc(maxMute, g.endMute)
	} else {
		g.guard.Reset(maxMute)
	}
}

func (g *gate) now() int64 { return int64(time.Since(g.epoch)) }

// endMute opens the gate, unless a spinner is still at work.
func (g *gate) endMute() {
	g.mu.Lock()
	if g.muted.Load() && g.now()-max(g.spinStart.Load(), g.lastBatch.Load()) <= int64(2*spinTime) {
		g.guard.Reset(maxMute)
		g.mu.Unlock()
		return
	}
	g.guarded = false
	if trusted := g.trusted.Load(); g.muted.Load() && g.streak.Swap(0) >= trusted {
		g.trusted.Store(min(2*trusted, maxStreak))
	}
	g.mu.Unlock()
	g.setMuted(false)
}

// delivered follows a batch of n packets.
func (g *gate) delivered(n int) {
	now := g.now()
	// A receiver that never runs dry never spins, and has come back all the same.
	bulk := n >= bulkBatch && now-g.lastBatch.Load() <= int64(spinTime)
	if g.lastBatch.Store(now + int64(n)*int64(packetTime)); bulk {
		g.extendStreak()
	}
	if trusted := g.streak.Load() >= g.trusted.Load(); bulk || !trusted {
		g.setMuted(trusted)
	}
}

func (g *gate) extendStreak() {
	if g.streak.Load() < maxStreak {
		g.streak.Add(1)
	}
}

func (g *gate) applyMute(fd uintptr) {
	var event unix.EpollEvent
	if !g.muted.Load() {
		event.Events = unix.EPOLLIN
	}
	// Changing a registration allocates nothing, and so cannot fail.
	_, _, _ = unix.RawSyscall6(unix.SYS_EPOLL_CTL, fd, unix.EPOLL_CTL_MOD, uintptr(g.socket), uintptr(unsafe.Pointer(&event)), 0, 0)
}

// wait parks in Go's poller, from which wake gets it out with a deadline in the past.
// Each sets its own flag before it reads the other's, so no wake-up is lost.
func (s *Socket) wait() error {
	g := &s.sys.rx.gate
	g.setMuted(false)
	g.parked.Store(true)
	defer g.parked.Store(false)
	for !s.core.closed.Load() {
		if g.woken.Swap(false) || s.core.pending() {
			return nil
		}
		err := g.raw.Read(g.check)
		if !errors.Is(err, os.ErrDeadlineExceeded) && !s.core.closed.Load() {
			return nil
		}
		_ = g.file.SetReadDeadline(time.Time{}) // fails only after Close
	}
	return net.ErrClosed
}

func (s *Socket) wake() {
	g := &s.sys.rx.gate
	if !g.woken.Swap(true) && g.parked.Load() {
		_ = g.file.SetReadDeadline(time.Unix(1, 0)) // fails only after Close
	}
}

// spin shares one starting time among spinners; maxSpinTries bounds each of them.
func (s *Socket) spin(try int) bool {
	g := &s.sys.rx.gate
	now := g.now()
	if try == 0 {
		g.spinStart.Store(now)
		if now-g.lastBatch.Load() > int64(spinTime) {
			g.streak.Store(0)
		} else {
			g.extendStreak()
		}
	}
	again := try < maxSpinTries && now-g.spinStart.Load() <= int64(spinTime) && !s.core.closed.Load()
	if g.setMuted(again); again {
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	}
	return again
}
