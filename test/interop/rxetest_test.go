//go:build interop && linux

package interop

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/tool/ping"
	"github.com/gorxe/gorxe/rxetest"
)

// onBothNetworks runs a body in memory and on veth, with a limit on its time.
func onBothNetworks(t *testing.T, body func(ctx context.Context, t *testing.T, net *rxetest.Network)) {
	for name, opt := range map[string]rxetest.Option{"memory": {}, "veth": rxetest.Veth()} {
		t.Run(name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			defer cancel()
			body(ctx, t, rxetest.NewNetwork(t, opt))
		})
	}
}

func startRping(ctx context.Context, t *testing.T, h *rxetest.Host, args ...string) *rxetest.Program {
	t.Helper()
	server := h.Start(netnstest.Tool(t, "rping"), append([]string{"-s", "-a", h.Addr().String(), "-p", "7174"}, args...)...)
	netnstest.Must(t, server.WaitListening(ctx, 7174))
	return server
}

// pingUntil pings count times, or for ever if that is 0, and calls each with each reply's number.
func pingUntil(ctx context.Context, from, to *rxetest.Host, count int, each func(int)) (replies int, err error) {
	options := ping.Options{Host: netip.AddrPortFrom(to.Addr(), 7174), Count: count, Size: 64, Timeout: 30 * time.Second}
	_, err = ping.Run(ctx, from.CM(), from.Device(), options, func(e ping.Event) {
		if e.Type == "reply" {
			replies = e.Seq
			each(e.Seq)
		}
	})
	return replies, err
}

func TestRxetestPullsTheLinkUnderRping(t *testing.T) {
	onBothNetworks(t, func(ctx context.Context, t *testing.T, net *rxetest.Network) {
		a, b := net.AddHost("a"), net.AddHost("b")
		server := startRping(ctx, t, b, "-P")
		replies, err := pingUntil(ctx, a, b, 0, func(seq int) {
			if seq == 5 {
				b.LinkDown()
			}
		})
		if replies != 5 || err == nil || !strings.Contains(err.Error(), "retry count exceeded") {
			t.Fatalf("%d replies, and then %v", replies, err)
		}
		b.LinkUp()
		if replies, err := pingUntil(ctx, a, b, 5, func(int) {}); replies != 5 || err != nil {
			t.Fatalf("with the link up again: %d replies, %v", replies, err)
		}
		if server.ExitCode() != -1 {
			t.Error(server.Wait(ctx))
		}
	})
}

func TestRxetestCrashesAndRestartsRping(t *testing.T) {
	onBothNetworks(t, func(ctx context.Context, t *testing.T, net *rxetest.Network) {
		a, b := net.AddHost("a"), net.AddHost("b")
		old := startRping(ctx, t, b)
		a.Start("rping", "-c", "-a", b.Addr().String(), "-p", "7174")
		for b.Device().Counters().PacketsReceived < 100 && ctx.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		b.Restart()
		if err := old.Wait(ctx); err == nil || errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("after the crash: %v", err)
		}

		c := net.AddHost("c")
		server := startRping(ctx, t, b, "-C", "3", "-v")
		netnstest.Must(t, c.Start("rping", "-c", "-a", b.Addr().String(), "-p", "7174", "-C", "3", "-V").Wait(ctx))
		netnstest.Must(t, server.Wait(ctx))
		if out := server.Output(); !strings.Contains(out, "rdma-ping-2") {
			t.Errorf("the server says:\n%s", out)
		}
	})
}

// The first example of the manual is a whole test file for somebody else's module.
func TestRxetestManualWorksInAnotherModule(t *testing.T) {
	root, err := filepath.Abs("../..")
	netnstest.Must(t, err)
	read := func(name string) string {
		text, err := os.ReadFile(filepath.Join(root, name))
		netnstest.Must(t, err)
		return string(text)
	}
	example := regexp.MustCompile("(?s)```go\n(.*?)```").FindStringSubmatch(read("docs/testing.md"))[1]
	if lines := strings.Count(example, "\n"); lines >= 40 {
		t.Errorf("the example has %d lines", lines)
	}
	// The sandbox has no network, so the module starts with the versions that are at hand.
	_, requirements, _ := strings.Cut(read("go.mod"), "\n")
	dir := t.TempDir()
	for name, text := range map[string]string{
		"store_test.go": example, "go.sum": read("go.sum"),
		"go.mod": "module example.com/store\n" + requirements +
			"\nrequire github.com/gorxe/gorxe v0.0.0\nreplace github.com/gorxe/gorxe => " + root + "\n",
	} {
		netnstest.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	goTool := func(goos string, args ...string) string {
		cmd := exec.CommandContext(t.Context(), netnstest.Tool(t, "go"), args...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOOS="+goos, "GOPROXY=off", "GOWORK=off")
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("go %v for %s: %v\n%s", args, goos, err, out)
		}
		return string(out)
	}
	if out := goTool("linux", "test", "-v"); !strings.Contains(out, "--- PASS: Test") {
		t.Errorf("no test has run:\n%s", out)
	}
	for _, goos := range []string{"linux", "darwin", "windows"} {
		if heavy := regexp.MustCompile(`.*(cobra|prometheus|progressbar|goleak).*`).FindString(goTool(goos, "list", "-deps", "-test")); heavy != "" {
			t.Errorf("on %s the example imports %s", goos, heavy)
		}
	}
}
