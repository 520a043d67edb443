package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/hostnames"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/verdict"
)

// termGrace is how long a command that is cut short has between SIGTERM and SIGKILL.
const termGrace = 2 * time.Second

// Command is what a lab runs. It gets this process's environment and directory.
type Command struct {
	Args           []string
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Env has more variables.
	Env []string
	// Detached gives it a session of its own, so that it shares no terminal and no signals.
	Detached bool
	// Ended, if set, is called when the command has ended or is about to be cut short,
	// while the programs that it has left still run.
	Ended func()
}

// Result is what became of a command.
type Result struct {
	Status syscall.WaitStatus
	// CutShort is the cause of the context, if that ended before the command.
	CutShort error
	Duration time.Duration
	// Programs are in the order in which they ended.
	Programs []Program
	// Tally sums up all programs and hosts. See [Check] for when it is complete.
	Tally verdict.Tally

	// left has the command lines of what ran when the command was cut short.
	left map[int][]string
}

// StartError means that the command could not be executed.
type StartError struct {
	Text     string `json:"text"`
	NotFound bool   `json:"not_found"`
}

func (e *StartError) Error() string { return e.Text }

// Run runs the command until it or ctx ends, and then ends everything that it has
// started. A lab runs one command.
func (l *Lab) Run(ctx context.Context, c Command) (*Result, error) {
	started := time.Now()
	keeper := exec.Command("/proc/self/exe") //nolint:noctx // it must outlive the command
	keeper.Args = append([]string{keeperName}, c.Args...)
	keeper.Env, keeper.Stdin, keeper.Stdout, keeper.Stderr = append(l.environ(), c.Env...), c.Stdin, c.Stdout, c.Stderr
	keeper.WaitDelay = time.Second
	if err := keeper.Start(); err != nil {
		return nil, fmt.Errorf("cannot run this program again through /proc/self/exe: %w", err)
	}
	gone := make(chan struct{})
	go func() {
		defer close(gone)
		_ = keeper.Wait() // what matters comes by its connection
	}()
	var conn *net.UnixConn
	select {
	case conn = <-l.keepers:
	case <-gone:
		return nil, fmt.Errorf("the command's parent process failed: %v", keeper.ProcessState)
	}
	r, err := l.supervise(ctx, conn, keeper.Process.Pid, c)
	_ = json.NewEncoder(conn).Encode(orderEnd) // it may have been killed
	<-gone
	if err != nil {
		return nil, err
	}
	r.Duration = time.Since(started)
	l.sumUp(r)
	return r, nil
}

func (l *Lab) supervise(ctx context.Context, conn *net.UnixConn, keeper int, c Command) (*Result, error) {
	setup := keeperSetup{Detached: c.Detached}
	if l.outside != nil {
		setup.Namespace = l.outside.Namespace()
	}
	accept(conn, nil)
	orders := json.NewEncoder(conn)
	_ = orders.Encode(setup) // if this fails, so does reading
	var (
		start   commandStart
		status  syscall.WaitStatus
		readErr error
		r       Result
	)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		messages := json.NewDecoder(conn)
		if readErr = messages.Decode(&start); readErr == nil && start.Error == nil {
			if l.started = true; l.pcap != nil {
				_ = l.pcap.Flush() // Close has the error
			}
			readErr = messages.Decode(&status)
		}
	}()
	reason := "the lab's command had ended"
	if !chans.Wait(ctx, ended) {
		r.CutShort, r.left = context.Cause(ctx), commandLines(keeper, l.programs.on(""))
		reason = r.CutShort.Error()
		l.note("", timeline.KindFailure, reason)
	} else if readErr == nil && start.Error == nil {
		exit := timeline.Exit("", "the command", status)
		l.note("", exit.Kind, exit.Note)
	}
	if c.Ended != nil {
		c.Ended()
	}
	if l.cfg.Plan != nil {
		l.cfg.Plan.Finish()
	}
	for _, h := range l.hosts { // what the killed programs send is no part of the run
		if in := h.life.Running(); in != nil {
			in.Crash()
		}
	}
	if l.programs.end(reason); r.CutShort != nil {
		if _ = orders.Encode(orderTerminate); !chans.Within(ended, termGrace) {
			_ = orders.Encode(orderKill)
		}
	}
	switch <-ended; {
	case readErr != nil:
		return nil, errors.New("the command's parent process was killed")
	case start.Error != nil:
		return nil, start.Error
	}
	r.Status = status
	return &r, nil
}

func (l *Lab) environ() []string {
	env := slices.DeleteFunc(netns.Unmarked(os.Environ()), func(e string) bool {
		name, _, _ := strings.Cut(e, "=")
		return name == Env || name == ctlsock.Env || name == ctlsock.InterfaceEnv || strings.HasPrefix(name, hostnames.AddrPrefix)
	})
	for _, h := range l.hosts {
		if l.onWire() {
			env = append(env, ctlsock.Env+"="+h.socket())
			continue
		}
		env = append(env, fmt.Sprint(hostnames.AddrVariable(h.Name, -1), "=", h.Ports[0].Addr))
		for i, p := range h.Ports {
			env = append(env, fmt.Sprint(hostnames.AddrVariable(h.Name, i), "=", p.Addr))
		}
	}
	return append(env, Env+"="+l.listener.Addr().String())
}

func (l *Lab) sumUp(r *Result) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var all packets
	for _, h := range l.hosts { // first, since it also brings the last events of attached programs
		if in := h.life.Running(); in != nil {
			in.count(&all)
		}
		all.sent, all.received = all.sent+h.past.sent, all.received+h.past.received
	}
	r.Programs, r.Tally = l.programs.sum()
	for _, p := range r.Programs {
		if p.Host == NoHost && !l.onWire() {
			all.sent, all.received = all.sent+p.Tally.Sent, all.received+p.Tally.Received
		}
	}
	for _, pid := range slices.Sorted(maps.Keys(r.left)) {
		r.Tally.AddOther(pid, report.Command(r.left[pid]...))
	}
	r.Tally.Sent, r.Tally.Received, r.Tally.Rules = all.sent, all.received, append(r.Tally.Rules, l.rules.List()...)
}
