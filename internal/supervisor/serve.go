//go:build linux && (amd64 || arm64)

package supervisor

import (
	"fmt"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/spin"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// serve answers intercepted calls until no process is left under the filter.
// Until a call is received a signal can fail it with EINTR, so this goroutine
// never waits for anything else: it arms CQs itself, and gives other
// commands a goroutine each.
func (p *Process) serve() {
	waits := []unix.PollFd{{Fd: int32(p.listener)}, {Fd: int32(p.epoll)}, {Fd: int32(p.stop)}}
	for i := range waits {
		waits[i].Events = unix.POLLIN
	}
	c := &call{listener: p.listener}
	for {
		if _, err := ignoringEINTR(func() (int, error) { return spin.Await(waits) }); err != nil {
			p.log.Warn(fmt.Sprintf("cannot wait for the program's calls: %v", err))
			return
		}
		if waits[1].Revents != 0 {
			p.servePipes()
		}
		switch {
		case waits[2].Revents != 0:
			return
		case waits[0].Revents&unix.POLLIN != 0:
			if c.receive() == nil {
				p.dispatch(c)
			}
		case waits[0].Revents&unix.POLLHUP != 0:
			return
		}
	}
}

// servePipes attends to pipes that the program has closed or made room in.
func (p *Process) servePipes() {
	var events [64]unix.EpollEvent
	n, _ := unix.EpollWait(p.epoll, events[:], 0)
	for _, e := range events[:max(n, 0)] {
		switch f := p.file(uverbs.File(e.Fd)); {
		case f == nil:
		case e.Events&unix.EPOLLERR != 0:
			p.release(f)
		default:
			f.pipe.flush()
		}
	}
}

// later handles a call in a goroutine of its own.
func (p *Process) later(c *call, handle func(*call)) {
	own := *c
	p.work.Go(func() { handle(&own) })
}

func (p *Process) dispatch(c *call) {
	switch c.number {
	case unix.SYS_WRITE:
		p.write(c)
	case unix.SYS_IOCTL:
		p.ioctl(c)
	case unix.SYS_MADVISE:
		p.mappingChange(c)
	case unix.SYS_OPENAT:
		p.openPath(c, c.args[1])
	case sysOpen:
		p.openPath(c, c.args[0])
	case unix.SYS_SOCKET:
		p.later(c, p.discover)
	case unix.SYS_SENDTO, unix.SYS_SENDMSG:
		p.later(c, p.sendNetlink)
	case unix.SYS_SET_TID_ADDRESS, unix.SYS_SCHED_GETAFFINITY:
		p.later(c, p.started)
		runtime.Gosched() // This thread is awake, so it runs the new goroutine, and another goes on serving.
	case unix.SYS_FSTAT:
		p.stat(c, uint32(c.args[0]), 0, c.args[1])
	case sysStat:
		p.stat(c, atFDCWD, c.args[0], c.args[1])
	case unix.SYS_NEWFSTATAT:
		p.stat(c, uint32(c.args[0]), c.args[1], c.args[2])
	case unix.SYS_STATX:
		p.stat(c, uint32(c.args[0]), c.args[1], c.args[4])
	default:
		c.pass()
	}
}

// deviceAt returns the device file that the caller has open as fd, or nil.
func (p *Process) deviceAt(c *call, fd uint32) *file {
	if f := p.fileAt(thread(c.tid), fd); f != nil && (f.kind == verbsFile || f.kind == cmFile) {
		return f
	}
	return nil
}

// write answers a command of librdmacm.
func (p *Process) write(c *call) {
	f := p.deviceAt(c, uint32(c.args[0]))
	if f != nil && f.kind == verbsFile && c.marked() {
		p.doorbell(c, f)
		return
	}
	if f == nil || f.kind != cmFile {
		c.decline()
		return
	}
	if c.args[2] > abi.MaxCommand {
		p.refuse(c, "a command", refusal(unix.EINVAL, fmt.Errorf("it has %d bytes, and may have %d", c.args[2], abi.MaxCommand)))
		return
	}
	written := make([]byte, c.args[2])
	if err := c.read(c.args[1], written); err != nil {
		p.refuse(c, "a command", refusal(p.copyFailure(c, err), fmt.Errorf("cannot read it at %#x: %w", c.args[1], err)))
		return
	}
	command, err := abi.ParseCMCommand(written)
	if err != nil {
		p.refuse(c, command.Op.String(), refusal(unix.EINVAL, err))
		return
	}
	p.later(c, func(c *call) {
		p.command(c, f, uverbs.Request{Action: uverbs.Write, File: f.id, Caller: thread(c.tid), CM: command})
	})
}

func (p *Process) openPath(c *call, addr uint64) {
	path, err := c.path(addr)
	device, ours := p.tree.lookup(path)
	if err != nil || !ours {
		p.explainUnreadPath(thread(c.tid), err)
		c.decline()
		return
	}
	p.later(c, func(c *call) { p.open(c, device) })
}

// statTarget returns the number of the device that a call names by a path or, if that is empty, by fd.
func (p *Process) statTarget(c *call, fd uint32, pathAddr uint64) (rdev uint64, ours bool) {
	if pathAddr != 0 {
		if path, err := c.path(pathAddr); err != nil || path != "" {
			device, ours := p.tree.lookup(path)
			return p.tree.rdev(device), ours && err == nil
		}
	}
	if f := p.deviceAt(c, fd); f != nil {
		return f.rdev, true
	}
	return 0, false
}

// stat shows a device file or a device's path as a character device.
func (p *Process) stat(c *call, fd uint32, pathAddr, result uint64) {
	rdev, ours := p.statTarget(c, fd, pathAddr)
	switch {
	case ours:
	case pathAddr == 0:
		c.decline()
		return
	default: // After a decline the stub would call stat, which trap mode intercepts again.
		c.pass()
		return
	}
	const mode = unix.S_IFCHR | 0o666
	image := bytesOf(&unix.Stat_t{Mode: mode, Nlink: 1, Rdev: rdev, Blksize: 4096})
	if c.number == unix.SYS_STATX {
		image = bytesOf(&unix.Statx_t{
			Mask: unix.STATX_BASIC_STATS, Mode: mode, Nlink: 1, Blksize: 4096,
			Rdev_major: unix.Major(rdev), Rdev_minor: unix.Minor(rdev),
		})
	}
	if err := c.write(result, image); err != nil {
		c.fail(p.copyFailure(c, err))
		return
	}
	c.succeed(0)
}

func bytesOf[T unix.Stat_t | unix.Statx_t](v *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v))
}
