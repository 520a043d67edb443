//go:build interop && linux

package interop

import (
	"slices"
	"testing"
	"time"

	"github.com/gorxe/gorxe/test/rig"
)

// BenchmarkExecOverhead times work that never opens a device: plainly, and under gorxe
// exec in both modes, its start and exit included. An iteration runs all three, and
// the next begins with another. The ratios are taken within an iteration.
func BenchmarkExecOverhead(b *testing.B) {
	const goal = 1.1
	ways := []struct{ name, prefix string }{
		{"plain", ""},
		{"namespace", "gorxe exec --mode namespace -- "},
		{"redirect", "gorxe exec --mode redirect -- "},
	}
	// Both are heavy on processes and files, which is where a filter could cost.
	for _, work := range []struct{ name, script, want string }{
		{"c", `"$1/configure" -q --disable-nls --disable-doc --disable-shared CFLAGS=-O0
			make -s -j2; src/xz/xz --version`, "XZ Utils"},
		{"python", `PYTHONPATH=$1 /usr/bin/python3 -m test test_fileio test_glob test_json test_mmap test_pathlib test_popen \
			test_py_compile test_shutil test_tempfile test_zipimport`, "Tests result: SUCCESS"},
	} {
		b.Run(work.name, func(b *testing.B) {
			h, source := newExecHost(b, "make", "/usr/bin/python3"), rig.Workload(b, work.name)
			h.write(b, "work", "#!/bin/sh -e\n"+work.script+"\n")
			measure := func(prefix string) float64 {
				h.run(b, "rm -rf scratch; mkdir scratch")
				start := time.Now()
				h.run(b, "cd scratch; "+prefix+"work "+source, work.want)
				return time.Since(start).Seconds()
			}
			measure("") // fills the caches
			var plain []float64
			ratios := make([][]float64, len(ways))
			for b.Loop() {
				seconds := make([]float64, len(ways))
				for i := range ways {
					way := (i + len(plain)) % len(ways)
					seconds[way] = measure(ways[way].prefix)
				}
				plain = append(plain, seconds[0])
				for i := range ways {
					ratios[i] = append(ratios[i], seconds[i]/seconds[0])
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(plain), "plain-s")
			for i := 1; i < len(ways); i++ {
				b.ReportMetric(median(ratios[i]), "x-"+ways[i].name)
				b.Logf("%s: %.2f (%.2f–%.2f) times as long; the goal is at most %v",
					ways[i].name, median(ratios[i]), slices.Min(ratios[i]), slices.Max(ratios[i]), goal)
			}
		})
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
