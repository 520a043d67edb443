//go:build linux && (amd64 || arm64)

package supervisor

import (
	"context"
	"encoding/binary"
	"fmt"
	"log/slog"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// restartCall is the kernel's ERESTARTSYS. A thread with a pending signal turns
// it into EINTR or a fresh call, as the signal's handler asks.
const restartCall = syscall.Errno(512)

// signalCheck is how often a thread that waits for an event is checked for signals.
const signalCheck = 20 * time.Millisecond

func refusal(errno syscall.Errno, err error) uverbs.Reply {
	return uverbs.Reply{Errno: errno, Why: err.Error()}
}

// command carries out a write to a device file, and answers it.
func (p *Process) command(c *call, f *file, request uverbs.Request) {
	var reply uverbs.Reply
	if f.kind == verbsFile {
		reply = p.verbsCommand(c, f, request)
	} else {
		reply = p.cmCommand(c, f, request)
	}
	if len(reply.Data) > 0 && c.waiting() {
		if err := c.write(reply.Addr, reply.Data); err != nil {
			reply = refusal(p.copyFailure(c, err), fmt.Errorf("cannot write the reply at %#x: %w", reply.Addr, err))
		}
	}
	if reply.Errno == 0 {
		c.succeed(int(c.args[2]))
		return
	}
	p.refuse(c, request.Call(f.kind == cmFile), reply)
}

// refuse fails a call, and logs why at the debug level.
func (p *Process) refuse(c *call, what string, reply uverbs.Reply) {
	if reply.Why != "" && p.log.Enabled(context.Background(), slog.LevelDebug) {
		p.log.Debug(fmt.Sprintf("%v: %s failed with %s: %s", thread(c.tid), what, unix.ErrnoName(reply.Errno), reply.Why))
	}
	c.fail(reply.Errno)
}

// verbsCommand does the parts of a command that need the program's descriptors
// or address space, and leaves the rest to the back end.
func (p *Process) verbsCommand(c *call, f *file, request uverbs.Request) uverbs.Reply {
	switch cmd := request.Verbs; cmd.Op {
	case abi.GetContext:
		return p.getContext(c, f, request)
	case abi.CreateCompChannel:
		if cmd.Room < 4 {
			return refusal(unix.ENOSPC, abi.ErrMalformed)
		}
		_, fd, err := p.giveEventFile(c, completionFile, abi.CompletionEventSize)
		if err != nil {
			return refusal(errnoOf(err), err)
		}
		return uverbs.Reply{Addr: cmd.Response, Data: abi.Encode(uint32(fd))}
	case abi.RegMR, abi.ReregMR:
		return p.register(c, f, cmd, request)
	case abi.CreateCQ:
		if cq, err := abi.Decode[abi.CreateCQRequest](cmd.Body); err == nil && cq.Channel >= 0 {
			channel := p.fileAt(thread(c.tid), uint32(cq.Channel))
			if channel == nil || channel.kind != completionFile {
				return refusal(unix.EBADF, fmt.Errorf("descriptor %d is no completion channel", cq.Channel))
			}
			request.Ref = channel.id
		}
	}
	reply := p.backend.Do(request)
	if reply.Gone != nil {
		reply.Data = p.retire(f, reply.Gone)
	}
	return reply
}

// retire returns the answer to the destruction of an object that has events.
func (p *Process) retire(f *file, o *uverbs.Object) []byte {
	var completions, events uint32
	if async := f.async.Load(); async != nil {
		events = async.retire(o.User)
	}
	if !o.IsCQ {
		return abi.Encode(events)
	}
	if channel := p.file(o.Channel); channel != nil && channel.kind == completionFile {
		completions = channel.pipe.retire(o.User)
	}
	return abi.Encode([]uint32{completions, events})
}

func (p *Process) giveEventFile(c *call, kind fileKind, recordSize int) (*file, int, error) {
	f, fd, err := p.newPipeFile(kind, recordSize)
	if err == nil {
		defer closeFD(fd)
		var number int
		if number, err = c.give(fd, -1); err == nil {
			return f, number, nil
		}
	}
	if c.waiting() {
		p.warn(thread(c.tid), "cannot have a descriptor for events: %v", explainExhaustion(err))
	}
	return nil, -1, err
}

func (p *Process) getContext(c *call, f *file, request uverbs.Request) uverbs.Reply {
	reply := p.backend.Do(request)
	if reply.Errno != 0 || len(reply.Data) < 4 {
		return reply
	}
	async, fd, err := p.giveEventFile(c, asyncFile, abi.AsyncEventSize)
	if err != nil {
		return refusal(errnoOf(err), err)
	}
	f.async.Store(async.pipe)
	binary.LittleEndian.PutUint32(reply.Data, uint32(fd))
	return reply
}

func (p *Process) cmCommand(c *call, f *file, request uverbs.Request) uverbs.Reply {
	switch cmd := request.CM; cmd.Op {
	case abi.GetEvent:
		return p.getEvent(c, f, request)
	case abi.SetOption:
		const longest = 8
		if option, err := abi.Decode[abi.SetOptionRequest](cmd.Body); err == nil && option.Length <= longest {
			request.Value = make([]byte, option.Length)
			if err := c.read(option.Value, request.Value); err != nil {
				return refusal(p.copyFailure(c, err), fmt.Errorf("cannot read the option's value: %w", err))
			}
		}
	case abi.MigrateID:
		if migrate, err := abi.Decode[abi.IDQuery](cmd.Body); err == nil {
			old := p.fileAt(thread(c.tid), migrate.Arg)
			if old == nil || old.kind != cmFile {
				return refusal(unix.EINVAL, fmt.Errorf("descriptor %d is no event channel", migrate.Arg))
			}
			request.Ref = old.id
		}
	}
	return p.backend.Do(request)
}

// getEvent keeps the thread waiting, as the kernel would, until its channel has
// an event or the thread has a signal.
func (p *Process) getEvent(c *call, f *file, request uverbs.Request) uverbs.Reply {
	t := thread(c.tid)
	reply := p.backend.Do(request)
	if reply.Errno != unix.EAGAIN || t.nonblocking(uint32(c.args[0])) {
		return reply
	}
	tick := time.Tick(signalCheck)
	for reply.Errno == unix.EAGAIN {
		select {
		case <-f.readable:
			if c.waiting() {
				reply = p.backend.Do(request)
			} else {
				f.wake()
				return uverbs.Reply{Errno: unix.EINTR}
			}
		case <-tick:
			if !c.waiting() || t.signalled() {
				return uverbs.Reply{Errno: restartCall}
			}
		case <-p.stopping:
			return uverbs.Reply{Errno: unix.ENODEV}
		}
	}
	f.wake() // another thread may be waiting for the next event
	return reply
}
