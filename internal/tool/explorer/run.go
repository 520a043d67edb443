package explorer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/internal/timeline"
)

const (
	// caseVariable tells the command the name of its case.
	caseVariable = "GORXE_CASE"
	// window is how many packets and events may pass while one packet is on its way.
	window = 1 << 12
	// maxOutput is how much is kept of the end of a command's output.
	maxOutput = 8 << 10
	// lag gives a program the time to act on a packet before the one that it has overtaken comes.
	lag = 200 * time.Millisecond
	// watchEvery is the interval at which a running lab is looked at.
	watchEvery = 10 * time.Millisecond
	// idleAfter is the silence after which a case is taken to wait for a timer.
	idleAfter = 100 * time.Millisecond
)

// trial is one run of a case.
type trial struct {
	*lab.Result
	cfg     lab.Config
	timeout time.Duration
	// took is the command's own time, without the wait for things to settle.
	took      time.Duration
	output    tail
	unhealthy *problem
	// hosts is how the lab's hosts were at the end.
	hosts []lab.Host

	// These are known only of a run without faults. programs is the most that ran at once.
	programs     int
	listensOnTCP bool
}

// run runs a plan's case, and returns nil if ctx or the search has ended. It calls idle, if
// that is set, once: when the case has stopped needing a processor.
func (e *explorer) run(ctx context.Context, p *explore.Plan, terminal *Terminal, idle func()) *trial {
	if idle == nil {
		idle = func() {}
	}
	idle = sync.OnceFunc(idle)
	defer idle()
	t := &trial{cfg: e.Lab, timeout: e.Timeout}
	t.cfg.Plan, t.cfg.Timeline, t.cfg.Check.On = p, timeline.New(window), true
	p.Calls, p.Lag = p.Calls || slices.Contains(e.Faults, explore.Fail), lag
	err := e.peer.learn(ctx, e.Notice)
	if err == nil {
		err = e.runIn(ctx, t, terminal, idle)
	}
	if err == nil {
		t.unhealthy = e.peer.await(ctx, cmp.Or(e.Timeout, DefaultTimeout))
	}
	if ctx.Err() != nil {
		return nil
	}
	if err != nil {
		e.fail(err)
		return nil
	}
	return t
}

func (e *explorer) runIn(ctx context.Context, t *trial, terminal *Terminal, idle func()) (err error) {
	p := t.cfg.Plan
	c := lab.Command{Args: e.Args, Env: []string{caseVariable + "=" + p.Case.String()}, Stdout: &t.output, Stderr: &t.output, Detached: true}
	if terminal != nil {
		c.Stdin, c.Stdout, c.Stderr, c.Detached = terminal.Stdin, terminal.Stdout, terminal.Stderr, false
		if terminal.Pcap != nil {
			file, openErr := terminal.Pcap()
			if openErr != nil {
				return openErr
			}
			defer func() { err = errors.Join(err, file.Close()) }()
			t.cfg.Pcap = file
		}
	}
	l, err := lab.Start(t.cfg)
	if err != nil {
		return fmt.Errorf("cannot build the lab for %v: %w", p.Case, err)
	}
	defer func() { err = errors.Join(err, l.Close()) }()
	limited := ctx
	if t.timeout > 0 {
		var cancel context.CancelFunc
		limited, cancel = context.WithTimeoutCause(ctx, t.timeout, fmt.Errorf("the command outlived --timeout %v", t.timeout))
		defer cancel()
	}

	var watcher sync.WaitGroup
	watching, stopWatching := context.WithCancel(ctx)
	defer watcher.Wait()
	defer stopWatching()
	watcher.Go(func() { e.watch(watching, l, t, idle) })
	started, giveBack := time.Now(), func() {}
	if terminal != nil {
		giveBack = terminal.Lend()
	}
	c.Ended = func() {
		t.took = time.Since(started)
		giveBack()
		stopWatching()
		idle()
		if limited.Err() == nil {
			settle(ctx, limited.Done(), p.Activity, func() lab.Activity { return l.Activity(ctx) })
		}
		t.output.closed.Store(true) // a shell would tell of the programs that the lab is about to kill
	}
	t.Result, err = l.Run(limited, c)
	t.hosts = l.Hosts()
	return err
}

// watch learns what the first run needs of the machine. In a later one it calls idle once the
// case has been silent for a while, or has taken much longer than the first.
func (e *explorer) watch(ctx context.Context, l *lab.Lab, t *trial, idle func()) {
	for started := time.Now(); chans.Sleep(ctx, watchEvery) == nil; {
		if e.clean == nil {
			t.programs = max(t.programs, l.Programs())
			t.listensOnTCP = t.listensOnTCP || t.cfg.Kind == fabric.Memory && len(t.cfg.Plan.Case) == 0 && l.ListensOnTCP()
			continue
		}
		last, _ := t.cfg.Plan.Activity()
		if !last.IsZero() && time.Since(last) > idleAfter || time.Since(started) > 2*e.clean.took+time.Second {
			idle()
			return
		}
	}
}

// tail keeps the end of what is written to it before it is closed.
type tail struct {
	text   []byte
	closed atomic.Bool
}

func (t *tail) Write(b []byte) (int, error) {
	if !t.closed.Load() {
		t.text = append(t.text, b...)
		t.text = t.text[max(len(t.text)-maxOutput, 0):]
	}
	return len(b), nil
}
