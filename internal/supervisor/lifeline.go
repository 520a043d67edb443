//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"

	"golang.org/x/sys/unix"
)

// lifeline has the kernel kill a process if the supervisor ends first, however it
// ends. Nothing else could tell a program that spins on a CQ.
//
// It is a pipe that is never written. When one end of a pipe is closed, the kernel
// sends the other end's signal to that end's owner, so both ends name the process.
type lifeline [2]int

func newLifeline(t thread) (lifeline, error) {
	var l lifeline
	pid := t.pid()
	if pid == 0 {
		return l, unix.ESRCH
	}
	if err := unix.Pipe2(l[:], unix.O_CLOEXEC); err != nil {
		return l, err
	}
	// A user's pipes shrink once they have too many pages in all.
	_, _ = unix.FcntlInt(uintptr(l[0]), unix.F_SETPIPE_SZ, pipeAtomic)
	err := errors.Join(l.set(unix.F_SETFL, unix.O_ASYNC), l.set(unix.F_SETSIG, int(unix.SIGKILL)), l.set(unix.F_SETOWN, pid))
	if err != nil {
		l.close()
	}
	return l, err
}

func (l lifeline) set(command, value int) error {
	_, reading := unix.FcntlInt(uintptr(l[0]), command, value)
	_, writing := unix.FcntlInt(uintptr(l[1]), command, value)
	return errors.Join(reading, writing)
}

// close lets the process live.
func (l lifeline) close() {
	_ = l.set(unix.F_SETOWN, 0)
	closeFD(l[:]...)
}
