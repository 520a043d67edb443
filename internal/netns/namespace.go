package netns

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"sync"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/netdev"
)

// Namespace is a network namespace, held by a descriptor. It is safe for
// concurrent use, except that Close must come last.
//
// IPv6 in it does no duplicate address detection and solicits no routers, so
// addresses work without those delays.
type Namespace struct {
	name   string
	fd     netns.NsHandle
	handle *netlink.Handle

	closeOnce sync.Once
	closed    chan struct{}
	starts    chan start
	hasParent sync.Once
	parent    sync.WaitGroup
}

// NewNamespace makes a network namespace whose loopback interface is up. The name
// is only for messages. It needs a sandbox or root, and otherwise fails with
// [ErrRefused].
func NewNamespace(name string) (*Namespace, error) {
	n := &Namespace{name: name, fd: netns.None(), closed: make(chan struct{}), starts: make(chan start)}
	err := netdev.InNamespace(func() (err error) {
		n.fd, err = unshare()
		return err
	}, func() (err error) {
		if n.handle, err = newHandle(); err != nil {
			return err
		}
		for _, key := range []string{"all/accept_dad", "default/accept_dad", "default/router_solicitations"} {
			// IPv6 may be absent, or /proc/sys read-only. The namespace works regardless.
			_ = writeSysctl("ipv6/conf/"+key, "0")
		}
		return n.SetUp("lo", true)
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("network namespace %s: %w", name, err), n.Close())
	}
	return n, nil
}

// Name returns the name that the namespace was given.
func (n *Namespace) Name() string { return n.name }

// Path returns a file that names the namespace until Close, for this process and
// for its children.
func (n *Namespace) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), int(n.fd)) }

// Netlink returns a handle for what the methods do not cover.
// It belongs to the namespace.
func (n *Namespace) Netlink() *netlink.Handle { return n.handle }

// Do runs f on the calling goroutine, inside the namespace. Sockets that f opens
// stay there. Goroutines that it starts are outside.
func (n *Namespace) Do(f func() error) error {
	return netdev.InNamespace(func() error {
		if err := n.checkOpen(); err != nil {
			return err
		}
		return netns.Set(n.fd)
	}, f)
}

func (n *Namespace) checkOpen() error {
	if chans.Poll(n.closed) {
		return fmt.Errorf("network namespace %s: %w", n.name, os.ErrClosed)
	}
	return nil
}

// Start starts cmd inside the namespace; the caller waits for it as usual.
// The process is killed when the namespace is closed or this program ends.
func (n *Namespace) Start(cmd *exec.Cmd) error {
	dieWithThread(cmd)
	n.hasParent.Do(func() { n.parent.Go(n.startCommands) })
	started := make(chan error)
	select {
	case n.starts <- start{cmd, started}:
		return <-started
	case <-n.closed:
		return n.checkOpen()
	}
}

type start struct {
	cmd     *exec.Cmd
	started chan<- error
}

// startCommands is the parent of every command from Start. They die with its
// thread, so it keeps that from other goroutines.
func (n *Namespace) startCommands() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var children []*os.Process
	for {
		select {
		case s := <-n.starts:
			children = slices.DeleteFunc(children, func(p *os.Process) bool { return p.Signal(syscall.Signal(0)) != nil })
			err := n.Do(s.cmd.Start)
			if err == nil {
				children = append(children, s.cmd.Process)
			}
			s.started <- err
		case <-n.closed:
			for _, p := range children {
				_ = p.Kill() // it has usually ended
			}
			return
		}
	}
}

// Run runs cmd inside the namespace and waits for it.
func (n *Namespace) Run(cmd *exec.Cmd) error {
	dieWithThread(cmd)
	return n.Do(cmd.Run)
}

// Sysctl sets the file under /proc/sys/net with a name such as "ipv4/ip_forward".
func (n *Namespace) Sysctl(key, value string) error {
	return n.wrap("set", key, n.Do(func() error { return writeSysctl(key, value) }))
}

func writeSysctl(key, value string) error {
	return os.WriteFile("/proc/sys/net/"+key, []byte(value), 0)
}

// Close kills the commands from Start and lets go of the namespace, which goes
// with its interfaces once no socket is open in it. It may be called twice.
func (n *Namespace) Close() (err error) {
	n.closeOnce.Do(func() {
		close(n.closed)
		n.parent.Wait()
		if n.handle != nil {
			n.handle.Close()
		}
		if n.fd.IsOpen() {
			err = n.fd.Close()
		}
	})
	return err
}
