package rxetest

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/supervisor"
	"github.com/gorxe/gorxe/internal/timeline"
)

const (
	maxOutput   = 1 << 20
	shownOutput = 4 << 10
)

// Program is a process that runs on a [Host]. It is killed when its host crashes or
// the test ends. Only [Host.Start] and [Cmd.Start] make one; the zero value is not usable. Its
// methods may be called concurrently.
type Program struct {
	on       *incarnation
	name     string
	process  *supervisor.Process
	pipe     *os.File
	terminal bool
	output   tail

	done   chan struct{}
	status syscall.WaitStatus // set before done is closed
}

// kill may be called twice.
func (p *Program) kill() {
	p.process.Close()
	chans.Within(p.done, time.Second) // a descendant that has left the process group may hold the pipe
	_ = p.pipe.Close()
	<-p.done
}

func (p *Program) fate() string { return timeline.Fate(p.status) }

// Wait waits until the program and its descendants have ended. It returns nil if the
// program's exit status was 0, and otherwise an error with the end of its output.
func (p *Program) Wait(ctx context.Context) error {
	if !chans.Wait(ctx, p.done) {
		return fmt.Errorf("%s is still running: %w", p.name, ctx.Err())
	}
	if p.ExitCode() != 0 {
		return fmt.Errorf("%s %s%s", p.name, p.fate(), p.lastWords())
	}
	return nil
}

// ExitCode returns the program's exit status, or -1 if Wait would still wait or a
// signal has ended it.
func (p *Program) ExitCode() int {
	if chans.Poll(p.done) {
		return p.status.ExitStatus()
	}
	return -1
}

// WaitListening waits until the host listens on a port of the RDMA connection manager.
// It fails if the program ends first.
func (p *Program) WaitListening(ctx context.Context, port uint16) error {
	tick := time.Tick(2 * time.Millisecond)
	for !slices.ContainsFunc(p.on.CM.IDs(), func(id cm.IDInfo) bool { return id.State == "LISTEN" && id.Local.Port() == port }) {
		select {
		case <-tick:
		case <-p.done:
			return fmt.Errorf("%s never listened on port %d, and %s%s", p.name, port, p.fate(), p.lastWords())
		case <-ctx.Done():
			return fmt.Errorf("%s is not listening on port %d: %w", p.name, port, ctx.Err())
		}
	}
	return nil
}

// WaitLine waits for a line of [Program.Output] that contains text, and returns the first
// such line without its newline. It fails if the program ends first. See [Cmd.Terminal].
func (p *Program) WaitLine(ctx context.Context, text string) (string, error) {
	search := lineSearch{text: []byte(text)}
	for {
		ended := chans.Poll(p.done)
		line, more := search.next(&p.output, ended)
		if more == nil {
			return line, nil
		} else if ended {
			return "", fmt.Errorf("%s never printed %q, and %s%s", p.name, text, p.fate(), p.lastWords())
		}
		select {
		case <-more:
		case <-p.done:
		case <-ctx.Done():
			hint := ""
			if !p.terminal {
				hint = "; set Cmd.Terminal if it holds its output back"
			}
			return "", fmt.Errorf("%s has not printed %q (%w%s)%s", p.name, text, ctx.Err(), hint, p.lastWords())
		}
	}
}

// Signal sends a signal to the program. It fails with [os.ErrProcessDone] if that has ended.
func (p *Program) Signal(sig os.Signal) error {
	number, ok := sig.(syscall.Signal)
	if !ok {
		return fmt.Errorf("%v is no signal of this system", sig)
	}
	return p.process.Signal(number)
}

// Output returns the last MiB of the program's standard output and error, mixed with
// what gorxe has to say about its failures. See [Cmd.Terminal].
func (p *Program) Output() string { return p.output.last(maxOutput) }

func (p *Program) lastWords() string {
	if text := strings.TrimSpace(p.output.last(shownOutput)); text != "" {
		return "; its output ends:\n" + text
	}
	return ", with no output"
}
