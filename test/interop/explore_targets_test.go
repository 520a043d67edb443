//go:build interop && long && linux

package interop

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/test/rig"
)

// closingSessions returns a script that disables a LIO port and enables it again.
func closingSessions(port string) string {
	return fmt.Sprintf("cd /sys/kernel/config/target/%s; echo 0 >enable; echo 1 >enable", port)
}

// TestKernelTargetsSurviveFaults searches each target of Linux 7.3, in a guest of its own.
// Only the bugs that docs/explore.md lists may show. With -artifacts, the reports are kept.
func TestKernelTargetsSurviveFaults(t *testing.T) {
	const leak = `.* unhealthy: [^;]* qp \+[12] [^;]*$` // and no task is blocked
	// Leaked connections fill the kernel's pool of CQs, which then grows at some later case.
	poolGrows := regexp.MustCompile(`unhealthy: [^;]* pd \+0 cq \+1 qp \+0 cm_id \+0 mr \+0 [^;]*$`)
	for _, k := range []struct {
		protocol, flags string
		// reset runs before the health command. Neither iSER nor SRP has a keep-alive,
		// so they keep a vanished initiator's session until they are told to close it.
		reset string
		// known has patterns for the cases that must go wrong, each as its name and its cause.
		known []string
		// warning is in the warnings that the kernel must log.
		warning string
	}{
		{protocol: "nvmeof", flags: "--target " + probeNQN, known: []string{`^crash:local:rc_send_only:` + leak}},
		{protocol: "iser", flags: "--timeout 30s --target " + probeIQN, reset: closingSessions("iscsi/iqn*/tpgt_1"), warning: "iscsit_release_cmd"},
		{protocol: "srp", flags: "--timeout 30s --target 000000fffe000002", reset: closingSessions("srpt/0x*/0x*")},
		{protocol: "rtrs", flags: "--timeout 30s --target /dev/ram0", known: []string{
			`^crash:local:(req:2|rc_send_only:1)` + leak, `^drop:peer:rc_write_.* failed: the command exited with status 1$`,
		}},
		{protocol: "rds", flags: "--timeout 1m"},
	} {
		t.Run(k.protocol, func(t *testing.T) {
			t.Parallel()
			r, explore := bootTargets(t, k.reset)
			if k.protocol == "rtrs" {
				startRTRS(t, r, rig.StoragePeers(t, "rtrs-"+rig.Linux73))
			}
			// To the peer a link that is down is a crash. NVMe-oF takes 75 s to end a session,
			// and the budget ends before the guest does.
			p := r.Host.Start(t, "%s--faults drop,duplicate,delay,crash --sample 0 --timeout 2m --budget 50m --json --report %q -- gorxe probe %s %s %v",
				explore, filepath.Join(t.ArtifactDir(), "cases.html"), k.protocol, k.flags, rig.GuestIPv4)
			for p.Running() {
				time.Sleep(time.Second)
			}
			orFatal(t, os.WriteFile(filepath.Join(t.ArtifactDir(), "kernel.log"), []byte(r.KernelLog()), 0o644))

			outcomes := map[string]int{}
			var wrong []string
			for line := range strings.Lines(p.Stdout()) {
				var c struct {
					Type, Name, Outcome, Cause string
					Omitted                    int
				}
				orFatal(t, json.Unmarshal([]byte(line), &c))
				if c.Omitted > 0 {
					t.Errorf("%d cases did not run", c.Omitted)
				}
				if c.Type != "case" {
					continue
				}
				if outcomes[c.Outcome]++; c.Outcome != "passed" && c.Outcome != "unreached" {
					wrong = append(wrong, c.Name+" "+c.Cause)
				}
			}
			if t.Log(outcomes, wrong); outcomes["passed"] < 40 {
				t.Error("fewer than 40 cases have passed")
			}
			for _, pattern := range k.known {
				before := len(wrong)
				if wrong = slices.DeleteFunc(wrong, regexp.MustCompile(pattern).MatchString); len(wrong) == before {
					t.Error("no case matches", pattern)
				}
			}
			for _, c := range slices.DeleteFunc(wrong, poolGrows.MatchString) {
				t.Error(c)
			}
			for _, line := range regexp.MustCompile(`(WARNING:|BUG:|INFO: task).*`).FindAllString(r.KernelLog(), -1) {
				if k.warning == "" || !strings.Contains(line, k.warning) {
					t.Error("the kernel has tripped:", line)
				}
			}
			if !strings.Contains(r.KernelLog(), k.warning) {
				t.Errorf("the kernel did not warn in %s", k.warning)
			}
		})
	}
}
