//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// socket is a blocking stream socket. It avoids write, which the filter may intercept.
type socket int

func (s socket) Read(b []byte) (int, error) {
	n, err := ignoringEINTR(func() (int, error) { return unix.Read(int(s), b) })
	if n == 0 && err == nil {
		err = errPeerGone
	}
	return max(n, 0), err
}

func (s socket) Write(b []byte) (int, error) {
	for sent := 0; sent < len(b); {
		n, err := ignoringEINTR(func() (int, error) { return unix.SendmsgN(int(s), b[sent:], nil, nil, unix.MSG_NOSIGNAL) })
		if err != nil {
			return sent, err
		}
		sent += n
	}
	return len(b), nil
}

var errPeerGone = errors.New("the other process ended")

// spawnSelf executes this binary again. The child has stdio as its standard
// streams, every inheritable descriptor at its own number, and one end of a
// socket pair, whose number is passed to describe. The other end is returned.
func spawnSelf(stdio [3]uintptr, sys *syscall.SysProcAttr, describe func(fd string) (args, env []string)) (int, socket, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, -1, err
	}
	defer closeFD(pair[1])
	files := stdio[:]
	for inheritable(len(files)) {
		files = append(files, uintptr(len(files)))
	}
	args, env := describe(strconv.Itoa(len(files)))
	files = append(files, uintptr(pair[1]))
	pid, err := syscall.ForkExec("/proc/self/exe", args, &syscall.ProcAttr{Env: env, Files: files, Sys: sys})
	if err != nil {
		closeFD(pair[0])
		return 0, -1, err
	}
	return pid, socket(pair[0]), nil
}
