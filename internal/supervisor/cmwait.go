//go:build linux && (amd64 || arm64)

package supervisor

import (
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/supervisor/patch"
	"github.com/gorxe/gorxe/internal/uverbs"
)

// restartCall is the kernel's ERESTARTSYS. A thread with a pending signal turns
// it into EINTR or a fresh call, as the signal's handler asks.
const restartCall = syscall.Errno(512)

// A thread that waits in an unmarked call is checked for signals after
// signalCheck, and then ever less often, down to every slowestCheck.
const (
	signalCheck  = 20 * time.Millisecond
	slowestCheck = 500 * time.Millisecond
)

// getEvent answers with the channel's next event. If there is none, a stub waits by
// reading the channel, so that the kernel attends to signals and O_NONBLOCK.
func (p *Process) getEvent(c *call, f *file, request uverbs.Request) uverbs.Reply {
	reply := p.backend.Do(request)
	switch {
	case reply.Errno != unix.EAGAIN:
		return reply
	case c.marked():
		return uverbs.Reply{Errno: patch.Wait}
	case thread(c.tid).nonblocking(uint32(c.args[0])):
		return reply
	}
	return p.awaitEvent(c, f, request)
}

// awaitEvent keeps a thread in its call until the channel has an event or the thread has a signal.
func (p *Process) awaitEvent(c *call, f *file, request uverbs.Request) uverbs.Reply {
	for pause := signalCheck; ; pause = min(2*pause, slowestCheck) {
		select {
		case <-f.readable:
			if !c.waiting() {
				f.wake()
				return uverbs.Reply{Errno: unix.EINTR}
			}
			if reply := p.backend.Do(request); reply.Errno != unix.EAGAIN {
				f.wake() // another thread may be waiting for the next event
				return reply
			}
		case <-time.After(pause):
			if !c.waiting() || thread(c.tid).signalled() {
				return uverbs.Reply{Errno: restartCall}
			}
		case <-p.stopping:
			return uverbs.Reply{Errno: unix.ENODEV}
		}
	}
}
