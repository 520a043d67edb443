//go:build linux && (amd64 || arm64)

package supervisor

import (
	"context"
	"fmt"
	"log/slog"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

func refusal(errno syscall.Errno, err error) uverbs.Reply {
	return uverbs.Reply{Errno: errno, Why: err.Error()}
}

// command carries out a write to an event channel, and answers it.
func (p *Process) command(c *call, f *file, request uverbs.Request) {
	reply, what := p.cmCommand(c, f, request), request.CM.Op.String()
	if len(reply.Data) > 0 && !p.writeReply(c, what, abi.Piece{Addr: reply.Addr, Data: reply.Data}) {
		return
	}
	if reply.Errno != 0 {
		p.refuse(c, what, reply)
		return
	}
	c.succeed(int(c.args[2]))
}

// writeReply copies a reply to the program, or else fails the call.
func (p *Process) writeReply(c *call, what string, pieces ...abi.Piece) bool {
	if len(pieces) > 0 && !c.waiting() {
		return false
	}
	for _, piece := range pieces {
		if err := c.write(piece.Addr, piece.Data); err != nil {
			p.refuse(c, what, refusal(p.copyFailure(c, err), fmt.Errorf("cannot write the reply at %#x: %w", piece.Addr, err)))
			return false
		}
	}
	return true
}

// refuse fails a call, and logs why at the debug level.
func (p *Process) refuse(c *call, what string, reply uverbs.Reply) {
	if reply.Why != "" && p.log.Enabled(context.Background(), slog.LevelDebug) {
		p.log.Debug(fmt.Sprintf("%v: %s failed with %s: %s", thread(c.tid), what, unix.ErrnoName(reply.Errno), reply.Why))
	}
	c.fail(reply.Errno)
}

func (p *Process) cmCommand(c *call, f *file, request uverbs.Request) uverbs.Reply {
	if err := f.opener.admit(thread(c.tid)); err != nil {
		return refusal(unix.EACCES, err)
	}
	switch cmd := request.CM; cmd.Op {
	case abi.GetEvent:
		return p.getEvent(c, f, request)
	case abi.SetOption:
		const longest = 8
		if option, _ := cmd.Args.(abi.SetOptionRequest); option.Length <= longest {
			request.Value = make([]byte, option.Length)
			if err := c.read(option.Value, request.Value); err != nil {
				return refusal(p.copyFailure(c, err), fmt.Errorf("cannot read the option's value: %w", err))
			}
		}
	case abi.MigrateID:
		migrate, _ := cmd.Args.(abi.IDQuery)
		old := p.fileAt(thread(c.tid), migrate.Arg)
		if old == nil || old.kind != cmFile {
			return refusal(unix.EINVAL, fmt.Errorf("descriptor %d is no event channel", migrate.Arg))
		}
		request.Ref = old.id
	}
	return p.backend.Do(request)
}
