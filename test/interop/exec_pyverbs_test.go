//go:build interop && linux

package interop

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

var updatePyverbs = flag.Bool("update-pyverbs", false, "run the pyverbs tests on Linux 7.3 first, and rewrite its lists in testdata")

// pyverbsException expects EINVAL from a post to a QP that may not send. The doorbell
// is not intercepted, so the provider refuses that post itself, with ENOSPC.
const pyverbsException = "test_qpex.QpExTestCase.test_post_send_qp_state_bad_flow"

// pyverbsReadsSysfs runs cat on a file in /sys/class/infiniband, which redirect mode cannot serve.
const pyverbsReadsSysfs = "test_device.DeviceTest.test_get_pkey_index"

// pyverbsOutcomes maps the name of a test to "pass", "skip: REASON" or "fail: REASON".
type pyverbsOutcomes map[string]string

// parsePyverbs reads the output of exec_pyverbs.py. Of a test's several outcomes, a failure counts.
func parsePyverbs(output string) pyverbsOutcomes {
	outcomes := pyverbsOutcomes{}
	for line := range strings.Lines(output) {
		if _, result, ok := strings.Cut(strings.TrimSpace(line), "RESULT "); ok {
			if name, outcome, _ := strings.Cut(result, " "); !outcomes.is(name, "fail") {
				outcomes[name] = outcome
			}
		}
	}
	return outcomes
}

func (o pyverbsOutcomes) is(name, kind string) bool { return strings.HasPrefix(o[name], kind) }

func (o pyverbsOutcomes) String() string {
	count := map[string]int{}
	for _, outcome := range o {
		kind, _, _ := strings.Cut(outcome, ":")
		count[kind]++
	}
	return fmt.Sprintf("%d pass, %d skip and %d fail", count["pass"], count["skip"], count["fail"])
}

// recordKernelPyverbs runs the tests on kernel rxe, and writes their outcomes without the reasons.
func recordKernelPyverbs(t *testing.T, command, path string) {
	guest := rig.Boot(t, rig.Config{Kernel: rig.Linux73}).Guest
	outcomes := parsePyverbs(guest.Run(t, "%s --interface %s", command, rig.Interface))
	list := "# Written by `make pyverbs-lists`, on rxe in Linux " + guest.Run(t, "uname -r")
	for _, name := range slices.Sorted(maps.Keys(outcomes)) {
		kind, _, _ := strings.Cut(outcomes[name], ":")
		list += fmt.Sprintln("RESULT", name, kind)
	}
	netnstest.Must(t, os.WriteFile(path, []byte(list), 0o644))
}

// TestExecPyverbs runs rdma-core's tests that are not for mlx5, EFA or CUDA, and compares each
// outcome with the one that make pyverbs-lists has recorded on Linux 7.3. Those that skip need
// device memory, dma-buf, XRC, raw packet QPs, flow steering, tag matching, parent domains, huge
// pages, or a call that the provider does not pass on: ibv_rereg_mr, ibv_advise_mr or ibv_import_device.
func TestExecPyverbs(t *testing.T) {
	script, err := filepath.Abs("testdata/exec_pyverbs.py")
	netnstest.Must(t, err)
	for version, python := range map[string]func(t *testing.T) string{
		"44": func(t *testing.T) string {
			if _, err := os.Stat("/usr/share/doc/rdma-core/tests/base.py.gz"); err != nil {
				netnstest.Skip(t, "the pyverbs tests of the package rdma-core are not installed")
			}
			return "/usr/bin/python3"
		},
		"56": func(t *testing.T) string { return rig.Trixie(t) + " python3" },
	} {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			command, path := python(t)+" "+script, "testdata/pyverbs_"+version+"_linux73.txt"
			if *updatePyverbs {
				recordKernelPyverbs(t, command, path)
			}
			list, err := os.ReadFile(path)
			netnstest.Must(t, err)
			kernel := parsePyverbs(string(list))
			t.Run("namespace", func(t *testing.T) {
				comparePyverbs(t, kernel, "gorxe exec --mode namespace -- "+command)
			})
			t.Run("redirect", func(t *testing.T) {
				if version == "44" {
					// It looks for the interface in /sys/class/infiniband, where a script finds nothing in this mode.
					command += " --interface eth0"
				}
				comparePyverbs(t, kernel, "exec_confine container gorxe exec --mode redirect -- "+command)
			})
		})
	}
}

func comparePyverbs(t *testing.T, kernel pyverbsOutcomes, script string) {
	output := newExecHost(t, "rdma").run(t, script)
	toldOfRedirect := strings.Contains(output, "use $SYSFS_PATH/class/infiniband, or namespace mode")
	ours := parsePyverbs(output)
	t.Logf("on gorxe %v; on the kernel %v", ours, kernel)
	names := maps.Clone(kernel)
	maps.Copy(names, ours)
	for _, name := range slices.Sorted(maps.Keys(names)) {
		switch {
		case name == pyverbsException && ours[name] == fmt.Sprintf("fail: AssertionError('%d != %d')", syscall.ENOSPC, syscall.EINVAL):
		case name == pyverbsReadsSysfs && toldOfRedirect && strings.Contains(ours[name], "/sys/class/infiniband"):
		case ours[name] == "":
			t.Errorf("%s did not run", name)
		case ours.is(name, "fail"), kernel.is(name, "pass") && !ours.is(name, "pass"):
			t.Errorf("%s: %s; on the kernel: %s", name, ours[name], kernel[name])
		case kernel[name] == "":
			t.Errorf("%s is not in the kernel's list: run make pyverbs-lists", name)
		}
	}
	if t.Failed() {
		for line := range strings.Lines(output) {
			if !strings.HasPrefix(line, "RESULT ") {
				fmt.Fprint(t.Output(), line)
			}
		}
	}
}
