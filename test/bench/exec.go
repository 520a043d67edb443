//go:build linux

package main

import (
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"time"

	"github.com/gorxe/gorxe/test/testbed"
)

// execCases measure perftest, unmodified, under gorxe exec.
func execCases() []benchCase {
	var all []benchCase
	for _, c := range []struct {
		name  string
		size  int
		iters int
		goal  float64
	}{{"64 bytes", 64, 2e6, 1.3}, {"4 KiB", 4 << 10, 5e5, 1.5}, {"1 MiB", 1 << 20, 4e3, 1}} {
		all = append(all, benchCase{
			name: "`ib_write_bw` on a private device, " + c.name, unit: gbit, network: network{bare: true, loopback: true},
			subject: writeBW(c.size, c.iters, (*bed).privately), goal: c.goal, against: "TCP on loopback",
			baseline: func(t *bed) (sample, error) { return t.iperf("-l", strconv.Itoa(c.size)) },
		})
	}
	return append(all,
		benchCase{
			name: "`ib_send_lat` on a private device", unit: "µs", network: network{bare: true, loopback: true},
			subject: sendLat, baseline: scaled(helperPair("pingpong"), 0.5), against: "TCP on loopback", goal: 3, atMost: true,
		},
		benchCase{
			name: "`ib_write_bw` at 1 MiB under `gorxe exec -i`", unit: gbit, network: network{bare: true},
			subject: writeBW(1<<20, 3e3, (*bed).onTheWire), baseline: standalonePerf, against: "`gorxe perf`", goal: 0.7,
		},
	)
}

// perftestFlags skip the check of the CPU's frequency, and choose the IPv4 GID.
var perftestFlags = []string{"-F", "-x", "1"}

// onTheWire runs a perftest program on both hosts, and returns the client.
func (t *bed) onTheWire(program ...string) (*testbed.Process, error) {
	args := slices.Concat([]string{"exec", "-i", t.A.Link, "--"}, program, perftestFlags)
	client, _, err := t.clientAndServer(t.Gorxe(t.B, args...), func() *exec.Cmd { return t.Gorxe(t.A, append(args, t.server())...) })
	return client, err
}

// privately runs the server and the client of a perftest program on one private device.
func (t *bed) privately(program ...string) (*testbed.Process, error) {
	const pair = `"$@" >/dev/null & for try in 1 2 3 4 5; do sleep 0.2; "$@" 127.0.0.1 && exit; done; kill $!; exit 1`
	return testbed.Run(t.A, t.Gorxe(t.A, slices.Concat([]string{"exec", "--", "sh", "-c", pair, "sh"}, program, perftestFlags)...))
}

// writeBW measures ib_write_bw, with perSecond iterations for each second of a run.
func writeBW(size, perSecond int, run func(*bed, ...string) (*testbed.Process, error)) func(*bed) (sample, error) {
	return func(t *bed) (sample, error) {
		bytes, iterations := strconv.Itoa(size), fmt.Sprint(int64(t.time)*int64(perSecond)/int64(time.Second))
		client, err := run(t, "ib_write_bw", "-s", bytes, "-n", iterations, "--report_gbits", "--noPeak")
		if err != nil {
			return sample{}, err
		}
		// The result's line has the size, the iterations, the peak and the average.
		rate, err := numberNear(client, iterations, 2)
		return sample{value: rate}, err
	}
}

func sendLat(t *bed) (sample, error) {
	const iterations = "20000"
	client, err := t.privately("ib_send_lat", "-n", iterations)
	if err != nil {
		return sample{}, err
	}
	// The iterations are followed by the least, the greatest and the typical latency.
	latency, err := numberNear(client, iterations, 3)
	return sample{value: latency}, err
}
