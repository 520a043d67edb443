package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/spin"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// Watcher tells which memory files have been written to.
type Watcher struct {
	fd, stop int
	events   [256 * unix.SizeofInotifyEvent]byte
}

// NewWatcher returns a watcher of no file.
func NewWatcher() (*Watcher, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if errors.Is(err, unix.EMFILE) {
		return nil, fmt.Errorf("doorbells need an inotify instance (%w): raise the sysctl fs.inotify.max_user_instances, or else ulimit -n", err)
	} else if err != nil {
		return nil, fmt.Errorf("doorbells need inotify, which is refused: %w", err)
	}
	stop, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return nil, errors.Join(os.NewSyscallError("eventfd", err), unix.Close(fd))
	}
	return &Watcher{fd: fd, stop: stop}, nil
}

// Add watches f, and returns the number by which [Watcher.Written] names it.
func (w *Watcher) Add(f *File) (int32, error) {
	watch, err := unix.InotifyAddWatch(w.fd, "/proc/self/fd/"+strconv.Itoa(f.fd), unix.IN_MODIFY)
	if err != nil {
		return 0, fmt.Errorf("doorbells need an inotify watch (%w): raise the sysctl fs.inotify.max_user_watches", err)
	}
	return int32(watch), nil
}

// Remove ends a watch.
func (w *Watcher) Remove(watch int32) { _, _ = unix.InotifyRmWatch(w.fd, uint32(watch)) }

// Written appends the watches of files that have been written to since the last call,
// or [AnyFile]. It never waits, and is not safe for concurrent use.
func (w *Watcher) Written(watches []int32) []int32 {
	n, _ := unix.Read(w.fd, w.events[:])
	for at := 0; at < n; at += unix.SizeofInotifyEvent { // those of a file have no name
		watches = append(watches, int32(binary.NativeEndian.Uint32(w.events[at:])))
	}
	return watches
}

// Wait returns once a file may have been written to, or false after [Watcher.Interrupt].
// It blocks its thread, as Go's poller would wake a second one for each doorbell.
func (w *Watcher) Wait() bool {
	fds := [...]unix.PollFd{{Fd: int32(w.fd), Events: unix.POLLIN}, {Fd: int32(w.stop), Events: unix.POLLIN}}
	_, _ = spin.Await(fds[:])
	return fds[1].Revents == 0
}

// Interrupt ends this and every later Wait.
func (w *Watcher) Interrupt() { _, _ = unix.Write(w.stop, abi.Encode(uint64(1))) }

// Close ends all watches.
func (w *Watcher) Close() { _, _ = unix.Close(w.fd), unix.Close(w.stop) }

// RunPromptly gives the goroutine a thread of its own, with the shortest time slice. From
// Linux 6.12 on, such a thread takes the processor from a spinning one as soon as it wakes.
func RunPromptly() {
	runtime.LockOSThread()
	if attr, err := unix.SchedGetAttr(0, 0); err == nil && attr.Policy == unix.SCHED_NORMAL {
		attr.Runtime = uint64(100 * time.Microsecond)
		_ = unix.SchedSetAttr(0, attr, 0)
	}
}
