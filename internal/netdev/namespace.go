package netdev

import (
	"runtime"

	"github.com/vishvananda/netns"
)

// ThreadNamespace is the file of the calling thread's network namespace.
const ThreadNamespace = "/proc/thread-self/ns/net"

// InNamespace locks the thread, moves it to another network namespace with enter, runs f
// and moves it back. A thread that cannot go back stays locked, and ends with its goroutine.
func InNamespace(enter, f func() error) error {
	runtime.LockOSThread()
	home, err := netns.GetFromPath(ThreadNamespace)
	if err == nil {
		defer func() { _ = home.Close() }()
		err = enter()
	}
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer func() {
		if netns.Set(home) == nil {
			runtime.UnlockOSThread()
		}
	}()
	return f()
}
