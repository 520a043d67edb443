package explorer

import (
	"context"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
)

const (
	// healthLimit is how long one run of the health command may take.
	healthLimit = 30 * time.Second
	// healthEvery is the shortest pause between two runs. It grows with the wait.
	healthEvery = 500 * time.Millisecond
	// A state is steady when steadyRuns runs in a row agree. steadyTries are made.
	steadyRuns, steadyTries = 3, 20
	// maxAnswer bounds the output of one run.
	maxAnswer = 1 << 20
)

// The statuses of a health command that has not exited by itself.
const (
	statusKilled  = -1
	statusTooLong = -2
)

// health is what the health command has said.
type health struct {
	status int
	output string
}

func (h health) String() string {
	switch h.status {
	case statusKilled:
		return fmt.Sprintf("killed, or no answer in %v\n%s", healthLimit, h.output)
	case statusTooLong:
		return fmt.Sprintf("more than %d MiB of output; have it print only what a leak or a crash would change", maxAnswer>>20)
	}
	return fmt.Sprintf("status %d\n%s", h.status, h.output)
}

func askHealth(ctx context.Context, command string) health {
	ctx, cancel := context.WithTimeout(ctx, healthLimit)
	defer cancel()
	var output answer
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", command)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &output, &output, time.Second
	_ = cmd.Run() // the status tells
	if len(output) > maxAnswer {
		return health{status: statusTooLong}
	}
	return health{cmd.ProcessState.ExitCode(), string(output)}
}

// answer keeps all that is written to it, and fails once that exceeds maxAnswer.
type answer []byte

func (a *answer) Write(b []byte) (int, error) {
	if *a = append(*a, b...); len(*a) > maxAnswer {
		return len(b), io.ErrShortBuffer
	}
	return len(b), nil
}

// monitor follows the state of a real peer from case to case.
type monitor struct {
	ask func(context.Context) health
	// states has the one at the start, and then each that an unhealthy case has left.
	// A return to any of them is a recovery.
	states []health
}

// steady returns the last two answers. They differ if the state has not come to rest.
func (m *monitor) steady(ctx context.Context, now health) (before, after health) {
	before = now
	for same, try := 1, 1; same < steadyRuns && try < steadyTries && now.status >= 0 && chans.Sleep(ctx, healthEvery) == nil; try++ {
		if next := m.ask(ctx); next != now {
			before, now, same = now, next, 1
		} else if same++; same == steadyRuns {
			before = now
		}
	}
	return before, now
}

// learn notes the state before the first case.
func (m *monitor) learn(ctx context.Context, notice func(string)) error {
	const cannotRun, notFound = 126, 127
	if m == nil || m.states != nil {
		return nil
	}
	before, now := m.steady(ctx, m.ask(ctx))
	switch {
	case now.status < 0 || now.status == cannotRun || now.status == notFound:
		return fmt.Errorf("the health command does not work: %.*v", maxOutput, now)
	case before != now:
		return fmt.Errorf("the health command keeps changing its answer; leave times and counters out of it:\n%s", compare(before, now).lines)
	case now.status != 0:
		notice(fmt.Sprintf("the health command fails already, and that is taken for the healthy state: %.*v", maxOutput, now))
	}
	m.states = []health{now}
	return nil
}

// await returns nil once the peer is as it was. If it does not get there, the next case starts from its new state.
func (m *monitor) await(ctx context.Context, limit time.Duration) *problem {
	if m == nil {
		return nil
	}
	started, now := time.Now(), m.ask(ctx)
	for waited := time.Since(started); !slices.Contains(m.states, now) && waited < limit; waited = time.Since(started) {
		if chans.Sleep(ctx, min(max(healthEvery, waited/8), limit-waited)) != nil {
			return nil
		}
		now = m.ask(ctx)
	}
	if !slices.Contains(m.states, now) {
		_, now = m.steady(ctx, now)
	}
	if i := slices.Index(m.states, now); i >= 0 {
		m.states = m.states[:i+1]
		return nil
	}
	change := compare(m.states[len(m.states)-1], now)
	if change.shrunk() { // the peer was still busy with something, and may pass through that state again
		m.states = m.states[:len(m.states)-1]
	}
	m.states = append(m.states, now)
	return &problem{
		outcome: Unhealthy, summary: fmt.Sprintf("the health command still says something else after %v", limit),
		cause: change.kind, details: change.lines,
	}
}
