//go:build interop && linux

package interop

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

const descriptorsSource = "testdata/exec_descriptors.c"

// newDescriptorsHost has exec_descriptors on its PATH as checks.
func newDescriptorsHost(t *testing.T) *execHost {
	h := newExecHost(t, "ps")
	netnstest.Must(t, os.Symlink(rig.CompileC(t, descriptorsSource), filepath.Join(h.dir, "checks")))
	return h
}

// linkIn builds exec_descriptors with rdma-core's archives, between two sets of flags.
func (h *execHost) linkIn(t *testing.T, name, before, after string) {
	t.Helper()
	provider, _ := filepath.Glob("/usr/lib/*/librxe-rdmav*.a")
	if len(provider) == 0 {
		netnstest.Skip(t, "libibverbs-dev is not installed")
	}
	args := slices.Concat([]string{"-O2", "-pthread", "-o", filepath.Join(h.dir, name), descriptorsSource}, strings.Fields(before),
		[]string{"-Wl,--whole-archive", provider[0], "-Wl,--no-whole-archive", "-lrdmacm", "-libverbs", "-lnl-route-3", "-lnl-3"}, strings.Fields(after))
	if output, err := exec.Command(netnstest.Tool(t, "gcc"), args...).CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
}

// whileStalling runs a check under a supervisor that is stopped most of the time, so
// that the check's timer finds any intercepted call still waiting to be received.
func whileStalling(flags, check string) string {
	return "rm -f out; " + underExec(flags, "echo $PPID >supervisor; exec "+check+" >out") + ` & job=$!
		await grep ready out
		while kill -STOP $(<supervisor); do sleep 0.03; kill -CONT $(<supervisor) || true; sleep 0.002; done 2>/dev/null
		wait $job; cat out`
}

// withFileLimit returns the commands that set the hard limit on open files, and the usual soft one.
func withFileLimit(t *testing.T, hard uint64) string {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); limit.Max < hard {
		netnstest.Skip(t, "the hard limit on open files is too low")
	}
	return fmt.Sprintf("ulimit -n %d; ulimit -Sn 1024; ", hard)
}

func eachCheck(program string, checks ...string) string {
	return fmt.Sprintf("for check in %s; do %s $check; done", strings.Join(checks, " "), program)
}

func TestExecDescriptorsAreAsTheKernels(t *testing.T) {
	checks := []string{"waiting", "numbers", "edges", "withdrawn", "many"}
	t.Run("kernel", func(t *testing.T) {
		program := fmt.Sprintf("ADDRESS=%v %s", rig.GuestIPv4, rig.CompileC(t, descriptorsSource))
		rig.Shared(t).Guest.Run(t, "set -e; %s", eachCheck(program, checks...))
	})
	h := newDescriptorsHost(t)
	for _, mode := range []string{"namespace", "redirect", "trap"} {
		t.Run(mode, func(t *testing.T) {
			h.run(t, withFileLimit(t, 4096)+underExec("--mode "+mode, eachCheck("checks", checks...)), "many done")
			h.run(t, whileStalling("--mode "+mode, "checks interrupted"), "interrupted done")
		})
	}
	t.Run("linked in", func(t *testing.T) {
		// With -fexceptions a cancelled thread is cleaned up by unwinding, as in C++.
		h.linkIn(t, "linked", "-fexceptions -Wl,-z,lazy,-Bstatic", "-Wl,-Bdynamic")
		h.run(t, underExec("", eachCheck("linked", "waiting", "numbers")), "numbers done")
		h.run(t, whileStalling("", "linked interrupted"), "interrupted done")
	})
}

func TestExecDoesNotDisturbProgramsWithoutADevice(t *testing.T) {
	h := newDescriptorsHost(t)
	for _, mode := range []string{"namespace", "redirect"} {
		h.run(t, withFileLimit(t, 4096)+whileStalling("--mode "+mode, "checks ordinary"), "ordinary done")
	}
}

func TestExecServesStaticPrograms(t *testing.T) {
	h := newExecHost(t)
	h.linkIn(t, "static", "-DSTATIC -static", "")
	h.linkIn(t, "static-pie", "-DSTATIC -static-pie", "")
	limits := withFileLimit(t, 16384)
	h.run(t, limits+underExec("", eachCheck("static", "waiting", "edges", "withdrawn", "many")), "many done")
	h.run(t, limits+"gorxe exec --mode redirect -- static edges", "edges done")
	h.run(t, limits+"gorxe exec -- static-pie edges", "edges done")
	h.run(t, limits+underExec("", "! static-pie edges"), "statically linked", "--mode trap")
	h.run(t, limits+underExec("--mode trap", "static-pie edges"), "edges done")
	h.run(t, limits+underExec("", "ulimit -n 100; ! static edges"), "ulimit -n")
}

func TestExecThreadsWaitInTheKernel(t *testing.T) {
	// A thread that the supervisor held would show seccomp here, and have to be watched for signals.
	newDescriptorsHost(t).run(t, underExec("", `checks block & await grep pipe /proc/$!/wchan
		exec `+netnstest.Tool(t, "gdb")+` -batch -p $! -ex backtrace -ex kill`), " in rdma_get_cm_event ", " in main ")
}

func TestExecWarnsOfALimitOnFileSizesThatComesLate(t *testing.T) {
	newDescriptorsHost(t).run(t, "gorxe exec -- checks limit_files", "will be ended by SIGXFSZ at its next post")
}

func TestExecProgramsDoNotOutwaitAKilledSupervisor(t *testing.T) {
	h := newDescriptorsHost(t)
	// The first program has closed its device, and the supervisor has seen that.
	h.run(t, "! "+underExec("", `start() { checks $1 >$1 & echo $! >$1.pid; await grep ready $1; }
		start linger; await eval '! ls -l /proc/$PPID/fd | grep gorxe-uverbs'
		start block; start spin; start detach; cut -c7- detach >detach.pid; kill -9 $PPID`)+`
		for check in block spin detach; do await eval '[[ $(ps -o state= -p $(<$check.pid)) != [RSD] ]]'; done
		[[ $(<detach) != *done* ]]
		>go; await grep 'linger done' linger`, "was ended by SIGKILL")
}
