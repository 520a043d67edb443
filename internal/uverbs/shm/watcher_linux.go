package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// Watcher tells which memory files have been written to.
type Watcher struct {
	file   *os.File
	fd     int
	events [256 * unix.SizeofInotifyEvent]byte
}

// NewWatcher returns a watcher of no file.
func NewWatcher() (*Watcher, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if errors.Is(err, unix.EMFILE) {
		return nil, fmt.Errorf("doorbells need an inotify instance (%w): raise the sysctl fs.inotify.max_user_instances, or else ulimit -n", err)
	} else if err != nil {
		return nil, fmt.Errorf("doorbells need inotify, which is refused: %w", err)
	}
	return &Watcher{file: os.NewFile(uintptr(fd), "inotify"), fd: fd}, nil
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

// Run calls take whenever a file may have been written to, and again for as long as
// it reports that one was. It returns once the watcher is closed.
func (w *Watcher) Run(take func() bool) {
	if conn, err := w.file.SyscallConn(); err == nil {
		for conn.Read(func(uintptr) bool { return take() }) == nil {
		}
	}
}

// Close ends all watches.
func (w *Watcher) Close() { _ = w.file.Close() }
