//go:build interop && linux

package interop

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

// BenchmarkExecLatency compares the typical latency of two spinning programs
// with that of TCP on loopback. Each iteration measures both.
func BenchmarkExecLatency(b *testing.B) {
	h, tcpLat := newExecHost(b, "ib_send_lat"), rig.CompileC(b, "testdata/exec_tcp_lat.c")
	measure := func(script string) float64 {
		value, err := strconv.ParseFloat(strings.TrimSpace(h.run(b, script)), 64)
		netnstest.Must(b, err)
		return value
	}
	const sendLat = "ib_send_lat -F -x 1"
	var rdma, tcp []float64
	for b.Loop() {
		tcp = append(tcp, measure(tcpLat))
		rdma = append(rdma, measure(underExec("", "pair '"+sendLat+" >/dev/null' '"+sendLat+" 127.0.0.1'")+" | awk '$1 == 2 { print $5 }'"))
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(rdma), "ib_send_lat-µs")
	b.ReportMetric(median(tcp), "tcp-µs")
	b.ReportMetric(median(rdma)/median(tcp), "x-tcp")
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
