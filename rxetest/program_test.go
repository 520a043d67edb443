package rxetest_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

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

func TestCommand(t *testing.T) {
	t.Parallel()
	netnstest.Tool(t, "sh")
	h, dir := rxetest.NewNetwork(t).AddHost("a"), must(filepath.EvalSymlinks(t.TempDir()))
	ok(t, os.WriteFile(filepath.Join(dir, "script"), []byte(`echo "$(pwd -P) $COLOUR [$HOME]"`), 0o700))
	cmd := h.Command("./script")
	cmd.Dir, cmd.Env = dir, []string{"COLOUR=red", "COLOUR=blue"}
	if line := must(cmd.Start().WaitLine(t.Context(), "")); line != dir+" blue []" {
		t.Errorf("it printed %q", line)
	}
}

func TestWaitLine(t *testing.T) {
	t.Parallel()
	sh := netnstest.Tool(t, "sh")
	h := rxetest.NewNetwork(t).AddHost("a")
	p := h.Start(sh, "-c", `yes | head -c 5000000; printf 'port '; sleep 0.05; echo 7; echo port 8; printf unfinished; exec sleep 1000`)
	for range 2 {
		if line := must(p.WaitLine(t.Context(), "port")); line != "port 7" {
			t.Errorf("the line is %q", line)
		}
	}
	over, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := p.WaitLine(over, "unfinished"); !errors.Is(err, context.Canceled) || !strings.Contains(err.Error(), "Cmd.Terminal") {
		t.Errorf("a line without its end: %v", err)
	}

	p = h.Start(sh, "-c", "printf unfinished; exit 3")
	must(p.WaitLine(t.Context(), "unfinished"))
	_, err := p.WaitLine(t.Context(), "ready")
	contains(t, fmt.Sprint(err), `never printed "ready"`, "status 3", "unfinished")
}

func TestATerminalShowsEachLineAtOnce(t *testing.T) {
	t.Parallel()
	// sed prints through stdio, and its input stays open.
	cmd := rxetest.NewNetwork(t).AddHost("a").Command(netnstest.Tool(t, "sh"), "-c", "(echo one; sleep 1000) | sed s/one/two/")
	cmd.Terminal = true
	p := cmd.Start()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if _, err := p.WaitLine(ctx, "two"); err != nil || p.Output() != "two\n" {
		t.Errorf("%v, with the output %q", err, p.Output())
	}
}

func TestAProgramFindsNoDaemonOfTheMachine(t *testing.T) {
	t.Setenv("GORXE_SOCKET", filepath.Join(t.TempDir(), "inherited"))
	cmd := rxetest.NewNetwork(t).AddHost("a").Command(netnstest.Tool(t, "sh"), "-c", "echo $GORXE_SOCKET")
	for want, env := range map[string][]string{"no-daemon": nil, "has-no-daemon": os.Environ(), "chosen": {"GORXE_SOCKET=chosen"}} {
		cmd.Env = env
		contains(t, must(cmd.Start().WaitLine(t.Context(), "")), want)
	}
}
