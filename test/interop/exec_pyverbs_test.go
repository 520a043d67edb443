//go:build interop && linux

package interop

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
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
		netnstest.Skip(t, "the pyverbs tests of the package rdma-core are not installed")
	}
	script, err := filepath.Abs("testdata/exec_pyverbs.py")
	netnstest.Must(t, err)
	reference := rig.Shared(t).Guest.Start(t, "/usr/bin/python3 %s --interface %s", script, rig.Interface)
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
