package rxetest_test

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/rxetest"
)

// The tests with programs that use RDMA are in test/interop.

func TestAProgramsEnd(t *testing.T) {
	t.Parallel()
	sh := netnstest.Tool(t, "sh")
	h := rxetest.NewNetwork(t).AddHost("a")
	p := h.Start(sh, "-c", "echo out; echo err >&2; exit 3")
	if err := p.Wait(t.Context()); err == nil || p.ExitCode() != 3 || p.Output() != "out\nerr\n" {
		t.Fatalf("%v, status %d, output %q", err, p.ExitCode(), p.Output())
	}
	contains(t, p.WaitListening(t.Context(), port).Error(), "on a never listened on port 7174", "status 3", "out\nerr")
	if err := p.Signal(os.Interrupt); !errors.Is(err, os.ErrProcessDone) {
		t.Errorf("a signal after the end: %v", err)
	}

	p = h.Start(sh, "-c", "head -c 5000000 /dev/zero; echo last")
	ok(t, p.Wait(t.Context()))
	if out := p.Output(); len(out) != 1<<20 || out[len(out)-5:] != "last\n" {
		t.Errorf("the output has %d bytes", len(out))
	}

	over, cancel := context.WithCancel(t.Context())
	cancel()
	signalled, crashed := h.Start("sleep", "1000"), h.Start(sh, "-c", "sleep 1000 & sleep 1000")
	if !errors.Is(crashed.Wait(over), context.Canceled) || !errors.Is(crashed.WaitListening(over, port), context.Canceled) || crashed.ExitCode() != -1 {
		t.Error("a running program seems to have ended")
	}
	ok(t, signalled.Signal(os.Kill))
	contains(t, signalled.Wait(t.Context()).Error(), "signal: killed")
	h.Restart()
	contains(t, crashed.Wait(t.Context()).Error(), "signal: killed")
	h.Start("sleep", "1000") // for the cleanup to kill
}

func TestAProgramOnVethHasItsHostsInterface(t *testing.T) {
	t.Parallel()
	net := rxetest.NewNetwork(t, rxetest.Veth())
	h := net.AddHost("server")
	p := h.Start(netnstest.Tool(t, "cat"), "/proc/net/dev")
	ok(t, p.Wait(t.Context()))
	contains(t, p.Output(), "server:")

	h.RemoveDevice()
	p = h.Start("cat", "/proc/net/dev")
	if ok(t, p.Wait(t.Context())); strings.Contains(p.Output(), "server:") {
		t.Errorf("the interface is still there:\n%s", p.Output())
	}
}

func TestStartNeedsRealTime(t *testing.T) {
	f := verdict(t, func(_ rxetest.T, net *rxetest.Network) { net.AddHost("a").Start("true") })
	contains(t, f.Log, "Start needs real time")
}
