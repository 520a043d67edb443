package link

import (
	"cmp"
	"fmt"
	"os"
	"runtime"

	"github.com/vishvananda/netns"

	"github.com/gorxe/gorxe/internal/netdev"
)

// namespace is where a link makes its sockets. The zero value is wherever the thread is.
type namespace struct{ file *os.File }

func openNamespace(path string) (namespace, error) {
	if path == "" {
		file, _ := os.Open(netdev.ThreadNamespace) // without /proc, no thread is likely to have moved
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
	go func() { result <- netdev.InNamespace(n.enter, f) }() // so that the caller's thread is never left there
	return <-result
}

// isCurrent reports whether the thread is there already, and so needs no privilege.
func (n namespace) isCurrent() bool {
	want, err := n.file.Stat()
	if err != nil {
		return false
	}
	current, err := os.Stat(netdev.ThreadNamespace)
	return err == nil && os.SameFile(want, current)
}

func (n namespace) enter() error {
	raw, err := n.file.SyscallConn() // which keeps close from freeing the descriptor meanwhile
	if err == nil {
		closed := raw.Control(func(fd uintptr) { err = netns.Set(netns.NsHandle(fd)) })
		err = cmp.Or(closed, err)
	}
	if err != nil {
		return fmt.Errorf("enter network namespace %s: %w; that needs a namespace file and CAP_SYS_ADMIN", n.file.Name(), err)
	}
	return nil
}

func (n namespace) close() error {
	if n.file == nil {
		return nil
	}
	return n.file.Close()
}
