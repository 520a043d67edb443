//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"os"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/procmem"
	"github.com/gorxe/gorxe/internal/supervisor/maphook"
	"github.com/gorxe/gorxe/internal/uverbs"
)

// register lends the back end the address space of a process that registers memory.
// Before its first registration the process is hooked, so that it announces when it gives up pages.
func (p *Process) register(c *call, f *file, request uverbs.Request) uverbs.Reply {
	t := thread(c.tid)
	space, err := p.spaceOf(c, f)
	if err != nil {
		if errors.Is(err, os.ErrPermission) {
			err = explainAccess(err)
		}
		if c.waiting() {
			p.warn(t, "cannot register memory: %v", explainExhaustion(err))
		}
		return refusal(errnoOf(err), err)
	}
	defer space.Release()
	if err := space.Watch(func() (uint64, error) { return maphook.Install(int(t)) }); err != nil && c.waiting() {
		p.warn(t, "can unmap memory unseen, because %v. Its copies are slower, and a key reaches anonymous memory "+
			"that takes the place of registered memory; deregister memory before freeing it", explainExhaustion(err))
	}
	if t.limitsFileSizes() {
		p.warn(t, "will be ended by SIGXFSZ at its next post, since it has limited the size of its files after opening a device: "+
			"a post writes to a huge sparse file, so leave RLIMIT_FSIZE unlimited")
	}
	request.Memory = space
	return p.backend.Do(request)
}

// spaceOf returns the caller's address space, which the caller releases. The file
// keeps it too, so that a process is not hooked anew whenever it has no region left.
func (p *Process) spaceOf(c *call, f *file) (*procmem.Space, error) {
	f.memoryMu.Lock()
	defer f.memoryMu.Unlock()
	if f.memory != nil && f.memory.Has(int(c.tid)) {
		f.memory.Hold()
		return f.memory, nil
	}
	space, err := p.spaces.Open(thread(c.tid).pid(), int(c.tid))
	if err != nil {
		return nil, err
	}
	line, err := newLifeline(thread(c.tid))
	if err == nil && !c.waiting() {
		line.close()
		err = unix.ESRCH
	}
	if err != nil {
		space.Release()
		return nil, err
	}
	if f.forgetMemory(); p.file(f.id) == nil { // another thread has closed it
		line.close()
		return space, nil
	}
	space.Hold()
	f.memory, f.memoryLine = space, line
	return space, nil
}

func (f *file) forgetMemory() {
	if f.memory != nil {
		f.memory.Release()
		f.memoryLine.close()
		f.memory = nil
	}
}

// announcesChange traps the madvise of a hook.
var announcesChange = append(
	[]bpf.Instruction{loadArg(2), bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: maphook.AdviceMask}},
	ifEqual(maphook.Advice, []bpf.Instruction{notify})...)

// mappingChange answers a hook, which tells of a call before it makes it and, if asked to, afterwards.
func (p *Process) mappingChange(c *call) {
	announced, before := maphook.Announced(c.args)
	if !before {
		p.later(c, func(c *call) {
			p.spaces.End(c.args[1], int64(c.args[0]))
			c.succeed(0)
		})
	} else if space := p.spaces.Affected(int(c.tid), announced); space != nil {
		p.later(c, func(c *call) { c.succeed(int(space.Begin(int(c.tid), announced))) })
	} else {
		c.succeed(0)
	}
}
