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

// BenchmarkBetweenGuests compares gorxe perf with perftest on Linux 7.3's rxe between
// the same two emulated guests, in turns, and reports the medians in Mbit/s. The goal
// without loss is twice the kernel's rate.
func BenchmarkBetweenGuests(b *testing.B) {
	const rounds = 3
	cfg := rig.Config{Kernel: rig.Linux73}
	server, client, gorxe := rig.Boot(b, cfg), rig.Boot(b, cfg), rig.Gorxe(b)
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

	kernel := func(b *testing.B, op string, size int) float64 {
		both("rdma link add rxe0 type rxe netdev eth0")
		defer both("rdma link del rxe0")
		command := fmt.Sprintf("ib_%s_bw -F -x 1 -s %d -n %d -t 16 --report_gbits", op, size, min(max(32<<20/size, 32), 4000))
		// The kernel's transfers sometimes stall for good. Such a run is not counted.
		var words []string
		for try := 0; !slices.Contains(words, strconv.Itoa(size)); try++ {
			if try == 3 {
				b.Fatalf("kernel rxe did not finish %s", command)
			}
			listener := server.Guest.Start(b, "timeout 40 %s || true", command)
			server.Guest.Until(b, "ss -ltn | grep -q 18515")
			words = strings.Fields(client.Guest.Run(b, "timeout 40 %s %v || true", command, rig.GuestIPv4))
			listener.Succeed(b)
		}
		// The last column, millions of messages a second, has the most digits.
		rate, err := strconv.ParseFloat(words[slices.Index(words, strconv.Itoa(size))+4], 64)
		if err != nil {
			b.Fatal(err)
		}
		return rate * float64(size) * 8
	}
	ours := func(b *testing.B, op string, size int) float64 {
		listener := server.Guest.Start(b, "exec %s perf --listen -i eth0", gorxe)
		defer listener.Wait(b)
		defer listener.Signal(syscall.SIGINT)
		listener.WaitFor(b, "listening")
		var r perf.Result
		out := client.Guest.Run(b, "%s perf %s --json --timeout 30s -s %d %v", gorxe, op, size, rig.GuestIPv4)
		if err := json.Unmarshal([]byte(out), &r); err != nil {
			b.Fatal(err)
		}
		return r.GbitPerS * 1e3
	}
	compare := func(op string, size int, loss float64) {
		b.Run(fmt.Sprintf("%s/%dKiB/%g%%-loss", op, size>>10, loss), func(b *testing.B) {
			if loss > 0 {
				server.Lose(b, loss)
			}
			var k, g, ratios []float64
			for i := range rounds {
				k, g = append(k, kernel(b, op, size)), append(g, ours(b, op, size))
				ratios = append(ratios, g[i]/k[i])
			}
			for unit, values := range map[string][]float64{"kernel-Mbit/s": k, "gorxe-Mbit/s": g, "gorxe/kernel": ratios} {
				slices.Sort(values)
				b.ReportMetric(values[rounds/2], unit)
			}
		})
	}
	for _, size := range []int{4 << 10, 1 << 20} {
		for _, op := range []string{"write", "read", "send"} {
			compare(op, size, 0)
		}
	}
	compare("write", 64<<10, 1)
}
