//go:build interop && linux

package interop

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/lab/labtest"
	"github.com/gorxe/gorxe/test/rig"
)

// pyverbsOutcomes reads the output of exec_pyverbs.py.
func pyverbsOutcomes(output string) (outcomes map[string]string, passed int) {
	outcomes = map[string]string{}
	for line := range strings.Lines(output) {
		if fields := strings.SplitN(strings.TrimSpace(line), " ", 3); len(fields) == 3 && fields[0] == "RESULT" {
			if outcomes[fields[1]] = fields[2]; fields[2] == "pass" {
				passed++
			}
		}
	}
	return outcomes, passed
}

func TestExecPyverbs(t *testing.T) {
	const least = 97
	const needsIoctl = "test_shared_pd.SharedPDTestCase.test_imported_rc_ex_rdma_write"
	if _, err := os.Stat("/usr/share/doc/rdma-core/tests/base.py.gz"); err != nil {
		labtest.Skip(t, "the pyverbs tests of the package rdma-core are not installed")
	}
	script, err := filepath.Abs("testdata/exec_pyverbs.py")
	labtest.Must(t, err)
	reference := rig.Shared(t).Guest.Start(t, "/usr/bin/python3 %s %s", script, rig.Interface)
	ours, passed := pyverbsOutcomes(newExecHost(t).run(t, "gorxe exec -- /usr/bin/python3 "+script))
	kernel, kernelPassed := pyverbsOutcomes(reference.Succeed(t))

	t.Logf("of %d tests gorxe passes %d, and the kernel %d", len(ours), passed, kernelPassed)
	if passed < least || kernelPassed < least-10 {
		t.Errorf("too few passed")
	}
	for name, outcome := range ours {
		if name != needsIoctl && outcome != "pass" && (kernel[name] == "pass" || strings.HasPrefix(outcome, "fail")) {
			t.Errorf("%s: %s; on the kernel, %s", name, outcome, kernel[name])
		}
	}
}

// BenchmarkExecLatency compares the typical latency of two spinning programs
// with that of TCP on loopback. Each iteration measures both.
func BenchmarkExecLatency(b *testing.B) {
	h, tcpLat := newExecHost(b, "ib_send_lat"), rig.CompileC(b, "testdata/exec_tcp_lat.c")
	measure := func(script string) float64 {
		value, err := strconv.ParseFloat(strings.TrimSpace(h.run(b, script)), 64)
		labtest.Must(b, err)
		return value
	}
	const sendLat = "ib_send_lat -F -x 1"
	var rdma, tcp []float64
	for b.Loop() {
		tcp = append(tcp, measure(tcpLat))
		rdma = append(rdma, measure(underExec("", "pair '"+sendLat+" >/dev/null' '"+sendLat+" 127.0.0.1'")+" | awk '$1 == 2 { print $5 }'"))
	}
	median := func(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(rdma), "ib_send_lat-µs")
	b.ReportMetric(median(tcp), "tcp-µs")
	b.ReportMetric(median(rdma)/median(tcp), "x-tcp")
}
