package explorer

import (
	"context"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/lab"
)

// How long a lab must be silent before it has settled.
const (
	// quietEmpty is for one without programs, whose hosts may yet speak for those that have ended.
	quietEmpty = 300 * time.Millisecond
	// quietRunning exceeds the usual ACK timeout, and timewait.
	quietRunning = time.Second
	// quietEnding is the time that a program gets to destroy what has ended.
	quietEnding = 5 * time.Second
	// maxTraffic ends the wait where programs in the background never fall silent.
	maxTraffic = 10 * time.Second

	settleEvery = 100 * time.Millisecond
)

// settle returns when the programs that a command has left have had the time to learn of
// their peers' fate and to act on it, or when ctx ends. Once timeout is closed, it waits only
// for what has ended to be destroyed, which would else be taken for a leak.
func settle(ctx context.Context, timeout <-chan struct{}, traffic func() (last time.Time, holding bool), programs func() lab.Activity) {
	for calm := time.Now(); chans.Sleep(ctx, settleEvery) == nil; {
		a := programs()
		last, holding := traffic()
		quiet, late := quietRunning, chans.Poll(timeout)
		switch {
		case late && !a.Ending:
			return
		case a.Programs == 0:
			quiet = quietEmpty
		case !late && (a.Awaiting || holding):
			calm = time.Now()
		case a.Ending:
			quiet = quietEnding
		}
		if since := time.Since(calm); since >= maxTraffic || min(since, time.Since(last)) >= quiet {
			return
		}
	}
}
