package osmem

import (
	"context"
	"runtime/debug"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
)

const (
	// settle lets the clients that leave together share one trim.
	settle = time.Second
	// rest is how many times as long as a trim took the next one waits, which bounds
	// what clients can make a busy process spend on them.
	rest        = 30
	longestRest = 10 * time.Second
)

var garbage = make(chan struct{}, 1)

// Trim tells [Run] that some work has ended and left garbage. It does not wait.
func Trim() { chans.Signal(garbage) }

// Run collects the garbage and returns the heap's free pages to the system soon after
// each call of [Trim], until ctx ends. A process runs it once.
func Run(ctx context.Context) { run(ctx, garbage, debug.FreeOSMemory) }

func run(ctx context.Context, asked <-chan struct{}, trim func()) {
	for notBefore := time.Now(); ; {
		if !chans.Wait(ctx, asked) || chans.Sleep(ctx, max(settle, time.Until(notBefore))) != nil {
			return
		}
		chans.Poll(asked)
		start := time.Now()
		trim()
		notBefore = time.Now().Add(min(rest*time.Since(start), longestRest))
	}
}
