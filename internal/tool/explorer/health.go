package explorer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
)

const (
	// healthLimit is how long one run of the health command may take.
	healthLimit = 30 * time.Second
	healthEvery = 500 * time.Millisecond
)

// health is what the health command has said. Its status is -1 if it was killed.
type health struct {
	status int
	output string
}

func (h health) String() string {
	fate := fmt.Sprint("status ", h.status)
	if h.status < 0 {
		fate = fmt.Sprint("killed, or no answer in ", healthLimit)
	}
	return strings.TrimSpace(fate + "\n" + h.output)
}

func (e *explorer) askHealth(ctx context.Context) health {
	ctx, cancel := context.WithTimeout(ctx, healthLimit)
	defer cancel()
	var output tail
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", e.Health)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &output, &output, time.Second
	_ = cmd.Run() // the status tells
	return health{cmd.ProcessState.ExitCode(), string(output.text)}
}

// learnHealth notes the state before the first case.
func (e *explorer) learnHealth(ctx context.Context) error {
	const cannotRun, notFound = 126, 127
	if e.Health == "" || e.healthy != nil {
		return nil
	}
	first := e.askHealth(ctx)
	if first.status < 0 || first.status == cannotRun || first.status == notFound {
		return fmt.Errorf("the health command does not work: %v", first)
	}
	if e.healthy = &first; e.askHealth(ctx) != first {
		return errors.New("the health command says something else each time; leave times and counters out of its output")
	}
	return nil
}

// awaitHealth returns nil once the peer is as it was. If it does not get there, the next case starts from its new state.
func (e *explorer) awaitHealth(ctx context.Context) *problem {
	if e.healthy == nil {
		return nil
	}
	limit := cmp.Or(e.Timeout, DefaultTimeout)
	for started := time.Now(); ; {
		before, now := *e.healthy, e.askHealth(ctx)
		if now == before {
			return nil
		}
		if time.Since(started) >= limit || chans.Sleep(ctx, healthEvery) != nil {
			e.healthy = &now
			return &problem{
				outcome: Unhealthy, summary: fmt.Sprintf("the health command still says something else after %v", limit),
				cause: now.String(), details: fmt.Sprintf("before: %v\nafter: %v\n", before, now),
			}
		}
	}
}
