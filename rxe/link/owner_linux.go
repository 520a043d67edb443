package link

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/netdev"
	"github.com/gorxe/gorxe/internal/rundir"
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

// ownership is the listening socket of an interface's owner. It never talks on a
// connection: connecting is enough for another process to learn who listens.
type ownership struct {
	descriptor // negative if the packaged service does without the abstract name
	// reserved is the packaged service's socket in [rundir.Dir].
	reserved *net.UnixListener
}

// Close stops the listening first. A child that the program is just starting keeps
// the name taken until its exec, and must not pass for an owner meanwhile.
func (o ownership) Close() (err error) {
	if o.reserved != nil {
		err = o.reserved.Close()
	}
	if o.descriptor >= 0 {
		err = errors.Join(err, unix.Shutdown(int(o.descriptor), unix.SHUT_RDWR), o.descriptor.Close())
	}
	return err
}

// claim makes this process the owner of an interface. The packaged service overrides
// the claim of a user who has not opened an interface, since anyone can make one.
func claim(attrs *netlink.LinkAttrs) (ownership, error) {
	o := ownership{descriptor: -1}
	err := checkService(attrs)
	if err == nil && rundir.IsService() {
		o.reserved, err = rundir.Listen(ownerAddr(attrs.Index).Name)
	}
	if err == nil {
		o.descriptor, err = claimName(attrs)
	}
	if err != nil {
		_ = o.Close() // the first error is the one that matters
		return ownership{descriptor: -1}, err
	}
	return o, nil
}

// confirm follows the opening of the sockets. Until then the packaged service, if it
// was just starting, may have overridden the claim.
func (o ownership) confirm(attrs *netlink.LinkAttrs, log *slog.Logger) error {
	if o.reserved == nil {
		return checkService(attrs)
	}
	if o.descriptor < 0 {
		cred, _ := listener(ownerAddr(attrs.Index))
		log.Warn("overriding another user's claim on the interface", "netdev", attrs.Name, "holder", describeProcess(cred))
	}
	return nil
}

func claimName(attrs *netlink.LinkAttrs) (descriptor, error) {
	for try := 1; ; try++ {
		d, err := newSocket(unix.AF_UNIX, unix.SOCK_STREAM, func(fd int) error {
			if err := unix.Bind(fd, ownerAddr(attrs.Index)); err != nil {
				return err
			}
			return unix.Listen(fd, unix.SOMAXCONN)
		})
		if !errors.Is(err, unix.EADDRINUSE) {
			return d, os.NewSyscallError("claim "+attrs.Name, err)
		}
		who, owned := nameOwner(attrs.Index)
		switch {
		case !owned && rundir.IsService():
			return d, nil
		case owned || try == claimTries:
			return d, inUseError(attrs.Name, who)
		}
		time.Sleep(claimPause)
	}
}

func inUseError(name, who string) error {
	return fmt.Errorf("%s: %w by %s; stop it, use another interface, or if it is a gorxe daemon work through its control socket", name, ErrInUse, who)
}

// checkService refuses an interface that the packaged service owns.
func checkService(attrs *netlink.LinkAttrs) error {
	if who, owned := serviceOwner(attrs.Index); owned {
		return inUseError(attrs.Name, who)
	}
	return nil
}

// owner describes the process that owns an interface, and reports whether there is one.
func owner(index int) (who string, owned bool) {
	if who, owned = serviceOwner(index); owned {
		return who, true
	}
	return nameOwner(index)
}

func serviceOwner(index int) (who string, owned bool) {
	cred, listens := listener(&unix.SockaddrUnix{Name: rundir.Socket(ownerAddr(index).Name)})
	return describeProcess(cred), listens
}

// nameOwner is owner for the abstract name alone.
func nameOwner(index int) (who string, owned bool) {
	cred, owned := listener(ownerAddr(index))
	if owned && rundir.IsService() {
		table, _ := os.ReadFile("/proc/thread-self/net/packet") // without it there are no packet sockets
		owned = hasOpened(string(table), index, cred, uint32(os.Geteuid()))
	}
	return describeProcess(cred), owned
}

// hasOpened reports whether the holder of a claim is root, the user self, or shown by the
// kernel's table of packet sockets to have opened an interface, which takes CAP_NET_RAW.
// An unknown holder counts if a user other than self has opened that very interface.
func hasOpened(table string, index int, holder *unix.Ucred, self uint32) bool {
	if holder != nil && (holder.Uid == 0 || holder.Uid == self) {
		return true
	}
	return slices.ContainsFunc(netdev.Senders(table), func(s netdev.Sender) bool {
		if holder != nil {
			return s.UID == holder.Uid
		}
		return s.Index == index && s.UID != self
	})
}

// listener reports whether a process listens at addr. cred is nil if its backlog is full.
func listener(addr *unix.SockaddrUnix) (cred *unix.Ucred, listens bool) {
	err := withSocket(unix.AF_UNIX, unix.SOCK_STREAM, func(fd int) (err error) {
		if err = unix.Connect(fd, addr); err == nil {
			cred, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		}
		return err
	})
	if err != nil {
		return nil, errors.Is(err, unix.EAGAIN)
	}
	return cred, true
}

func describeProcess(cred *unix.Ucred) string {
	switch {
	case cred == nil:
		return "another process"
	case cred.Pid == 0:
		return "a process in another PID namespace"
	case int(cred.Pid) == os.Getpid():
		return fmt.Sprintf("another device of this process (pid %d)", cred.Pid)
	}
	name, err := os.ReadFile(fmt.Sprintf("/proc/%d/comm", cred.Pid))
	if err != nil {
		return fmt.Sprintf("pid %d (uid %d)", cred.Pid, cred.Uid)
	}
	return fmt.Sprintf("%q (pid %d, uid %d)", strings.TrimSpace(string(name)), cred.Pid, cred.Uid)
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
