//go:build interop && linux

package interop

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

// guestHealth prints the counts of RDMA objects, and where each blocked task sleeps.
const guestHealth = `
rdma res
for stat in $(grep -ls ') D ' /proc/[0-9]*/stat); do echo "blocked in $(cat ${stat%/*}/wchan)"; done 2>/dev/null
`

// bootTargets boots Linux 7.3 with its targets. It returns the start of a command that
// explores them, whose health command runs first in the guest, and then guestHealth.
func bootTargets(t *testing.T, first string) (r *rig.Rig, explore string) {
	t.Helper()
	r = rig.Boot(t, rig.Config{Kernel: rig.Linux73})
	health := filepath.Join(rig.Dir(t), "health")
	orFatal(t, os.WriteFile(health, []byte(first+guestHealth), 0o644))
	r.Guest.Run(t, "%s", kernelTargets)
	r.Guest.Start(t, "cp %s /run; exec busybox nc -ll -p 7000 -e busybox sh /run/health", health)
	r.Guest.Until(t, "ss -Hltn | grep :7000")
	return r, fmt.Sprintf("PATH=%s:$PATH; exec gorxe explore -i %s --health 'busybox nc %v 7000' ", filepath.Dir(rig.Gorxe(t)), rig.Interface, rig.GuestIPv4)
}

func TestExploreKernel(t *testing.T) {
	r, explore := bootTargets(t, "")
	probe := fmt.Sprintf(" -- gorxe probe nvmeof --target %s %v", probeNQN, rig.GuestIPv4)
	// The first connection fills the pool of CQs, and explore would wait in vain for that to empty.
	r.Host.Run(t, "%s%s", rig.Gorxe(t), strings.TrimPrefix(probe, " -- gorxe"))

	if out := r.Host.Run(t, "%s--only drop:local:rtu:1%s", explore, probe); !strings.Contains(out, "1 case: 1 passed") {
		t.Errorf("a lost RTU:\n%s", out)
	}
	// No timer runs for a queue until its Connect command has come.
	p := r.Host.Start(t, "%s--timeout 15s --only crash:local:rc_send_only:1%s", explore, probe)
	if p.Wait(t) != 1 || !strings.Contains(p.Stdout(), "unhealthy: crash:local:rc_send_only:1: ") || !strings.Contains(p.Stdout(), " qp 2 ") {
		t.Errorf("%v: want a QP left in the kernel", p)
	}
}
