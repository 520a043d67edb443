//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// intercepts runs a filter on a system call.
func intercepts(t *testing.T, program []bpf.Instruction, arch, number uint32, args ...uint32) bool {
	t.Helper()
	// The VM loads big-endian words, and the kernel native ones.
	data := make([]byte, 64)
	put := func(at int, v uint32) { copy(data[at:], []byte{byte(v >> 24), byte(v >> 16), byte(v >> 8), byte(v)}) }
	put(dataNumber, number)
	put(dataArch, arch)
	for i, a := range args {
		put(dataArgs+8*i, a)
		put(dataArgs+8*i+4, 0xffffffff)
	}
	vm, err := bpf.NewVM(program)
	if err != nil {
		t.Fatal(err)
	}
	verdict, err := vm.Run(data)
	if err != nil {
		t.Fatal(err)
	}
	return verdict == unix.SECCOMP_RET_USER_NOTIF
}

func TestFilterInterceptsOnlyWhatItMust(t *testing.T) {
	ranges := []fdRange{{896, 1024}, {3968, 4096}}
	for _, c := range []struct {
		name         string
		number       uint32
		args         []uint32
		want, inTrap bool
	}{
		{"write below the range", unix.SYS_WRITE, []uint32{895}, false, false},
		{"write at its start", unix.SYS_WRITE, []uint32{896}, true, true},
		{"write at its end", unix.SYS_WRITE, []uint32{1023}, true, true},
		{"write between ranges", unix.SYS_WRITE, []uint32{1024}, false, false},
		{"write in the second range", unix.SYS_WRITE, []uint32{3968}, true, true},
		{"the uverbs ioctl", unix.SYS_IOCTL, []uint32{3, abi.Ioctl}, true, true},
		{"another ioctl", unix.SYS_IOCTL, []uint32{896, unix.TIOCINQ}, false, false},
		{"read in the range", unix.SYS_READ, []uint32{896}, false, false},
		{"fstat in the range", unix.SYS_FSTAT, []uint32{900}, true, true},
		{"fstatat in the range", unix.SYS_NEWFSTATAT, []uint32{900, 0, 0, unix.AT_EMPTY_PATH}, true, true},
		{"stat by path", unix.SYS_NEWFSTATAT, []uint32{atFDCWD, 0, 0, 0}, false, true},
		{"lstat by path", unix.SYS_NEWFSTATAT, []uint32{atFDCWD, 0, 0, unix.AT_SYMLINK_NOFOLLOW}, false, false},
		{"open as libibverbs does", unix.SYS_OPENAT, []uint32{atFDCWD, 0, deviceOpenFlags}, true, true},
		{"open as musl does", unix.SYS_OPENAT, []uint32{atFDCWD, 0, deviceOpenFlags | largeFile}, true, true},
		{"open to read", unix.SYS_OPENAT, []uint32{atFDCWD, 0, unix.O_CLOEXEC}, false, false},
		{"open to create", unix.SYS_OPENAT, []uint32{atFDCWD, 0, deviceOpenFlags | unix.O_CREAT}, false, false},
		{"RDMA netlink", unix.SYS_SOCKET, []uint32{unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_RDMA}, true, true},
		{"route netlink", unix.SYS_SOCKET, []uint32{unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_ROUTE}, false, false},
	} {
		for mode, want := range map[Mode]bool{Namespace: c.want, Redirect: c.want, Trap: c.inTrap} {
			if got := intercepts(t, filter(mode, ranges), auditArch, c.number, c.args...); got != want {
				t.Errorf("%s in %s mode: intercepted = %v", c.name, mode, got)
			}
		}
	}
	if intercepts(t, filter(Trap, ranges), unix.AUDIT_ARCH_I386, unix.SYS_WRITE, 896) {
		t.Error("a 32-bit call was intercepted")
	}
}

func TestReservedRangesFollowTheLimit(t *testing.T) {
	for limit, want := range map[unix.Rlimit][]fdRange{
		{Cur: 1024, Max: 1024}:    {{896, 1024}},
		{Cur: 1024, Max: 524288}:  {{896, 1024}, {3968, 4096}, {524160, 524288}},
		{Cur: 512, Max: 512}:      {{384, 512}},
		{Cur: 64, Max: 2048}:      {{32, 64}, {896, 1024}, {1920, 2048}},
		{Cur: 1000, Max: 1024}:    {{872, 1000}, {1000, 1024}},
		{Cur: 1024, Max: 1 << 30}: {{896, 1024}, {3968, 4096}, {1<<20 - 128, 1 << 20}},
	} {
		if got := reservedRanges(limit); !slices.Equal(got, want) {
			t.Errorf("limit %+v: ranges %v, want %v", limit, got, want)
		}
	}
}

func TestRefusalsNameTheirCause(t *testing.T) {
	for want, err := range map[string]error{
		"Linux 5.19":                    explainSeccomp(unix.EINVAL),
		"cannot be nested":              explainSeccomp(unix.EBUSY),
		"allow the seccomp system call": explainSeccomp(unix.EPERM),
		"ptrace_scope is 2":             explainAccessUnder("2", unix.EPERM),
		"non-dumpable":                  explainAccessUnder("1", unix.EPERM),
		"ulimit -n":                     explainExhaustion(errors.Join(unix.EMFILE)),
	} {
		if !strings.Contains(err.Error(), want) {
			t.Errorf("%q does not mention %q", err, want)
		}
	}
}

func FuzzParseMapping(f *testing.F) {
	f.Add("7f10c000-7f10e000 r--p 00002000 fe:00 1234      /usr/lib/lib ibverbs.so.1")
	f.Add("7f10c000-7f10e000 rw-p 00000000 00:00 0 ")
	f.Fuzz(func(t *testing.T, line string) {
		if m, ok := parseMapping(line); ok && (m.start >= m.end || len(m.perms) != 4) {
			t.Errorf("accepted %+v", m)
		}
	})
}
