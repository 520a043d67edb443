//go:build interop && linux

package interop

import (
	"encoding/json"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/test/rig"
)

// The queues of 2,048 QPs take over 100 MiB of the heap, which Go alone keeps for minutes.
func TestIdleDaemonGivesItsHeapBack(t *testing.T) {
	w := newWard(t, false, 1500, 1500)
	w.daemon(w.a)
	var status daemon.Status
	out, _ := w.run(w.a.Namespace, rig.Gorxe(t), "status", "--json")
	orFatal(t, json.Unmarshal([]byte(out), &status))
	resident := func() (mebibytes int) {
		statm, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", status.PID))
		orFatal(t, err)
		var size, pages int
		_, err = fmt.Sscan(string(statm), &size, &pages)
		orFatal(t, err)
		return pages * os.Getpagesize() >> 20
	}
	limit := resident() + 32
	if _, status := w.run(w.a.Namespace, rig.Gorxe(t), "perf", "write", "-s", "64", "--qps", "2048", "--duration", "1ms", "--timeout", "60s", "192.0.2.1"); status != 0 {
		t.Fatalf("perf ended with status %d", status)
	}
	for deadline := time.Now().Add(time.Minute); resident() > limit; time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the idle daemon has %d MiB, want at most %d", resident(), limit)
		}
	}
}
