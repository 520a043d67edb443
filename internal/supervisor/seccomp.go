//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bytes"
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// installFilter puts the calling thread under program and returns its listener.
func installFilter(program []bpf.Instruction) (int, error) {
	raw, err := bpf.Assemble(program)
	if err != nil {
		return -1, err
	}
	prog := unix.SockFprog{Len: uint16(len(raw)), Filter: (*unix.SockFilter)(unsafe.Pointer(&raw[0]))}
	// Without WAIT_KILLABLE_RECV a signal could make a command run twice.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV |
		unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	install := func() (uintptr, syscall.Errno) {
		fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&prog)))
		return fd, errno
	}
	fd, errno := install()
	if errno == unix.EACCES { // only an administrator may keep setuid programs working
		if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
			return -1, fmt.Errorf("cannot set no_new_privs, which a seccomp filter needs: %w", err)
		}
		fd, errno = install()
	}
	if errno != 0 {
		return -1, explainSeccomp(errno)
	}
	return int(fd), nil
}

func explainSeccomp(errno syscall.Errno) error {
	switch errno {
	case unix.EBUSY:
		return errors.New("this process already has a seccomp supervisor, and the kernel allows only one: " +
			"gorxe exec cannot be nested, so run the program directly to use the outer device")
	case unix.EINVAL:
		var name unix.Utsname
		_ = unix.Uname(&name)
		return fmt.Errorf("this kernel (%s) lacks the seccomp features that are needed: use Linux 5.19 or later",
			unix.ByteSliceToString(name.Release[:]))
	case unix.EMFILE, unix.ENFILE:
		return fmt.Errorf("cannot install a seccomp filter: %w; raise the limit with ulimit -n", errno)
	}
	return fmt.Errorf("seccomp is refused (%w): the container's or service's policy must allow the seccomp system call", errno)
}

// call is an intercepted system call, whose thread waits for an answer.
type call struct {
	listener int
	notification
}

// notification is struct seccomp_notif.
type notification struct {
	id      uint64
	tid     uint32
	_       uint32
	number  int32
	_       uint32
	address uint64 // of the instruction
	args    [6]uint64
}

func (c *call) ioctl(request uintptr, arg unsafe.Pointer) (int, error) {
	for {
		n, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(c.listener), request, uintptr(arg))
		if errno == 0 {
			return int(n), nil
		}
		if errno != unix.EINTR {
			return -1, errno
		}
	}
}

// receive takes the next call. It fails if a signal has withdrawn that call.
func (c *call) receive() error {
	c.notification = notification{}
	_, err := c.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&c.notification))
	return err
}

// answer ends the call. That fails only if the thread was killed meanwhile.
func (c *call) answer(value int, errno syscall.Errno, flags uint32) {
	response := struct {
		id    uint64
		value int64
		errno int32
		flags uint32
	}{c.id, int64(value), -int32(errno), flags}
	_, _ = c.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&response))
}

func (c *call) succeed(value int)        { c.answer(value, 0, 0) }
func (c *call) fail(errno syscall.Errno) { c.answer(0, errno, 0) }

// pass lets the kernel carry out the call.
func (c *call) pass() { c.answer(0, 0, unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE) }

// waiting reports whether the thread still waits, and so whether its ID still names it.
func (c *call) waiting() bool {
	_, err := c.ioctl(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&c.id))
	return err == nil
}

// give installs a copy of fd in the program, at number at or, if that is
// negative, at the lowest free one. It returns the number.
func (c *call) give(fd, at int) (int, error) {
	request := struct {
		id                      uint64
		flags, fd, at, newFlags uint32
	}{id: c.id, fd: uint32(fd), newFlags: unix.O_CLOEXEC}
	if at >= 0 {
		request.flags, request.at = unix.SECCOMP_ADDFD_FLAG_SETFD, uint32(at)
	}
	defer blockSignals()() // The kernel gives up this wait for any signal, and the runtime sends its own.
	return c.ioctl(unix.SECCOMP_IOCTL_NOTIF_ADDFD, unsafe.Pointer(&request))
}

type copier func(int, []unix.Iovec, []unix.RemoteIovec, uint) (int, error)

func (c *call) copy(with copier, addr uint64, b []byte) error {
	if len(b) == 0 {
		return nil
	}
	n, err := with(int(c.tid), []unix.Iovec{{Base: &b[0], Len: uint64(len(b))}},
		[]unix.RemoteIovec{{Base: uintptr(addr), Len: len(b)}}, 0)
	if err == nil && n < len(b) {
		return unix.EFAULT
	}
	return err
}

// read and write copy from and to the program's memory, within its protections.
func (c *call) read(addr uint64, b []byte) error  { return c.copy(unix.ProcessVMReadv, addr, b) }
func (c *call) write(addr uint64, b []byte) error { return c.copy(unix.ProcessVMWritev, addr, b) }

// path reads a string from the program, or as much of it as a device's path can take.
func (c *call) path(addr uint64) (string, error) {
	var buf [64]byte
	// The string may end just before an unmapped page.
	const page = 4096
	head := min(len(buf), int(page-addr%page))
	err := c.read(addr, buf[:head])
	if err == nil && bytes.IndexByte(buf[:head], 0) < 0 {
		err = c.read(addr+uint64(head), buf[head:])
	}
	return unix.ByteSliceToString(buf[:]), err
}
