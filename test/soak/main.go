//go:build linux

// Soak runs two daemons on a veth pair under connection churn, verified transfers, loss,
// link flaps and address changes. Go programs with rsocket streams and C programs under
// gorxe exec attach to them, leave and get killed. It fails on a wrong byte, a hang, a
// failure that no outage explains, anything left over at the end, or growth in memory.
// Before that, another pair of daemons meets a flood of connection requests that never
// finish, during and after which a real client must be served. With a time of 0 only that
// runs.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/test/testbed"
)

type soak struct {
	*testbed.Testbed

	mu        sync.Mutex
	counts    map[string]uint64
	problems  []error
	calmSince time.Time // when the last outage and its wake will have ended
}

func main() {
	log.SetFlags(log.Ltime)
	if len(os.Args) > 1 && os.Args[1] == attachedArg {
		if err := attached(os.Args[2:]); err != nil {
			log.Fatal(err)
		}
		return
	}
	gorxe := flag.String("gorxe", "./gorxe", "the binary to test")
	length := flag.Duration("time", 20*time.Minute, "how long to run after the flood; 0 runs only that")
	seed := flag.Uint64("seed", 1, "seed of the clients and faults")
	flag.Parse()
	_, err := exec.LookPath("rping")
	if err == nil {
		err = netns.Enter()
	}
	if err == nil {
		err = flood(*gorxe)
	}
	if err == nil && *length > 0 {
		err = run(*gorxe, *length, *seed)
	}
	if err != nil {
		log.Fatal(err)
	}
	log.Print("passed")
}

func run(gorxe string, length time.Duration, seed uint64) error {
	t, err := testbed.New(gorxe, 0)
	if err != nil {
		return err
	}
	defer t.Close()
	if err := t.StartDaemons("--metrics", metricsAddr, "--log-level", "error"); err != nil {
		return err
	}
	s := &soak{Testbed: t, counts: map[string]uint64{}}
	for _, h := range s.Hosts() {
		server, err := s.serve(h, s.goProgram(h, "echo", ":"+echoPort), echoPort)
		if err != nil {
			return err
		}
		defer func() {
			if server.Stop(); server.Err.Len() > 0 {
				log.Printf("the echo server on %s said: %s", h.Name(), &server.Err)
			}
		}()
	}
	before := s.vitals()

	ctx, cancel := context.WithTimeout(context.Background(), length)
	defer cancel()
	var wg sync.WaitGroup
	stream := uint64(0)
	repeat := func(step func(*rand.Rand)) {
		stream++
		rng := rand.New(rand.NewPCG(seed, stream))
		wg.Go(func() {
			for ctx.Err() == nil {
				step(rng)
				pause(rng, 300*time.Millisecond)
			}
		})
	}
	for _, step := range []func(*rand.Rand){s.ping, s.ping, s.transfer, s.transfer, s.stream, s.stream, s.rping, s.kill, s.killServer, s.disturb} {
		repeat(step)
	}
	history := s.watch(ctx, length)
	wg.Wait()

	s.checkGrowth(history)
	s.checkIdle(before)
	log.Printf("totals: %v", s.counts)
	return errors.Join(s.problems...)
}

func pause(rng *rand.Rand, most time.Duration) { time.Sleep(time.Duration(rng.Int64N(int64(most)))) }

func (s *soak) count(what string, n uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts[what] += n
}

// check records err, if there is one, as a reason to fail.
func (s *soak) check(what string, err error) {
	if err == nil {
		return
	}
	err = fmt.Errorf("%s: %w", what, err)
	log.Print(err)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.problems = append(s.problems, err)
}
