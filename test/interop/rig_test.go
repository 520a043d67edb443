//go:build interop && linux

package interop

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

// The other tests pass only if the rig reports failures and drops what it should.
func TestRig(t *testing.T) {
	r := rig.Shared(t)
	if release := r.Guest.Run(t, "uname -r"); !strings.HasPrefix(release, rig.Linux612+".") {
		t.Errorf("the guest runs %s", release)
	}
	if status := r.Guest.Start(t, "(exit 3); true").Wait(t); status != 3 {
		t.Errorf("status %d, want 3", status)
	}

	dir := rig.Dir(t)
	r.Host.Run(t, "echo -n hello >%s/in", dir)
	r.Guest.Run(t, "tr a-z A-Z <%s/in >%[1]s/out", dir)
	if b, err := os.ReadFile(filepath.Join(dir, "out")); string(b) != "HELLO" {
		t.Errorf("the guest wrote %q, %v", b, err)
	}

	server := r.Guest.Start(t, "rping -s -a %v", rig.GuestIPv4)
	r.WaitListening(t, 7174)
	server.Signal(syscall.SIGTERM)
	if status := server.Wait(t); status != 128+int(syscall.SIGTERM) {
		t.Errorf("status %d after SIGTERM", status)
	}

	r.SetCarrier(t, false)
	r.SetCarrier(t, true)
	rule := r.Lose(t, 100)
	r.Host.Run(t, "echo >/dev/udp/%v/4791; echo >/dev/udp/%[1]v/9", rig.GuestIPv4)
	r.Guest.Run(t, "echo >/dev/udp/%v/4791", rig.HostIPv6)
	rig.Eventually(t, "the rule has dropped a packet each way", func() bool { return rule.Dropped(t) == 2 })
}
