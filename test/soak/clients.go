//go:build linux

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os/exec"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/tool/perf"
	"github.com/gorxe/gorxe/test/testbed"
)

// connectTimeout outlasts several lost CM messages.
const connectTimeout = 30 * time.Second

// pick returns a host, and an address of the other one.
func (s *soak) pick(rng *rand.Rand) (h *netns.Host, peer string) {
	i := rng.IntN(2)
	h, other := s.Hosts()[i], s.Hosts()[1-i]
	if rng.IntN(2) == 0 {
		return h, other.IPv6.Addr().String()
	}
	return h, other.IPv4.Addr().String()
}

// client runs a command to its end, and reports whether it succeeded. If its status is 0,
// read gets its output, and may find it incomplete.
func (s *soak) client(h *netns.Host, cmd *exec.Cmd, read func(out []byte) error) bool {
	begun := time.Now()
	p, err := testbed.Run(h, cmd)
	if err == nil && read != nil {
		if err = read(p.Out.Bytes()); err != nil {
			err = fmt.Errorf("%v: %w\n%s", p.Args, err, &p.Err)
		}
	}
	s.mu.Lock()
	excused := begun.Before(s.calmSince)
	s.mu.Unlock()
	switch {
	case wrongData(p):
		s.check("wrong data", fmt.Errorf("%v: %s", p.Args, &p.Err))
	case err == nil:
		s.count("clients that succeeded", 1)
		return true
	case strings.HasSuffix(p.Err.String(), "rdma_get_cm_event: Bad file descriptor\n") && read != nil && read(p.Out.Bytes()) == nil:
		s.count("C programs that closed their channel under another thread", 1) // as rping 44 may at its end
	case time.Since(begun) >= testbed.Patience:
		s.check("a client hung", err)
	case !excused || p.Err.Len() == 0 && !strings.HasPrefix(p.Out.String(), "getaddrinfo failed"): // rping says that on stdout
		s.check("a failure without an outage or a reason", err)
	case strings.Contains(p.Err.String(), "timeout: sending signal"):
		s.count("C programs left waiting after an outage", 1)
	default:
		s.count("clients that an outage ended", 1)
	}
	return false
}

// wrongData knows the words of perf and the streams, of ping, and of rping.
func wrongData(p *testbed.Process) bool {
	text := p.Err.String()
	return strings.Contains(text, "verification failed") || strings.Contains(text, "came back") || strings.Contains(text, "data mismatch")
}

func (s *soak) ping(rng *rand.Rand) {
	h, peer := s.pick(rng)
	cmd := s.Gorxe(h, "ping", "-c", "10", "--interval", "0", "--timeout", connectTimeout.String(), "-s", fmt.Sprint(32+rng.IntN(60000)), peer)
	if s.client(h, cmd, nil) {
		s.count("pings", 10)
		s.count("connections", 1)
	}
}

func (s *soak) transfer(rng *rand.Rand) {
	h, peer := s.pick(rng)
	op, size := perf.Ops[rng.IntN(len(perf.Ops))], 1+rng.IntN(1<<rng.IntN(21))
	if op == perf.Atomic {
		size = 8
	}
	cmd := s.Gorxe(h, "perf", string(op), "--verify", "--json", "--duration", "100ms", "--timeout", connectTimeout.String(),
		"-s", fmt.Sprint(size), "--qps", fmt.Sprint(1+rng.IntN(8)), peer)
	var r perf.Result
	if !s.client(h, cmd, func(out []byte) error { s.check("reading a result", json.Unmarshal(out, &r)); return nil }) {
		return
	}
	s.count("connections", uint64(r.QPs))
	s.count("verified messages", r.Messages)
	s.count("verified bytes", r.Messages*uint64(r.Size))
	s.count("retransmits", r.Retransmits)
}

// kill starts a client that would run for ever, and kills it.
func (s *soak) kill(rng *rand.Rand) {
	h, peer := s.pick(rng)
	victims := []*exec.Cmd{
		s.Gorxe(h, "exec", "--", "timeout", "--signal", "KILL", "0.2", "rping", "-c", "-V", "-a", peer),
		s.Gorxe(h, "exec", "--", "rping", "-c", "-V", "-a", peer),
		s.Gorxe(h, "ping", "--interval", "1ms", peer),
		s.Gorxe(h, "perf", "send", "-s", "4096", "--duration", "1h", peer),
		s.streamer(h, peer, echoPort, math.MaxInt, rng),
	}
	i := rng.IntN(len(victims))
	p, err := testbed.Start(h, victims[i])
	if s.check("starting a client", err); err != nil {
		return
	}
	if i == 0 { // it is the program that dies, and not gorxe exec
		s.awaitKilled(p)
	} else {
		pause(rng, 400*time.Millisecond)
		s.killProcess(p)
	}
	s.count("killed clients", 1)
	pause(rng, 2*time.Second)
}

func (s *soak) killProcess(p *testbed.Process) {
	_ = p.Process.Kill() // an outage may have ended it
	s.awaitKilled(p)
}

func (s *soak) awaitKilled(p *testbed.Process) {
	begun := time.Now()
	if err := p.Finish(); time.Since(begun) >= testbed.Patience {
		s.check("a killed program hung", err)
	} else if wrongData(p) {
		s.check("wrong data", err)
	}
}

// disturb lets some time pass under loss, and then causes an outage.
func (s *soak) disturb(rng *rand.Rand) {
	h := s.Hosts()[rng.IntN(2)]
	for _, rule := range []string{"drop rate=0.5%", "duplicate rate=1%", "reorder rate=1%", "corrupt rate=0.1%"} {
		if rng.IntN(2) == 0 {
			s.check("adding a fault", s.Do(h, "fault", "add", fmt.Sprint(rule, " seed=", rng.Uint32())))
		}
	}
	pause(rng, 30*time.Second)
	s.check("clearing the faults", s.Do(h, "fault", "clear"))

	s.excuse(time.Hour)
	var err error
	if rng.IntN(2) == 0 {
		s.count("link flaps", 1)
		err = h.SetUp(h.Link, false)
	} else {
		s.count("address changes", 1)
		err = errors.Join(h.RemoveAddr(h.Link, h.IPv4), h.RemoveAddr(h.Link, h.IPv6))
	}
	pause(rng, time.Second)
	s.check("an outage", errors.Join(err, h.Restore()))
	s.excuse(4 * time.Second) // for the carrier, and for neighbours that have failed to be asked again
}

// excuse allows the clients that start within d to fail.
func (s *soak) excuse(d time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calmSince = time.Now().Add(d)
}
