package explorer

import (
	"context"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/loopback"
	"github.com/gorxe/gorxe/internal/report"
)

const (
	// maxJobs bounds the memory and the processes of a search.
	maxJobs = 64
	// maxNeighbours is half of the kernel's table, which all network namespaces share.
	maxNeighbours = 512
)

// jobs returns how many cases can run at once without changing each other's outcomes.
func (e *explorer) jobs(ctx context.Context) int {
	e.busy = make(chan struct{}, max(runtime.GOMAXPROCS(0), 2))
	if e.Lab.Interface != "" {
		return 1
	}
	if e.Jobs > 0 {
		return e.Jobs
	}
	if e.clean.listensOnTCP {
		e.Notice("running one case at a time, since labs in memory share the machine's TCP ports")
		return 1
	}
	interfaces := 0
	for _, h := range e.Lab.Hosts {
		interfaces += h.Interfaces
	}
	n := room(e.Lab.Kind, interfaces, e.clean.programs, inotifyInstances())
	// A command that is only unsteady should not lose the speed, so it has two tries.
	if n > 1 && e.collides(ctx) && e.collides(ctx) {
		e.Notice("running one case at a time, since the command fails beside a copy of itself; do they share a file or a port?")
		return 1
	}
	return n
}

// room returns how many labs fit on the machine. Each of their programs takes an inotify
// instance, and a quarter of those is left to the user's other programs.
func room(kind fabric.Kind, interfaces, programs, instances int) int {
	n := min(maxJobs, instances*3/4/max(programs, 1))
	if kind == fabric.Memory {
		n = min(n, loopback.Labs)
	} else {
		n = min(n, maxNeighbours/(interfaces*(interfaces+1)))
	}
	return max(n, 1)
}

func inotifyInstances() int {
	const usual = 128
	text, _ := os.ReadFile("/proc/sys/fs/inotify/max_user_instances") // a container may hide it
	if n, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil {
		return n
	}
	return usual
}

// collides runs the case without faults twice at once, and reports whether one went wrong.
func (e *explorer) collides(ctx context.Context) bool {
	var (
		both  sync.WaitGroup
		wrong atomic.Bool
	)
	for range 2 {
		both.Go(func() {
			if t := e.run(ctx, explore.NewPlan(nil), nil, nil); t != nil && t.judge(e.clean).Outcome != report.Passed {
				wrong.Store(true)
			}
		})
	}
	both.Wait()
	return wrong.Load()
}

// admit waits for a token of busy, and reports whether the search goes on. Cases that all
// started together would be so slow that their programs' own time limits could pass.
func (e *explorer) admit(ctx context.Context) bool {
	select {
	case e.busy <- struct{}{}:
	case <-ctx.Done():
		return false
	}
	if ctx.Err() != nil || e.failed() {
		<-e.busy
		return false
	}
	return true
}
