//go:build interop && linux

package interop

import (
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

// startDaemon runs gorxe daemon in the host namespace until the test ends.
func startDaemon(t *testing.T, r *rig.Rig, flags string) *rig.Proc {
	t.Helper()
	daemon := r.Host.Start(t, "exec %s daemon -i %s %s", rig.Gorxe(t), rig.Interface, flags)
	daemon.WaitFor(t, "msg=ready")
	return daemon
}

func TestTsharkReadsDaemonCaptures(t *testing.T) {
	tshark := netnstest.Tool(t, "tshark")
	r := rig.Shared(t)
	dir := rig.Dir(t)
	file, live := filepath.Join(dir, "daemon.pcap"), filepath.Join(dir, "live.pcap")
	daemon := startDaemon(t, r, "--pcap "+file)
	capture := r.Host.Start(t, "exec %s capture -w - >%s", rig.Gorxe(t), live)
	capture.WaitFor(t, "capturing")

	r.Guest.Run(t, "rping -c -V -a %v -C 1 -S 64; rping -c -V -a %v -C 1 -S 3000", rig.HostIPv4, rig.HostIPv6)
	rig.Eventually(t, "both clients are done", func() bool { return strings.Count(daemon.Output(), "ping client done") == 2 })
	for _, p := range []*rig.Proc{capture, daemon} {
		p.Signal(syscall.SIGTERM)
		p.Succeed(t)
	}

	for _, path := range []string{file, live} {
		distinct := func(filter, field string) string {
			values := strings.Fields(r.Host.Run(t, "%s -r %s -Y '%s' -T fields -e %s", tshark, path, filter, field))
			slices.Sort(values)
			return strings.Join(slices.Compact(values), " ")
		}
		// SEND only; WRITE first, middle, last and only; READ and its four
		// responses; ACK; UD SEND only.
		if got, want := distinct("infiniband", "infiniband.bth.opcode"), "10 100 12 13 14 15 16 17 4 6 7 8"; got != want {
			t.Errorf("%s has the opcodes %s, want %s", path, got, want)
		}
		// REQ, REP, RTU, DREQ and DREP.
		if got, want := distinct("infiniband.mad", "infiniband.mad.attributeid"), "0x0010 0x0013 0x0014 0x0015 0x0016"; got != want {
			t.Errorf("%s has the CM messages %s, want %s", path, got, want)
		}
		if got := distinct("!infiniband || _ws.malformed", "frame.number"); got != "" {
			t.Errorf("tshark cannot read frames %s of %s", got, path)
		}
	}
}

func TestSIGTERMDisconnectsKernelPeer(t *testing.T) {
	r := rig.Shared(t)
	daemon := startDaemon(t, r, "")
	client := r.Guest.Start(t, "rping -c -a %v", rig.HostIPv4)
	r.Host.Until(t, "%s conns | grep 'ESTABLISHED.*%v'", rig.Gorxe(t), rig.GuestIPv4)
	daemon.Signal(syscall.SIGTERM)
	daemon.Succeed(t)
	client.WaitFor(t, "DISCONNECT EVENT")
}

func TestPingInDaemonAgainstKernelRping(t *testing.T) {
	r := rig.Shared(t)
	startDaemon(t, r, "--no-responders")
	server := r.Guest.Start(t, "rping -s -a %v -p 7302 -S 2000", rig.GuestIPv6)
	r.WaitListening(t, 7302)
	if out := r.Host.Run(t, "%s ping -c 3 -s 2000 --timeout 60s '[%v]:7302'", rig.Gorxe(t), rig.GuestIPv6); !strings.Contains(out, "3 verified") {
		t.Errorf("ping printed:\n%s", out)
	}
	server.WaitFor(t, "DISCONNECT EVENT")
}
