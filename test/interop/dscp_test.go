//go:build interop && linux

package interop

import (
	"fmt"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

// markings returns tshark's view of a capture: each DSCP with a sender and the kind
// of packet that bore it, as in "10 192.0.2.1 cm".
func markings(t *testing.T, pcap string) []string {
	// The capture is still being written, so its end may be cut.
	out, _ := exec.Command(netnstest.Tool(t, "tshark"), "-r", pcap, "-Y", "(infiniband && !icmp && !icmpv6) || icmp.type == 8 || icmpv6.type == 128", "-T", "fields",
		"-e", "ip.dsfield.dscp", "-e", "ipv6.tclass.dscp", "-e", "ip.src", "-e", "ipv6.src", "-e", "infiniband.bth.destqp").Output()
	var all []string
	for line := range strings.Lines(string(out)) {
		f, kind := strings.Fields(line), "ping"
		if len(f) > 2 && f[2] == "0x000001" {
			kind = "cm"
		} else if len(f) > 2 {
			kind = "data"
		}
		all = append(all, fmt.Sprint(f[0], " ", f[1], " ", kind))
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// wantMarkings waits until the capture has all of want, and expects no other.
func wantMarkings(t *testing.T, pcap string, want ...[]string) {
	t.Helper()
	all := slices.Concat(want...)
	slices.Sort(all)
	var got []string
	for deadline := time.Now().Add(time.Minute); len(got) < len(all) && time.Now().Before(deadline); {
		got = markings(t, pcap)
	}
	if !slices.Equal(got, all) {
		t.Errorf("tshark finds\n%q, want\n%q", got, all)
	}
}

func marked(dscp int, kinds string, senders ...netip.Addr) (all []string) {
	for kind := range strings.FieldsSeq(kinds) {
		for _, sender := range senders {
			all = append(all, fmt.Sprint(dscp, " ", sender, " ", kind))
		}
	}
	return all
}

func TestDSCPAgainstKernel(t *testing.T) {
	r := rig.Shared(t)
	gorxe, pcap := rig.Gorxe(t), filepath.Join(rig.Dir(t), "dscp.pcap")
	r.Wire.Start(t, "exec %s -i cut0 -s 400 -w - >%s", netnstest.Tool(t, "dumpcap"), pcap).WaitFor(t, "File: ")
	ping := func(dscp int, guest netip.Addr) {
		port := 7400 + dscp
		server := r.Guest.Start(t, "rping -s -a %v -p %d -S 3000", guest, port)
		r.WaitListening(t, port)
		r.Host.Run(t, "%s ping --dscp %d -c 1 -s 3000 -p %d --timeout 60s %v", gorxe, dscp, port, guest)
		server.Wait(t)
	}
	ping(10, rig.GuestIPv4)
	startDaemon(t, r, "")
	ping(63, rig.GuestIPv6)
	r.Host.Run(t, "! %s probe nvmeof --dscp 12 --timeout 60s %v", gorxe, rig.GuestIPv4)
	listener := r.Host.Start(t, "exec %s ping --listen --dscp 13", gorxe)
	listener.WaitFor(t, "listening")
	r.Guest.Run(t, "rping -c -C 1 -a %v", rig.HostIPv4)
	// Linux does not mark the reject for a port without a listener.
	wantMarkings(t, pcap,
		marked(10, "cm data", rig.HostIPv4, rig.GuestIPv4), marked(63, "cm data", rig.HostIPv6, rig.GuestIPv6),
		marked(12, "cm", rig.HostIPv4), marked(13, "cm data", rig.HostIPv4), marked(0, "cm data", rig.GuestIPv4))
}

func TestDSCPBetweenDaemons(t *testing.T) {
	w := newWard(t, true, 1500, 1500)
	w.daemon(w.a)
	w.daemon(w.b)
	pcap := filepath.Join(t.TempDir(), "dscp.pcap")
	capture := exec.CommandContext(t.Context(), "sh", "-c", `exec "$0" -i to-a -s 400 -w - >"$1"`, netnstest.Tool(t, "dumpcap"), pcap)
	orFatal(t, w.between.Start(capture))
	t.Cleanup(func() { capture.Wait() })
	gorxe := func(args string) {
		if out, status := w.run(w.a.Namespace, append([]string{rig.Gorxe(t)}, strings.Fields(args)...)...); status != 0 {
			t.Fatalf("%s: status %d\n%s", args, status, out)
		}
	}
	a4, b4, a6, b6 := w.a.IPv4.Addr(), w.b.IPv4.Addr(), w.a.IPv6.Addr(), w.b.IPv6.Addr()
	want := [][]string{marked(1, "cm data", a4, b4)}
	rig.Eventually(t, "the capture has begun", func() bool {
		gorxe(fmt.Sprint("ping -c 1 --timeout 60s --dscp 1 ", b4))
		return len(markings(t, pcap)) == len(want[0])
	})
	for i, ends := range [][]netip.Addr{{a4, b4}, {a6, b6}} {
		gorxe(fmt.Sprintf("perf read -s 8k --duration 1ms --timeout 60s --dscp %d %v", 20+i, ends[1]))
		gorxe(fmt.Sprintf("doctor --dscp %d %v", 30+i, ends[1]))
		want = append(want, marked(20+i, "cm data", ends...), marked(30+i, "cm", ends...), marked(30+i, "ping", ends[0]))
	}
	wantMarkings(t, pcap, want...)
}
