//go:build linux && (amd64 || arm64)

package supervisor

import (
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// ioctl answers the uverbs ioctl, which carries every command of libibverbs.
func (p *Process) ioctl(c *call) {
	f := p.deviceAt(c, uint32(c.args[0]))
	if f == nil || f.kind != verbsFile {
		c.pass()
		return
	}
	if err := f.makeWritable(c, uint32(c.args[0])); err != nil {
		p.warn(thread(c.tid), "cannot open the device: %v", explainExhaustion(err))
		c.fail(errnoOf(err))
		return
	}
	decoded, err := abi.ReadIoctl(c.args[2], c.read)
	if err != nil {
		p.refuseIoctl(c, decoded, err)
		return
	}
	request := uverbs.Request{Action: uverbs.Write, File: f.id, Caller: thread(c.tid), Verbs: decoded.Command}
	answer := func(c *call) {
		reply := p.verbsCommand(c, f, request)
		if reply.Errno != 0 {
			p.refuse(c, decoded.Op.String(), reply)
		} else if p.writeReply(c, decoded.Op.String(), decoded.Answer(reply.Data)...) {
			c.succeed(0)
		}
	}
	// A copy may be holding the context while it waits for a hook's call, which this goroutine must receive.
	if request.Quick() && !p.spaces.CopiesMayWait() {
		answer(c)
	} else {
		p.later(c, answer)
	}
}

// refuseIoctl fails a call that could not be decoded. The library probes for methods,
// and for the ioctl itself with an empty command, so those refusals are not logged.
func (p *Process) refuseIoctl(c *call, decoded *abi.IoctlCall, err error) {
	switch {
	case errors.Is(err, abi.ErrNoMethod):
		c.fail(unix.EPROTONOSUPPORT)
	case errors.Is(err, abi.ErrShort):
		c.fail(unix.ENOSPC)
	case errors.Is(err, abi.ErrNoCommand):
		p.refuse(c, decoded.Op.String(), refusal(unix.EOPNOTSUPP, err))
	case errors.Is(err, abi.ErrMalformed):
		p.refuse(c, "a command", refusal(unix.EINVAL, err))
	default:
		p.refuse(c, "a command", refusal(p.copyFailure(c, err), fmt.Errorf("cannot read it: %w", err)))
	}
}

// verbsCommand does the parts of a command that need the program's descriptors
// or address space, and leaves the rest to the back end.
func (p *Process) verbsCommand(c *call, f *file, request uverbs.Request) uverbs.Reply {
	switch cmd := request.Verbs; cmd.Op {
	case abi.GetContext:
		return p.getContext(c, f, request)
	case abi.CreateCompChannel:
		request.Action = uverbs.Admit
		if reply := p.backend.Do(request); reply.Errno != 0 {
			return reply
		}
		_, fd, err := p.giveEventFile(c, completionFile, abi.CompletionEventSize)
		if err != nil {
			return refusal(errnoOf(err), err)
		}
		return uverbs.Reply{Data: abi.Encode(uint32(fd))}
	case abi.RegMR, abi.ReregMR:
		return p.register(c, f, request)
	case abi.CreateCQ:
		if cq, _ := cmd.Args.(abi.CreateCQRequest); cq.Channel >= 0 {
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
	f, fd, err := p.addPipeFile(p.newFile(kind), recordSize)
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
	if reply.TrapDoorbells {
		p.markDoorbells(thread(c.tid))
	}
	binary.LittleEndian.PutUint32(reply.Data, uint32(fd))
	return reply
}
