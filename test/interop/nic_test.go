//go:build interop && linux

package interop

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/gorxe/gorxe/internal/tool/perf"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/test/nic"
	"github.com/gorxe/gorxe/test/rig"
)

// refusals counts the log lines that say that a peer gets single frames.
type refusals struct{ atomic.Int32 }

func (n *refusals) Write(line []byte) (int, error) {
	n.Add(int32(strings.Count(string(line), "tx-udp-segmentation off")))
	return len(line), nil
}

// The kernel checks each ICRC, and so takes only the first packet of a frame from a NIC that repeats the ID.
func TestOffloadIsUsedUnlessItNumbersWrongly(t *testing.T) {
	r := rig.Shared(t)
	for _, wrong := range []bool{false, true} {
		for _, op := range []rxe.Op{rxe.OpWrite, rxe.OpRead} {
			t.Run(fmt.Sprintf("%v/wrong=%t", op, wrong), func(t *testing.T) {
				var refused refusals
				socket, err := link.Open(rig.Interface, link.Config{Namespace: r.Net.Path()})
				orFatal(t, err)
				l := map[bool]link.Link{false: socket, true: nic.New(socket, nic.RepeatsID)}[wrong]
				dev, err := rxe.New(l, rxe.Config{Logger: slog.New(slog.NewTextHandler(&refused, nil))})
				orFatal(t, err)
				x := exchangeWith(t, r, gorxeEndOn(t, dev))
				if op == rxe.OpRead { // so that gorxe sends the data
					x.req, x.resp = x.resp, x.req
					x.timeout = 16
				}
				segments := r.CountSegments(t)
				x.connect(rxe.RC, false)
				const messages, size = 6, 64 << 10
				for range messages {
					x.transfer(op, size)
				}
				if packed := segments.Dropped(t); wrong != (refused.Load() == 1) || !wrong && packed == 0 {
					t.Errorf("%d packets left in super-frames, and the peer was refused %d times", packed, refused.Load())
				}
			})
		}
	}
}

// gorxe runs in the guest, in a namespace for each NIC. Their frames cross the wire to
// each other, and to kernel rxe on the guest's own interface.
func TestOnNICs(t *testing.T) {
	nics := []string{"virtio-net-pci", "e1000e"}
	r, gorxe := rig.Boot(t, rig.Config{NICs: nics}), rig.Gorxe(t)
	in := func(n int) string { return fmt.Sprintf("ip netns exec nic%d", n) }
	address := func(n int) string { return fmt.Sprintf("192.0.2.1%d", n) }
	for n := 1; n <= len(nics); n++ {
		r.Guest.Run(t, `ip netns add nic%d; ip link set nic%[1]d netns nic%[1]d
			ip -n nic%[1]d addr add %s/24 dev nic%[1]d; ip -n nic%[1]d link set nic%[1]d up`, n, address(n))
		r.Guest.Until(t, "ip -n nic%d link show nic%[1]d | grep 'state UP'", n)
		r.Guest.Start(t, "GORXE_SOCKET=/run/nic%d exec %s %s daemon -i nic%[1]d", n, in(n), gorxe).WaitFor(t, "msg=ready")
	}
	gorxeOn := func(n int) string { return fmt.Sprintf("GORXE_SOCKET=/run/nic%d %s %s", n, in(n), gorxe) }
	// The IP stack counts a frame once, however many packets GRO has joined in it.
	arrived := func(n int) (packets, frames int) {
		out := r.Guest.Run(t, `%s sh -c "cat /sys/class/net/nic%d/statistics/rx_packets; grep -m2 ^Ip: /proc/net/snmp | tail -1 | cut -d' ' -f4"`, in(n), n)
		_, err := fmt.Sscan(out, &packets, &frames)
		orFatal(t, err)
		return packets, frames
	}
	for i, model := range nics {
		n, other := i+1, len(nics)-i
		t.Run(model, func(t *testing.T) {
			const pings, size = 4, 60000
			r.Guest.Run(t, "%s ethtool -k nic%d | grep -q '^tx-checksumming: on'", in(n), n)
			segments := r.CountSegments(t)
			out := r.Guest.Run(t, "rping -c -V -v -a %s -C %d -S %d | cut -c -40", address(n), pings, size)
			if got := strings.Count(out, "ping data: rdma-ping-"); got != pings {
				t.Errorf("rping verified %d pings, want %d:\n%s", got, pings, out)
			}
			r.Guest.Start(t, "rping -s -V -a %v -p 720%d -S %d", rig.GuestIPv4, n, size)
			r.WaitListening(t, 7200+n)
			r.Guest.Run(t, "%s ping -c %d -s %d -p 720%d --interval 0 --timeout 60s %v", gorxeOn(n), pings, size, n, rig.GuestIPv4)
			if segments.Dropped(t) == 0 {
				t.Error("no packet reached the kernel from a super-frame")
			}

			// A slow guest keeps the window small, and so the runs short.
			const enough = 50
			packetsBefore, framesBefore := arrived(n)
			for joined, tries := 0, 0; joined < enough; tries++ {
				if tries == 10 {
					t.Fatalf("GRO joined only %d packets to others", joined)
				}
				var result perf.Result
				out = r.Guest.Run(t, "%s perf write --verify --json -s 256KiB --duration 300ms --timeout 60s %s", gorxeOn(other), address(n))
				if orFatal(t, json.Unmarshal([]byte(out), &result)); !result.Verified {
					t.Errorf("the data was not verified: %s", out)
				}
				packets, frames := arrived(n)
				joined = packets - packetsBefore - (frames - framesBefore)
			}
			if out := r.Guest.Run(t, "%s stats --json", gorxeOn(n)); !regexp.MustCompile(`"bad_icrc"[^}]*"count":0}`).MatchString(out) {
				t.Errorf("packets with a bad ICRC arrived: %s", out)
			}
		})
	}
}
