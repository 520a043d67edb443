package link

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/netdev"
	"github.com/gorxe/gorxe/roce"
)

// ownerAddr is the abstract Unix socket whose listener owns an interface. Such names
// are separate for each network namespace and vanish with their process. It has the
// index, which unlike the name survives renaming and is not given to a successor.
func ownerAddr(index int) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: "@gorxe/interface/" + strconv.Itoa(index)}
}

const (
	// A name that is taken but has no owner is tried this often, at this interval.
	claimTries = 200
	claimPause = 5 * time.Millisecond
)

// ownership is the listening socket of an interface's owner. It never accepts a
// connection: connecting is enough for another process to learn who listens.
type ownership struct{ descriptor }

// Close stops the listening first. A child that the program is just starting keeps
// the name taken until its exec, and must not pass for an owner meanwhile.
func (o ownership) Close() error {
	return errors.Join(unix.Shutdown(int(o.descriptor), unix.SHUT_RDWR), o.descriptor.Close())
}

// claim makes this process the owner of an interface.
func claim(attrs *netlink.LinkAttrs) (ownership, error) {
	for try := 1; ; try++ {
		d, err := newSocket(unix.AF_UNIX, unix.SOCK_STREAM, func(fd int) error {
			if err := unix.Bind(fd, ownerAddr(attrs.Index)); err != nil {
				return err
			}
			return unix.Listen(fd, unix.SOMAXCONN)
		})
		if !errors.Is(err, unix.EADDRINUSE) {
			return ownership{d}, os.NewSyscallError("claim "+attrs.Name, err)
		}
		if who, owned := owner(attrs.Index); owned || try == claimTries {
			return ownership{d}, fmt.Errorf("%s: %w by %s; stop it, use another interface, or if it is a gorxe daemon work through its control socket",
				attrs.Name, ErrInUse, who)
		}
		time.Sleep(claimPause)
	}
}

// owner describes the process that owns an interface, and reports whether there is one.
func owner(index int) (who string, owned bool) {
	var cred *unix.Ucred
	err := withSocket(unix.AF_UNIX, unix.SOCK_STREAM, func(fd int) (err error) {
		if err = unix.Connect(fd, ownerAddr(index)); err == nil {
			cred, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		}
		return err
	})
	switch {
	case err != nil:
		return "another process", errors.Is(err, unix.EAGAIN)
	case cred.Pid == 0:
		return "a process in another PID namespace", true
	case int(cred.Pid) == os.Getpid():
		return fmt.Sprintf("another device of this process (pid %d)", cred.Pid), true
	}
	name, err := os.ReadFile(fmt.Sprintf("/proc/%d/comm", cred.Pid))
	if err != nil {
		return fmt.Sprintf("pid %d (uid %d)", cred.Pid, cred.Uid), true
	}
	return fmt.Sprintf("%q (pid %d, uid %d)", strings.TrimSpace(string(name)), cred.Pid, cred.Uid), true
}

// checkStack refuses an interface if another gorxe serves it or one of its uppers.
func checkStack(l netlink.Link, all []netlink.Link) error {
	links, name := netdev.Index(all), l.Attrs().Name
	for _, index := range links.Served(l.Attrs().Index) {
		// The lowest comes first, since an owner has the uppers of its interface too.
		for _, other := range slices.Backward(links.Servers(links[index])) {
			who, owned := owner(other.Attrs().Index)
			switch {
			case !owned || other == l: // which claim explains
			case links[index] == l || links[index] == other:
				return fmt.Errorf("%s: %w by %s, through %s; one device on the lower interface serves both, so use that or stop it",
					name, ErrInUse, who, other.Attrs().Name)
			default:
				return fmt.Errorf("%s: %w by %s, through %s; both lie under %s, and one device on that serves all its ports",
					name, ErrInUse, who, other.Attrs().Name, links[index].Attrs().Name)
			}
		}
	}
	return nil
}

// checkKernelRxe refuses an interface that has a kernel rxe device. sys is /sys.
func checkKernelRxe(sys fs.FS, attrs *netlink.LinkAttrs) error {
	var mac roce.MAC
	copy(mac[:], attrs.HardwareAddr)
	if device := netdev.KernelRxe(sys, attrs.Name, mac.String(), gidtable.DefaultGID(mac)); device != "" {
		return fmt.Errorf("%s: %w by the kernel's rxe device %s; remove that with `rdma link delete %[3]s`, or use another interface",
			attrs.Name, ErrInUse, device)
	}
	return nil
}
