//go:build linux && (amd64 || arm64)

package supervisor

import (
	"cmp"
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/supervisor/patch"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// hook is a marked call, and the names under which C libraries have its function.
type hook struct {
	names []string
	call  patch.Call
}

func markedAs(number uint32, args ...patch.Arg) patch.Call {
	return patch.Call{Number: number, Args: args}
}

var (
	openHook = hook{[]string{"open", "open64", "__open_2", "__open64_2"}, patch.Call{
		Number: unix.SYS_OPENAT, If: patch.Equals(1, deviceOpenFlags),
		Args: []patch.Arg{patch.Const(unix.AT_FDCWD), patch.Param(0), patch.Param(1), patch.Const(0)},
	}}

	// deviceHooks are the calls by which libibverbs and librdmacm use a device. Open comes
	// last, since its mark says that the others have theirs.
	deviceHooks = []hook{
		// Only an event channel is both written to and read-only, so a doorbell is never marked.
		{[]string{"write"}, patch.Call{Number: unix.SYS_WRITE, If: patch.ReadOnly(), Waits: true}},
		{[]string{"ioctl"}, patch.Call{Number: unix.SYS_IOCTL, If: patch.Equals(1, abi.Ioctl)}},
		{[]string{"fstat", "fstat64"}, markedAs(unix.SYS_FSTAT, patch.Param(0), patch.Param(1))},
		{[]string{"__fxstat", "__fxstat64"}, markedAs(unix.SYS_FSTAT, patch.Param(1), patch.Param(2))}, // before glibc 2.33
		openHook,
	}

	// statHooks spare the libraries the EINTR of trap mode.
	statHooks = []hook{
		{[]string{"stat", "stat64"}, markedAs(unix.SYS_NEWFSTATAT, patch.Const(unix.AT_FDCWD), patch.Param(0), patch.Param(1), patch.Const(0))},
		{[]string{"__xstat", "__xstat64"}, markedAs(unix.SYS_NEWFSTATAT, patch.Const(unix.AT_FDCWD), patch.Param(1), patch.Param(2), patch.Const(0))},
	}

	errNoLibrary = errors.New("it is statically linked, or does not open it through libibverbs or librdmacm")
)

// markDeviceCalls hooks those objects of a thread's process that can open a device:
// libibverbs, librdmacm, and whatever has them linked in.
func (p *Process) markDeviceCalls(t thread) error {
	process, err := patch.Open(int(t))
	if err != nil {
		return err
	}
	defer process.Close()
	hooks := deviceHooks
	if p.mode == Trap {
		hooks = slices.Concat(statHooks, hooks)
	}
	var failure error
	missing := errNoLibrary
	for _, o := range process.Objects {
		if p.opensDevices(o) {
			missing, failure = nil, cmp.Or(failure, applyHooks(o, hooks))
		}
	}
	return cmp.Or(failure, missing)
}

func applyHooks(o *patch.Object, hooks []hook) error {
	for _, h := range hooks {
		for _, name := range h.names {
			if err := o.Hook(name, h.call); err != nil {
				return err
			}
		}
	}
	return nil
}

// objectKey names a build of an object. A new file can get the inode of an old one.
type objectKey struct {
	file patch.FileID
	path string
	size uint64
}

// opensDevices reports whether an object imports open and names the devices' directory.
// The answer is kept, since finding it reads the whole object.
func (p *Process) opensDevices(o *patch.Object) bool {
	key := objectKey{o.File, o.Path, o.Text[0].End - o.Text[0].Start}
	p.mu.Lock()
	opens, known := p.openers.Get(key)
	p.mu.Unlock()
	if known {
		return opens
	}
	opens = slices.ContainsFunc(openHook.names, o.Imports) &&
		(len(o.Find(deviceDir+"/")) > 0 || p.mode == Redirect && len(o.Find(p.tree.nodeDir()+"/")) > 0)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.openers.Put(key, opens)
	return opens
}

// giveDevice gives the program the descriptor of a device file, at a number at
// which the filter will see its calls.
func (p *Process) giveDevice(c *call, f *file, fd int) (int, error) {
	if c.marked() {
		return c.give(fd, -1)
	}
	err := p.markDeviceCalls(thread(c.tid)) // its request for RDMA netlink was interrupted, or it made none
	switch covered := p.numbers.cover(c); {
	case covered && f.kind == cmFile:
		return p.place(c, fd, p.numbers.Channels)
	case covered:
		return p.place(c, fd, p.numbers.Verbs)
	case err != nil && c.waiting():
		p.warn(thread(c.tid), "will not be able to use the device, because %v; run it with --mode trap", explainExhaustion(err))
	}
	return c.give(fd, -1)
}
