//go:build linux && (amd64 || arm64)

package supervisor

import (
	"encoding/binary"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	pipeAtomic = 4096    // the kernel writes this much to a pipe whole or not at all
	maxBacklog = 1 << 20 // bytes of events kept for a program that does not read them
)

// pipe is the writing end of a descriptor from which the program reads events.
// Blocking, O_NONBLOCK, poll and signals are then the kernel's own. Holding no
// reading end makes the program's last close visible, as an error in epoll.
type pipe struct {
	epoll      int
	token      int32 // names the pipe in epoll's events
	recordSize int

	mu      sync.Mutex
	fd      int    // -1 once closed
	backlog []byte // records for which the pipe had no room
	stalled bool   // epoll is waiting for room
	sent    map[uint64]uint32
}

// newPipe also returns the reading end, for the caller to give away and close.
func newPipe(epoll int, token int32, recordSize int) (*pipe, int, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, -1, err
	}
	err := errors.Join(unix.SetNonblock(ends[1], true),
		unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, ends[1], &unix.EpollEvent{Fd: token}))
	if err != nil {
		closeFD(ends[:]...)
		return nil, -1, err
	}
	if recordSize == 1 { // a user's pipes shrink once they have too many pages in all
		_, _ = unix.FcntlInt(uintptr(ends[1]), unix.F_SETPIPE_SZ, pipeAtomic)
	}
	return &pipe{epoll: epoll, token: token, recordSize: recordSize, fd: ends[1], sent: map[uint64]uint32{}}, ends[0], nil
}

func (p *pipe) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.fd >= 0 {
		// A concurrent fork may hold a copy, which would keep it in epoll.
		_ = unix.EpollCtl(p.epoll, unix.EPOLL_CTL_DEL, p.fd, nil)
		closeFD(p.fd)
		p.fd = -1
	}
}

// send queues a record, which starts with the program's name for its object.
func (p *pipe) send(record []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.backlog) < maxBacklog {
		p.sent[binary.LittleEndian.Uint64(record)]++
		p.backlog = append(p.backlog, record...)
		p.flushLocked()
	}
}

func (p *pipe) flush() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.flushLocked()
}

func (p *pipe) flushLocked() {
	if p.fd < 0 {
		p.backlog = nil
		return
	}
	done := 0
	for done < len(p.backlog) {
		n, err := unix.Write(p.fd, p.backlog[done:min(done+pipeAtomic, len(p.backlog))])
		if err != nil {
			break
		}
		done += n
	}
	p.backlog = slices.Delete(p.backlog, 0, done)
	if stalled := len(p.backlog) > 0; stalled != p.stalled {
		p.stalled = stalled
		event := unix.EpollEvent{Fd: p.token}
		if stalled {
			event.Events = unix.EPOLLOUT
		}
		_ = unix.EpollCtl(p.epoll, unix.EPOLL_CTL_MOD, p.fd, &event)
	}
}

// takeBackLocked empties the pipe and returns what the program had not read.
func (p *pipe) takeBackLocked() []byte {
	n, err := unix.IoctlGetInt(p.fd, unix.TIOCINQ)
	if err != nil || n == 0 {
		return nil
	}
	reader, err := reopen(p.fd, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return nil
	}
	defer closeFD(reader)
	unread := make([]byte, n)
	n, _ = unix.Read(reader, unread)
	return unread[:max(n, 0)]
}

// retire removes the unread records of an object that is gone, and returns how
// many the program has read: the library waits for that many acknowledgements.
func (p *pipe) retire(user uint64) uint32 {
	p.mu.Lock()
	defer p.mu.Unlock()
	read := p.sent[user]
	if read == 0 {
		return 0
	}
	delete(p.sent, user)
	unread := append(p.takeBackLocked(), p.backlog...)
	p.backlog = nil
	for record := range slices.Chunk(unread[len(unread)%p.recordSize:], p.recordSize) {
		if binary.LittleEndian.Uint64(record) != user {
			p.backlog = append(p.backlog, record...)
		} else if read > 0 {
			read--
		}
	}
	p.flushLocked()
	return read
}

// show keeps the pipe of an event channel readable exactly while events wait. Each
// that is gained adds a byte, which gives EPOLLET an edge and wakes one thread.
func (p *pipe) show(waiting int, gained bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if gained {
		if _, err := unix.Write(p.fd, []byte{0}); err == nil {
			return
		}
	} else if n, _ := unix.IoctlGetInt(p.fd, unix.TIOCINQ); (n > 0) == (waiting > 0) {
		return
	}
	// Only a thread that waits reads a byte, so the pipe can fill up.
	p.takeBackLocked()
	_, _ = unix.Write(p.fd, make([]byte, min(waiting, pipeAtomic/4)))
}
