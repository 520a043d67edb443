//go:build linux

package main

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"os/exec"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/test/testbed"
)

const (
	echoPort   = "7471" // of the servers that stay
	victimPort = "7472" // of those that get killed, so each must find it free again

	// rpingPatience ends an rping. It has no keep-alive, so it waits for ever if its
	// peer gives up during an outage, in which the DREQ is lost.
	rpingPatience = "40"
)

// goProgram returns a command that runs [attached] on h's daemon.
func (s *soak) goProgram(h *netns.Host, args ...string) *exec.Cmd {
	return s.OnDaemon(h, exec.Command("/proc/self/exe", append([]string{attachedArg}, args...)...))
}

func (s *soak) streamer(h *netns.Host, peer, port string, size int, rng *rand.Rand) *exec.Cmd {
	return s.goProgram(h, "stream", net.JoinHostPort(peer, port), fmt.Sprint(size), fmt.Sprint(rng.Uint64()))
}

// serve starts a server on h, and returns once the daemon shows it at its port.
func (s *soak) serve(h *netns.Host, cmd *exec.Cmd, port string) (*testbed.Process, error) {
	p, err := testbed.Start(h, cmd)
	if err != nil {
		return nil, err
	}
	if err := s.awaitPort(h, port, true); err != nil {
		_ = p.Process.Kill()
		return nil, errors.Join(err, p.Finish())
	}
	return p, nil
}

func (s *soak) awaitPort(h *netns.Host, port string, taken bool) error {
	return testbed.Retry(func() error {
		p, err := testbed.Run(h, s.Gorxe(h, "conns", "--all"))
		if err != nil {
			return err
		}
		found := false
		for line := range strings.Lines(strings.ToUpper(p.Out.String())) {
			found = found || strings.Contains(line, "LISTEN") && strings.Contains(line, ":"+port+" ")
		}
		if found != taken {
			return fmt.Errorf("a listener at port %s: %v, want %v\n%s", port, found, taken, &p.Out)
		}
		return nil
	})
}

// stream has a Go program check an rsocket stream to another, which one time in four shares its daemon.
func (s *soak) stream(rng *rand.Rand) {
	h, peer := s.pick(rng)
	if rng.IntN(4) == 0 {
		peer = h.IPv4.Addr().String()
	}
	size := 1 + rng.IntN(1<<(8+rng.IntN(16)))
	if s.client(h, s.streamer(h, peer, echoPort, size, rng), nil) {
		s.count("streams of Go programs", 1)
		s.count("verified bytes", uint64(size))
	}
}

// rping has a C program check its data against the other daemon's responder.
func (s *soak) rping(rng *rand.Rand) {
	const count = 20
	h, peer := s.pick(rng)
	s.client(h, s.Gorxe(h, "exec", "--", "timeout", "--verbose", "--signal", "KILL", rpingPatience,
		"rping", "-c", "-V", "-v", "-C", fmt.Sprint(count), "-S", fmt.Sprint(32+rng.IntN(60000)), "-a", peer),
		func(out []byte) error { // its status is 0 after some failures
			if n := bytes.Count(out, []byte("ping data: ")); n != count {
				return fmt.Errorf("rping made %d of %d pings", n, count)
			}
			s.count("pings of C programs", count)
			return nil
		})
}

// killServer kills a Go or C server in the middle of its work. Its client must fail and say why.
func (s *soak) killServer(rng *rand.Rand) {
	i := rng.IntN(2)
	h, other := s.Hosts()[i], s.Hosts()[1-i]
	addr := h.IPv4.Addr().String()
	serverCmd, clientCmd := s.goProgram(h, "echo", ":"+victimPort), s.streamer(other, addr, victimPort, math.MaxInt, rng)
	if rng.IntN(2) == 0 {
		serverCmd = s.Gorxe(h, "exec", "--", "rping", "-s", "-P", "-p", victimPort)
		clientCmd = s.Gorxe(other, "ping", "--interval", "1ms", "--timeout", connectTimeout.String(), net.JoinHostPort(addr, victimPort))
	}
	server, err := s.serve(h, serverCmd, victimPort)
	if s.check("starting a server", err); err != nil {
		return
	}
	client, err := testbed.Start(other, clientCmd)
	s.check("starting a client", err)
	pause(rng, time.Second)
	s.killProcess(server)
	s.count("killed servers", 1)
	if err == nil {
		begun := time.Now()
		switch err := client.Finish(); {
		case time.Since(begun) >= testbed.Patience:
			s.check("the client of a killed server hung", err)
		case wrongData(client):
			s.check("wrong data", err)
		case err == nil || client.Err.Len() == 0:
			s.check("the client of a killed server", errors.Join(fmt.Errorf("%v gave no reason", client.Args), err))
		}
	}
	s.check("the port of a killed server", s.awaitPort(h, victimPort, false))
	pause(rng, 2*time.Second)
}
