//go:build interop && linux

package interop

import (
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

// These tools trace, emulate or intercept the same calls as gorxe exec. Each must still
// do its own job, and must leave gorxe able to do its own.
func TestExecWithDebuggers(t *testing.T) {
	const source, intact = "testdata/exec_debugged.c", "the new mapping is intact\n"
	const valgrind = "valgrind -q --undef-value-errors=no --error-exitcode=9 "
	plain, asan := rig.CompileC(t, source, "-g"), rig.CompileC(t, source, "-g", "-fsanitize=address")
	for _, c := range []struct {
		name, tool, script string
		status             int
		want               []string
	}{
		{"gdb runs", "gdb", "gdb -batch -ex 'set breakpoint pending on' -ex 'tbreak rdma_accept' -ex run -ex bt -ex continue " + plain,
			0, []string{"in connect_to_self", intact, "exited normally"}},
		// gdb's breakpoints are in the code when gorxe edits it, and gdb takes them out and puts them back.
		{"gdb breaks on edited functions", "gdb", `gdb -batch -ex start -ex 'break munmap' -ex 'break mmap' -ex 'break write' -ex 'break ioctl' \
			-ex 'ignore 2 9999' -ex 'ignore 3 9999' -ex 'ignore 4 9999' -ex 'ignore 5 9999' -ex continue -ex 'info breakpoints' ` + plain,
			0, []string{intact, "exited normally", "breakpoint already hit"}},
		// gdb takes the shell's place, since Yama lets it attach only to a descendant.
		{"gdb attaches", "gdb", `(rping -s -C 3 & await listening; exec gdb -batch -p $! -ex 'thread apply all bt' -ex detach)
			rping -c -C 3 -V -v -a 127.0.0.1`, 0, []string{"rdma_get_cm_event", "rdma-ping-2"}},
		{"strace", "strace", "strace -f -o calls " + plain + "; cat calls", 0, []string{intact, "done", "uverbs0", "munmap("}},
		{"valgrind", "valgrind", valgrind + plain, 0, []string{intact, "done"}},
		{"valgrind finds a bug", "valgrind", valgrind + plain + " overflow", 9, []string{"Invalid read of size 1", "exec_debugged.c:"}},
		{"ASan", "gcc", asan, 0, []string{intact, "done"}},
		{"ASan finds a bug", "gcc", asan + " overflow", 1, []string{"heap-buffer-overflow", "exec_debugged.c:"}},
	} {
		for _, mode := range []string{"namespace", "redirect"} {
			t.Run(mode+"/"+c.name, func(t *testing.T) {
				t.Parallel()
				newExecHost(t, c.tool, "rping").expect(t, c.status, underExec("--mode "+mode, c.script), c.want...)
			})
		}
	}
}
