// Package model runs random verbs, connection manager calls, faults and closes
// from several goroutines, and checks them against a model of memory and completions.
package model

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

var seeds = flag.Uint64("seeds", 30, "how many seeds to run")

const (
	workers = 4
	rounds  = 6
	// pace is the scale of the pauses between steps, near the time that a round takes.
	pace = 2 * time.Millisecond
)

type host struct {
	addr   netip.Addr
	faults *fault.Link
	dev    *rxe.Device
	mgr    *cm.Manager
}

// tally shows that the runs reached every kind of outcome.
type tally struct{ succeeded, failed, unconnected atomic.Int64 }

func TestModel(t *testing.T) {
	var seen tally
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { run(t, seed, &seen) })
		})
	}
	t.Logf("%d requests succeeded, %d failed, and %d connections were not made", seen.succeeded.Load(), seen.failed.Load(), seen.unconnected.Load())
	if seen.succeeded.Load() == 0 || seen.failed.Load() == 0 {
		t.Error("the runs are too tame or too wild to test anything")
	}
}

func run(t *testing.T, seed uint64, seen *tally) {
	network := link.NewNetwork()
	network.SetLatency(100 * time.Microsecond)
	var checker check.Checker
	hosts := [2]*host{newHost(t, network, 1, &checker), newHost(t, network, 2, &checker)}

	storm, calm := context.WithCancel(t.Context())
	var weather, work sync.WaitGroup
	for i, h := range hosts {
		weather.Go(func() { h.misbehave(storm, t, rand.New(rand.NewPCG(seed, uint64(i)))) })
	}
	for i := range workers {
		work.Go(func() {
			rng := rand.New(rand.NewPCG(seed, uint64(10+i)))
			for n := range rounds {
				r := round{t: t, rng: rng, seen: seen, client: hosts[i%2], server: hosts[1-i%2], port: uint16(1000 + i*rounds + n)}
				r.run(true)
			}
		})
	}
	work.Wait()
	calm()
	weather.Wait()

	time.Sleep(5 * time.Minute) // for every handshake and disconnection to give up
	last := round{t: t, rng: rand.New(rand.NewPCG(seed, 99)), seen: seen, client: hosts[0], server: hosts[1], port: 999}
	if !last.run(false) {
		t.Error("a connection failed after the faults had ended")
	}
	time.Sleep(time.Minute)
	for _, h := range hosts {
		if ids, qps := h.mgr.IDs(), h.dev.QPs(); len(ids) != 0 || len(qps) != 1 {
			t.Errorf("%v is left with %d QPs and the IDs %+v", h.addr, len(qps), ids)
		}
		noError(t, h.mgr.Close())
		for _, e := range h.dev.GIDs() {
			if e.Refs != 0 {
				t.Errorf("GID %v is left with %d references", e.GID, e.Refs)
			}
		}
		noError(t, h.dev.Close())
	}
	for _, f := range checker.Findings() {
		if f.Rule == check.LeftOpen {
			t.Error(f)
		}
	}
}

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Error(err)
	}
}

func newHost(t *testing.T, network *link.Network, n byte, checker *check.Checker) *host {
	t.Helper()
	h := &host{addr: netip.AddrFrom4([4]byte{192, 0, 2, n})}
	h.faults = fault.Wrap(network.AddHost(fmt.Sprint("host", n), netip.PrefixFrom(h.addr, 24)))
	var err error
	if h.dev, err = rxe.New(h.faults, rxe.Config{LowestQPN: n == 1}); err == nil {
		h.dev.Tracer().Attach(checker.NewRecorder())
		h.mgr, err = cm.New(cm.Config{}, h.dev)
	}
	if err != nil {
		t.Fatal(err)
	}
	return h
}

// misbehave adds and removes fault rules until ctx ends.
func (h *host) misbehave(ctx context.Context, t *testing.T, rng *rand.Rand) {
	rules := []string{
		"drop rate=5% seed=", "duplicate rate=20% seed=", "reorder rate=20% behind=3 seed=", "corrupt rate=5% seed=",
		"delay rate=10% by=5ms seed=", "ecn rate=30% seed=", "link-down", "carrier-loss", "ifdown",
	}
	for pause := pace; ctx.Err() == nil; pause += pause / 8 { // ever slower, as some waits take a minute
		text := rules[rng.IntN(len(rules))]
		if strings.HasSuffix(text, "seed=") {
			text += fmt.Sprint(rng.Uint32())
		}
		rule, err := fault.Parse(text)
		if err == nil {
			_, err = h.faults.Add(rule)
		}
		noError(t, err)
		sleep(ctx, rng, pause)
		h.faults.Clear()
		sleep(ctx, rng, 2*pause)
	}
}

// sleep pauses for a whole number of tenths of limit, so that goroutines often wake together.
func sleep(ctx context.Context, rng *rand.Rand, limit time.Duration) {
	select {
	case <-time.After(time.Duration(rng.IntN(11)) * limit / 10):
	case <-ctx.Done():
	}
}
