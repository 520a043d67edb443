package rxetest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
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
// the test ends. Only [Host.Start] makes one; the zero value is not usable. Its
// methods may be called concurrently.
type Program struct {
	on      *incarnation
	name    string
	process *supervisor.Process
	pipe    *os.File
	output  tail

	done   chan struct{}
	status syscall.WaitStatus // set before done is closed
}

// Start runs an unmodified program, such as rping, with the host's devices as its only
// ones, as "gorxe exec" does. It has the test's environment and directory. On a [Veth]
// network it also has the host's interface, and so can reach other hosts by TCP.
//
// What the program leaves open is no leak, since the kernel would free it too. If the
// test fails, the program's output is logged.
//
// Start needs real time, and skips the test except on Linux.
func (h *Host) Start(name string, args ...string) *Program {
	n := h.net
	n.t.Helper()
	if inBubble() {
		n.t.Fatalf("rxetest: Start needs real time, so it works neither under Explore nor in a synctest bubble")
	}
	p := &Program{name: fmt.Sprintf("%s on %v", name, h), done: make(chan struct{})}
	err := n.locked(func() error {
		if p.on = h.current.Load(); p.on.Crashed() {
			return errors.New("the host has crashed; call Restart first")
		}
		args = append([]string{name}, args...)
		n.note(h, timeline.KindStep, "start "+strings.Join(args, " "))
		return p.startLocked(h, args)
	})
	if errors.Is(err, errors.ErrUnsupported) {
		skip(n.t, err)
	}
	if err != nil {
		n.t.Fatalf("rxetest: starting %s: %v", p.name, err)
	}
	return p
}

func (p *Program) startLocked(h *Host, args []string) error {
	pipe, w, err := os.Pipe()
	if err != nil {
		return err
	}
	defer w.Close()
	p.on.hasPrograms.Store(true)
	err = h.machine.Ports[0].Within(func() (err error) {
		p.process, err = supervisor.Start(supervisor.Config{
			Args: args, Stdout: w, Stderr: w, Backend: p.on.server.Connect,
			Logger: slog.New(slog.NewTextHandler(&p.output, nil)),
		})
		return err
	})
	if err != nil {
		return errors.Join(err, pipe.Close())
	}
	n := h.net
	p.pipe, p.on.programs, n.programs = pipe, append(p.on.programs, p), append(n.programs, p)
	go func() {
		defer close(p.done)
		_, _ = io.Copy(&p.output, pipe)
		<-p.process.Done()
		p.status = p.process.Wait()
		n.timeline.Add(timeline.Exit(h.name, "", args[0], p.status))
	}()
	return nil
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

// Signal sends a signal to the program. It fails with [os.ErrProcessDone] if that has ended.
func (p *Program) Signal(sig os.Signal) error {
	number, ok := sig.(syscall.Signal)
	if !ok {
		return fmt.Errorf("%v is no signal of this system", sig)
	}
	return p.process.Signal(number)
}

// Output returns the last MiB of the program's standard output and error, mixed with
// what gorxe has to say about its failures. C programs hold their standard output
// back until they exit, unless they are run through "stdbuf -oL".
func (p *Program) Output() string { return p.output.last(maxOutput) }

func (p *Program) lastWords() string {
	if text := strings.TrimSpace(p.output.last(shownOutput)); text != "" {
		return "; its output ends:\n" + text
	}
	return ", with no output"
}

// tail is a writer that keeps at least the last maxOutput bytes.
type tail struct {
	mu   sync.Mutex
	text []byte
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.text) > 2*maxOutput {
		t.text = slices.Delete(t.text, 0, len(t.text)-maxOutput)
	}
	t.text = append(t.text, p...)
	return len(p), nil
}

func (t *tail) last(n int) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return string(t.text[max(len(t.text)-n, 0):])
}
