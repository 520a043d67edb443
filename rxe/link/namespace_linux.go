package link

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// namespace is where a link makes its sockets. The zero value is wherever the thread is.
type namespace struct{ file *os.File }

func openNamespace(path string) (namespace, error) {
	if path == "" {
		file, _ := os.Open(threadNamespace) // without /proc, no thread is likely to have moved
		return namespace{file}, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return namespace{}, fmt.Errorf("network namespace: %w; `ip netns list` shows those under /run/netns", err)
	}
	return namespace{file}, nil
}

// do calls f on a thread that is inside the namespace.
func (n namespace) do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if n.file == nil || n.isCurrent() {
		return f()
	}
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open(threadNamespace)
		if err != nil {
			runtime.UnlockOSThread()
			result <- err
			return
		}
		err = n.enterAnd(f)
		// A thread that cannot return stays locked, and ends with this goroutine.
		if setns(home) == nil {
			runtime.UnlockOSThread()
		}
		result <- errors.Join(err, home.Close())
	}()
	return <-result
}

// isCurrent reports whether the thread is there already, and so needs no privilege.
func (n namespace) isCurrent() bool {
	want, err := n.file.Stat()
	if err != nil {
		return false
	}
	current, err := os.Stat(threadNamespace)
	return err == nil && os.SameFile(want, current)
}

func (n namespace) enterAnd(f func() error) error {
	if err := setns(n.file); err != nil {
		return fmt.Errorf("enter network namespace %s: %w; that needs a namespace file and CAP_SYS_ADMIN", n.file.Name(), err)
	}
	return f()
}

func setns(file *os.File) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = unix.Setns(int(fd), unix.CLONE_NEWNET) }); closed != nil {
		return closed
	}
	return err
}

func (n namespace) close() error {
	if n.file == nil {
		return nil
	}
	return n.file.Close()
}
