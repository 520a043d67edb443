//go:build interop && linux

package interop

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/internal/tool/perf"
	"github.com/gorxe/gorxe/test/rig"
)

// BenchmarkBetweenGuests compares gorxe perf with kernel rxe's ib_write_bw between
// the same two emulated guests, in turns, and reports the medians in Mbit/s.
func BenchmarkBetweenGuests(b *testing.B) {
	const rounds, size = 3, 64 << 10
	server, client, gorxe := rig.Boot(b, rig.Config{}), rig.Boot(b, rig.Config{}), rig.Gorxe(b)
	// The client's guest takes the place of the server's host, on the far side of its loss rules.
	server.Host.Run(b, "ip link set eth0 down")
	client.Host.Run(b, "ip link set eth0 down")
	client.Wire.Run(b, "ip link add guests type veth peer name guests netns %s; ip link set guests master br1 up",
		strings.TrimSpace(server.Wire.Run(b, "echo $PPID")))
	server.Wire.Run(b, "ip link set guests master br0 up")
	client.Guest.Run(b, "ip link set eth0 address 02:00:00:00:00:03; ip addr flush dev eth0; ip addr add 192.0.2.3/24 dev eth0")
	both := func(script string) {
		server.Guest.Run(b, "%s", script)
		client.Guest.Run(b, "%s", script)
	}
	both("rdma link del rxe0")

	kernel := func() float64 {
		both("rdma link add rxe0 type rxe netdev eth0")
		defer both("rdma link del rxe0")
		command := fmt.Sprintf("ib_write_bw -F -x 1 -s %d -n 200 -t 16 --report_gbits", size)
		listener := server.Guest.Start(b, "%s", command)
		server.Guest.Until(b, "ss -ltn | grep -q 18515")
		words := strings.Fields(client.Guest.Run(b, "%s %v", command, rig.GuestIPv4))
		listener.Succeed(b)
		// The last column, millions of messages a second, has the most digits.
		rate, err := strconv.ParseFloat(words[slices.Index(words, strconv.Itoa(size))+4], 64)
		if err != nil {
			b.Fatal(err)
		}
		return rate * size * 8
	}
	ours := func() float64 {
		listener := server.Guest.Start(b, "exec %s perf --listen -i eth0", gorxe)
		defer listener.Wait(b)
		defer listener.Signal(syscall.SIGINT)
		listener.WaitFor(b, "listening")
		var r perf.Result
		out := client.Guest.Run(b, "%s perf write --json --timeout 30s -s %d %v", gorxe, size, rig.GuestIPv4)
		if err := json.Unmarshal([]byte(out), &r); err != nil {
			b.Fatal(err)
		}
		return r.GbitPerS * 1e3
	}
	for _, loss := range []float64{0, 1} {
		if loss > 0 {
			server.Lose(b, loss)
		}
		var k, g []float64
		for range rounds {
			k, g = append(k, kernel()), append(g, ours())
		}
		slices.Sort(k)
		slices.Sort(g)
		b.Logf("%g%% loss: kernel rxe %.1f, gorxe %.1f Mbit/s", loss, k, g)
		b.ReportMetric(g[rounds/2]/k[rounds/2], fmt.Sprintf("gorxe/kernel-at-%g%%-loss", loss))
	}
}
