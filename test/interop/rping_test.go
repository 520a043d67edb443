//go:build interop && linux

package interop

import (
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

// eachRping runs f for both IP versions and three sizes: in one packet, one byte
// over the path MTU, and in many packets. Then it does so again with loss.
func eachRping(t *testing.T, r *rig.Rig, f func(t *testing.T, host, guest netip.Addr, size, count int)) {
	matrix := func(t *testing.T) {
		for _, ends := range [][2]netip.Addr{{rig.HostIPv4, rig.GuestIPv4}, {rig.HostIPv6, rig.GuestIPv6}} {
			for _, load := range [][2]int{{64, 10}, {1025, 10}, {60000, 4}} {
				t.Run(fmt.Sprintf("%v/%d", ends[0], load[0]), func(t *testing.T) { f(t, ends[0], ends[1], load[0], load[1]) })
			}
		}
	}
	t.Run("clean", matrix)
	t.Run("lossy", func(t *testing.T) {
		loss := r.Lose(t, 2)
		matrix(t)
		if loss.Dropped(t) == 0 {
			t.Error("no packet was lost")
		}
	})
}

func TestKernelRpingAgainstDaemon(t *testing.T) {
	r := rig.Shared(t)
	startDaemon(t, r, "")
	eachRping(t, r, func(t *testing.T, host, _ netip.Addr, size, count int) {
		// rping's exit status does not show every failure, but it prints each
		// ping only after comparing it.
		out := r.Guest.Run(t, "rping -c -V -v -a %v -C %d -S %d | cut -c -40", host, count, size)
		if got := strings.Count(out, "ping data: rdma-ping-"); got != count {
			t.Errorf("rping verified %d pings, want %d:\n%s", got, count, out)
		}
	})
}

func TestPingAgainstKernelRping(t *testing.T) {
	r := rig.Shared(t)
	port := 7200
	eachRping(t, r, func(t *testing.T, _, guest netip.Addr, size, count int) {
		port++
		server := r.Guest.Start(t, "stdbuf -oL rping -s -V -v -a %v -p %d -S %d | stdbuf -oL cut -c -40", guest, port, size)
		r.WaitListening(t, port)
		// Each lost CM message costs over 4 s.
		out := r.Host.Run(t, "%s ping -c %d -s %d -p %d --interval 0 --timeout 60s %v", rig.Gorxe(t), count, size, port, guest)
		if want := fmt.Sprintf("%d pings sent, %[1]d verified", count); !strings.Contains(out, want) {
			t.Errorf("want %q in:\n%s", want, out)
		}
		server.WaitFor(t, fmt.Sprintf("server ping data: gorxe-ping-%d: ", count))
	})
}

func TestPingExplainsKernelRefusals(t *testing.T) {
	r := rig.Shared(t)
	fails := func(flags, want string) {
		t.Helper()
		p := r.Host.Start(t, "%s ping -c 1 %s %v", rig.Gorxe(t), flags, rig.GuestIPv4)
		if status := p.Wait(t); status != 1 || !strings.Contains(p.Output(), want) {
			t.Errorf("status %d, want 1 and %q", status, want)
		}
	}
	fails("-p 7300 --timeout 60s", "nothing listens on that port")
	r.Guest.Start(t, "rping -s -a %v -p 7301", rig.GuestIPv4)
	r.WaitListening(t, 7301)
	fails("-p 7301 -s 4096", "`rping -s` needs -S 4096")
}

func TestKernelRpingAgainstPingListen(t *testing.T) {
	r := rig.Shared(t)
	listener := r.Host.Start(t, "exec %s ping --listen", rig.Gorxe(t))
	listener.WaitFor(t, "listening on port 7174")
	r.Guest.Run(t, "for i in 1 2 3 4; do rping -c -V -a %v -C 5 -S 65535 & done; wait", rig.HostIPv4)
	rig.Eventually(t, "all clients are done", func() bool { return strings.Count(listener.Stdout(), "disconnected after 5 pings") == 4 })
	listener.Signal(syscall.SIGINT)
	if out := listener.Succeed(t); !strings.Contains(out, "answered 20 pings from 4 clients") {
		t.Errorf("wrong summary:\n%s", out)
	}
}
