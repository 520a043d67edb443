//go:build interop && linux

package interop

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/supervisor/maphook"
	"github.com/gorxe/gorxe/test/rig"
)

const execMemory = "testdata/exec_memory.c"

// For each page of a region after a change: "." if its key still works, "x" if that is refused.
const (
	afterUnmapping = `munmap .x.
failed munmap ...
syscall x..
MAP_FIXED .xx
MAP_FIXED of the same pages ...
mremap moves x..
mremap shrinks .xx
mremap grows ...
shmdt xxx
SHM_REMAP .x.
MADV_DONTNEED x..
MADV_DONTNEED of shared pages ...
MADV_REMOVE x..
`
	afterChanges = afterUnmapping + `free xxx
free trims the heap xxx
brk ..x
heap grows ...
mremap replaces .x.
remap_file_pages x..
failed execve ...
posix_spawn ...
child unmaps ...
on demand ...
implicit ...
in a child x..
`
)

func wantOutput(t *testing.T, got, want string) {
	t.Helper()
	if diff := cmp.Diff(strings.Split(want, "\n"), strings.Split(got, "\n")); diff != "" {
		t.Errorf("the output differs (-want +got):\n%s", diff)
	}
}

// onTrixie returns the command that runs a program with Debian 13's glibc and rdma-core.
func onTrixie(t *testing.T, program string) string {
	run := rig.Trixie(t)
	name, err := filepath.Rel(filepath.Join(filepath.Dir(run), "usr/bin"), program)
	netnstest.Must(t, err)
	return run + " " + name
}

func TestExecKeyEndsWithItsPages(t *testing.T) {
	program := rig.CompileC(t, execMemory)
	for _, c := range []struct{ name, tool, command, want string }{
		{"plain", "true", program + " changes", afterChanges},
		{"valgrind", "valgrind", "valgrind -q --undef-value-errors=no " + program + " unmapping", afterUnmapping},
		{"UCX hooks first", "ucx_info", program + " ucx-first", afterUnmapping},
		{"UCX hooks later", "ucx_info", program + " ucx-later", afterUnmapping},
		{"another's hook is taken away", "true", program + " unhooked", afterUnmapping + afterUnmapping},
		{"threads and signals", "true", program + " busy", "100 of 100 refused\n"},
		{"traffic during harmless calls", "true", program + " harmless", "success\n"},
		{"main thread has exited", "true", program + " outlive", "without the main thread x..\n"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			wantOutput(t, newExecHost(t, c.tool).run(t, "gorxe exec -- "+c.command), c.want)
		})
	}
	t.Run("newer glibc", func(t *testing.T) {
		wantOutput(t, newExecHost(t).run(t, "gorxe exec -- "+onTrixie(t, program)+" unmapping"), afterUnmapping)
	})
	t.Run("the failure says why", func(t *testing.T) {
		newExecHost(t).expect(t, 1, "gorxe exec -v --check -- "+program+" unmapping", "is not accessible: the memory at 0x",
			"error: stale-registration: MR 0x", "ibv_reg_mr in reg of exec_memory.c.out) was used, but the memory at 0x", "was given up by munmap while it was registered")
	})
	t.Run("execve is announced", func(t *testing.T) {
		advice := func(number int) string { return fmt.Sprintf(", %#x ", maphook.Advice|number) }
		newExecHost(t, "strace").run(t, "gorxe exec -- strace -e madvise "+program+" changes", advice(unix.SYS_EXECVE), advice(unix.SYS_EXECVEAT))
	})
	t.Run("the supervisor is gone", func(t *testing.T) {
		newExecHost(t).run(t, "{ gorxe exec -- "+program+" orphaned || true; } | cat", "unmapped without a supervisor")
	})
	// This kernel cannot look a mapping up by its address.
	t.Run("Linux 6.1", func(t *testing.T) {
		wantOutput(t, rig.Boot(t, rig.Config{Kernel: rig.Linux61}).Guest.Run(t, "%s exec -- %s changes 2>&1", rig.Gorxe(t), program), afterChanges)
	})
}

// The ibv_fork_init of rdma-core 44 hides registered pages from a child whatever the kernel reports.
func TestExecChildKeepsRegisteredPages(t *testing.T) {
	program, h := onTrixie(t, rig.CompileC(t, execMemory)), newExecHost(t)
	for _, mode := range []string{"namespace", "redirect"} {
		for _, command := range []string{program + " fork-init", "env RDMAV_FORK_SAFE=1 " + program + " fork"} {
			wantOutput(t, h.run(t, "gorxe exec --mode "+mode+" -- "+command), "the child's status is 0\nafter fork ...\n")
		}
	}
}

// Before Linux 6.11 each registration reads the list of mappings.
func TestExecRingsShareTheirMappings(t *testing.T) {
	wantOutput(t, newExecHost(t).run(t, "gorxe exec -- "+rig.CompileC(t, execMemory)+" rings"), "fewer than 20 mappings\n")
}

// Only the newest rxe provider passes ibv_advise_mr on.
func registersLikeTheKernel(t *testing.T, r *rig.Rig) {
	command := "env LD_LIBRARY_PATH=" + filepath.Join(rig.CondaForge(t), "lib") + " " + rig.CompileC(t, execMemory) + " rules"
	wantOutput(t, newExecHost(t).run(t, "gorxe exec -- "+command, "advice 1, flags 1, writable: ok"), r.Guest.Run(t, "%s", command))
}

// BenchmarkExecManyQPs reports the time of a call beside 8,000 QPs and MRs as a multiple of that beside 800.
func BenchmarkExecManyQPs(b *testing.B) {
	program := rig.CompileC(b, execMemory)
	measure := func(b *testing.B, run func(count int) string) {
		calls := [...]string{"reg_mr", "dereg_mr", "destroy_qp", "create_qp"}
		var ratios [len(calls)][]float64
		for b.Loop() {
			few, many := strings.NewReader(run(800)), strings.NewReader(run(8000))
			for i := range calls {
				var times [2]float64
				_, err := fmt.Fscan(few, &times[0])
				netnstest.Must(b, err)
				_, err = fmt.Fscan(many, &times[1])
				netnstest.Must(b, err)
				ratios[i] = append(ratios[i], times[1]/times[0])
			}
		}
		b.ReportMetric(0, "ns/op")
		for i, call := range calls {
			b.ReportMetric(median(ratios[i]), "x-"+call)
		}
	}
	b.Run("host", func(b *testing.B) {
		h := newExecHost(b)
		measure(b, func(count int) string { return h.run(b, fmt.Sprint("gorxe exec -- ", program, " cost ", count)) })
	})
	b.Run("Linux 6.1", func(b *testing.B) {
		guest := rig.Boot(b, rig.Config{Kernel: rig.Linux61}).Guest
		measure(b, func(count int) string { return guest.Run(b, "%s exec -- %s cost %d", rig.Gorxe(b), program, count) })
	})
}
