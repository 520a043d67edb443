package netns

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

const noDAD = unix.IFA_F_NODAD

// sandboxAttr returns attributes that are known to give a process a sandbox.
func sandboxAttr() (*syscall.SysProcAttr, error) {
	// Unsharing after the clone needs the new user namespace's capabilities, so a
	// system that hands out user namespaces without any refuses here too.
	privileged := &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL}
	rootless := *privileged
	rootless.Cloneflags = unix.CLONE_NEWUSER
	rootless.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
	rootless.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	// Root can keep the other users too, so that programs in the sandbox may become them.
	if withUsers := rootless; os.Geteuid() == 0 {
		all := []syscall.SysProcIDMap{{Size: 1 << 17}}
		withUsers.UidMappings, withUsers.GidMappings, withUsers.GidMappingsEnableSetgroups = all, all, true
		if probe(&withUsers) == nil {
			return &withUsers, nil
		}
	}
	err := probe(&rootless)
	if err == nil {
		return &rootless, nil
	}
	if probe(privileged) == nil {
		return privileged, nil
	}
	return nil, fmt.Errorf("%w: %w; allow unprivileged user namespaces (the sysctls user.max_user_namespaces, "+
		"kernel.unprivileged_userns_clone and kernel.apparmor_restrict_unprivileged_userns), or run as root", ErrRefused, err)
}

// keepUser changes a sandbox so that an ordinary user stays that user in it, with only the
// capabilities that building networks takes.
func keepUser(attr *syscall.SysProcAttr) {
	if os.Geteuid() != 0 && len(attr.UidMappings) > 0 {
		attr.UidMappings[0].ContainerID, attr.GidMappings[0].ContainerID = os.Geteuid(), os.Getegid()
		attr.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_NET_RAW}
	}
}

// probe tries attr on a program that cannot exist. Getting as far as looking for
// it means that the namespaces were made.
func probe(attr *syscall.SysProcAttr) error {
	_, err := syscall.ForkExec("/dev/null/none", nil, &syscall.ProcAttr{Sys: attr})
	if errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	return err
}

func loopbackUp() error {
	if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}); err != nil {
		return fmt.Errorf("%w: setting the sandbox's loopback interface up: %w", ErrRefused, err)
	}
	return nil
}

// unshare moves the calling thread into a new network namespace.
func unshare() (netns.NsHandle, error) {
	fd, err := netns.New()
	if errors.Is(err, unix.EPERM) {
		err = fmt.Errorf("%w: %w; enter a sandbox first, or run as root", ErrRefused, err)
	}
	return fd, err
}

func newHandle() (*netlink.Handle, error) { return netlink.NewHandle(unix.NETLINK_ROUTE) }

func dieWithThread(cmd *exec.Cmd) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = unix.SIGKILL
}

// AddTap makes a persistent tap interface, down, for a program such as QEMU to open.
func (n *Namespace) AddTap(name string) error {
	tap := &netlink.Tuntap{LinkAttrs: attrs(name), Mode: netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI}
	return n.wrap("add tap", name, n.Do(func() error { return n.handle.LinkAdd(tap) }))
}

// receivesIPv6 reports whether each global address of an interface has its local
// route, which the kernel adds later even without duplicate address detection.
func (n *Namespace) receivesIPv6(index int) bool {
	addrs, err := n.handle.AddrList(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}, netlink.FAMILY_V6)
	for _, a := range addrs {
		if !a.IP.IsGlobalUnicast() || a.IP.To4() != nil {
			continue
		}
		if routes, _ := n.handle.RouteGet(a.IP); len(routes) == 0 || routes[0].Type != unix.RTN_LOCAL {
			return false
		}
	}
	return !errors.Is(err, netlink.ErrDumpInterrupted)
}

// Flush removes every address of an interface.
func (n *Namespace) Flush(name string) error {
	return n.change("flush", name, func(l netlink.Link) error {
		for {
			// Deleting one address can delete others, so list them anew each time.
			addrs, err := n.handle.AddrList(l, netlink.FAMILY_ALL)
			if errors.Is(err, netlink.ErrDumpInterrupted) {
				continue
			}
			if err != nil || len(addrs) == 0 {
				return err
			}
			if err := n.handle.AddrDel(l, &addrs[0]); err != nil {
				return err
			}
		}
	})
}
