package rxetest

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/supervisor"
	"github.com/gorxe/gorxe/internal/timeline"
)

// Cmd is a program to run on a [Host], in the manner of [exec.Cmd]. Only [Host.Command]
// makes one; the zero value is not usable. It may be started more than once.
//
//	cmd.Env, cmd.Dir, cmd.Terminal = append(os.Environ(), "PORT=7174"), t.TempDir(), true
//	server := cmd.Start()
//	line, err := server.WaitLine(t.Context(), "listening on")
type Cmd struct {
	// Env is the program's environment, where the last value of a name counts.
	// If it is nil, the program has the test's.
	Env []string
	// Dir is the program's directory. If it is empty, the program has the test's.
	Dir string
	// Terminal sends the output through a terminal in place of a pipe. Without one, C and
	// Python hold their standard output back, so [Program.WaitLine] sees it late.
	Terminal bool

	host *Host
	args []string
}

// Command describes a program for [Cmd.Start]. A name without a slash is looked up in the test's PATH.
func (h *Host) Command(name string, args ...string) *Cmd {
	return &Cmd{host: h, args: append([]string{name}, args...)}
}

// Start runs an unmodified program, such as rping, with the host's devices as its only
// ones, as "gorxe exec" does. It has the test's environment and directory; for others, use
// [Host.Command]. On a [Veth] network it also has the host's interface, and so can reach
// other hosts by TCP.
//
// What the program leaves open is no leak, since the kernel would free it too. If the
// test fails, the program's output is logged.
//
// Start needs real time, and skips the test except on Linux.
func (h *Host) Start(name string, args ...string) *Program {
	h.net.t.Helper()
	return h.Command(name, args...).Start()
}

// Start runs the program as [Host.Start] does.
func (c *Cmd) Start() *Program {
	h, n := c.host, c.host.net
	n.t.Helper()
	if chans.InBubble() {
		n.t.Fatalf("rxetest: Start needs real time, so it works neither under Explore nor in a synctest bubble")
	}
	p := &Program{name: fmt.Sprintf("%s on %v", c.args[0], h), terminal: c.Terminal, done: make(chan struct{})}
	err := n.locked(func() error {
		if p.on = h.life.Latest(); p.on.Crashed() {
			return errors.New("the host has crashed; call Restart first")
		}
		n.note(h, timeline.KindStep, "start "+strings.Join(c.args, " "))
		return c.startLocked(p)
	})
	if errors.Is(err, errors.ErrUnsupported) {
		skip(n.t, err)
	}
	if err != nil {
		n.t.Fatalf("rxetest: starting %s: %v", p.name, err)
	}
	return p
}

// noDaemon is a control socket that cannot exist. Without one, rxe.Attach and the gorxe
// command would take the machine's own daemon or interface.
const noDaemon = os.DevNull + "/rxetest-has-no-daemon"

func (c *Cmd) environ() []string {
	cmd := exec.Cmd{Env: c.Env, Dir: c.Dir}
	cmd.Env = cmd.Environ()
	chosen := func(v string) bool {
		socket, ok := strings.CutPrefix(v, ctlsock.Env+"=")
		return ok && socket != os.Getenv(ctlsock.Env)
	}
	if !slices.ContainsFunc(cmd.Env, chosen) {
		cmd.Env = append(cmd.Env, ctlsock.Env+"="+noDaemon)
	}
	return cmd.Environ()
}

func (c *Cmd) startLocked(p *Program) error {
	h, n, open := c.host, c.host.net, os.Pipe
	if c.Terminal {
		open = openTerminal
	}
	pipe, w, err := open()
	if err != nil {
		return err
	}
	defer w.Close()
	p.on.hasPrograms.Store(true)
	err = h.machine.Ports[0].Within(func() (err error) {
		p.process, err = supervisor.Start(supervisor.Config{
			Args: c.args, Env: c.environ(), Dir: c.Dir,
			Stdout: w, Stderr: w, Backend: p.on.server.Connect, Logger: slog.New(slog.NewTextHandler(&p.output, nil)),
		})
		return err
	})
	if err != nil {
		return errors.Join(err, pipe.Close())
	}
	p.pipe, p.on.programs, n.programs = pipe, append(p.on.programs, p), append(n.programs, p)
	go func() {
		defer close(p.done)
		_, _ = io.Copy(&p.output, pipe) // a terminal ends with an error
		<-p.process.Done()
		p.status = p.process.Wait()
		n.timeline.Add(timeline.Exit(h.name, c.args[0], p.status))
	}()
	return nil
}
