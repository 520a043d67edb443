//go:build linux && (amd64 || arm64)

package supervisor

import (
	"encoding/binary"
	"errors"
	"strings"
	"testing"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/supervisor/patch"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// intercepts runs a filter on a system call that code at an address makes.
func intercepts(t *testing.T, program []bpf.Instruction, arch uint32, address uint64, number uint32, args ...uint64) bool {
	t.Helper()
	// The VM loads big-endian words, and the kernel native ones.
	data := make([]byte, 64)
	put := func(at int, v uint64) { binary.BigEndian.PutUint64(data[at:], v<<32|v>>32) }
	put(dataNumber, uint64(arch)<<32|uint64(number))
	put(dataAddress, address)
	for i, a := range args {
		put(dataArgs+8*i, a)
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

// Addresses in a program with fixed addresses, and in a shared library.
const inProgram, inLibrary = 0x401000, 0x7f0000001000

func TestFilterInterceptsOnlyWhatItMust(t *testing.T) {
	n := chooseNumbers(1024, false)
	for _, c := range []struct {
		name         string
		number       uint32
		args         []uint64
		want, inTrap bool
	}{
		{"a marked write", unix.SYS_WRITE, []uint64{patch.Mark<<32 | 3}, true, true},
		{"a marked fstat", unix.SYS_FSTAT, []uint64{patch.Mark<<32 | 3}, true, true},
		{"write with other bits in the upper half", unix.SYS_WRITE, []uint64{0xffffffff<<32 | 3}, false, false},
		{"a doorbell", unix.SYS_WRITE, []uint64{927}, false, false},
		{"write to the first channel", unix.SYS_WRITE, []uint64{928}, true, true},
		{"write to the last", unix.SYS_WRITE, []uint64{1023}, true, true},
		{"write beyond it", unix.SYS_WRITE, []uint64{1024}, false, false},
		{"the uverbs ioctl", unix.SYS_IOCTL, []uint64{3, abi.Ioctl}, true, true},
		{"another ioctl", unix.SYS_IOCTL, []uint64{896, unix.TIOCINQ}, false, false},
		{"read in the range", unix.SYS_READ, []uint64{896}, false, false},
		{"fstat in the range", unix.SYS_FSTAT, []uint64{900}, true, true},
		{"fstatat in the range", unix.SYS_NEWFSTATAT, []uint64{900, 0, 0, unix.AT_EMPTY_PATH}, true, true},
		{"stat by path", unix.SYS_NEWFSTATAT, []uint64{atFDCWD, 0, 0, 0}, false, true},
		{"lstat by path", unix.SYS_NEWFSTATAT, []uint64{atFDCWD, 0, 0, unix.AT_SYMLINK_NOFOLLOW}, false, false},
		{"open as libibverbs does", unix.SYS_OPENAT, []uint64{atFDCWD, 0, deviceOpenFlags}, true, true},
		{"open as musl does", unix.SYS_OPENAT, []uint64{atFDCWD, 0, deviceOpenFlags | largeFile}, true, true},
		{"open to read", unix.SYS_OPENAT, []uint64{atFDCWD, 0, unix.O_CLOEXEC}, false, false},
		{"open to create", unix.SYS_OPENAT, []uint64{atFDCWD, 0, deviceOpenFlags | unix.O_CREAT}, false, false},
		{"RDMA netlink", unix.SYS_SOCKET, []uint64{unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_RDMA}, true, true},
		{"route netlink", unix.SYS_SOCKET, []uint64{unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_ROUTE}, false, false},
	} {
		for mode, want := range map[Mode]bool{Namespace: c.want, Redirect: c.want, Trap: c.inTrap} {
			if got := intercepts(t, filter(mode, n), auditArch, inProgram, c.number, c.args...); got != want {
				t.Errorf("%s in %s mode: intercepted = %v", c.name, mode, got)
			}
		}
	}
	if intercepts(t, filter(Trap, n), unix.AUDIT_ARCH_I386, inProgram, unix.SYS_WRITE, 1000) {
		t.Error("a 32-bit call was intercepted")
	}
}

func TestLibrariesAreInterceptedByNumberOnlyWhereTheyMustBe(t *testing.T) {
	for _, c := range []struct {
		limit          uint64
		unmarked, want bool
	}{{1024, false, false}, {65536, false, false}, {1024, true, true}, {524288, false, true}, {1 << 30, false, true}} {
		n := chooseNumbers(c.limit, c.unmarked)
		last := min(c.limit, 1<<20) - 1
		got := intercepts(t, filter(Namespace, n), auditArch, inLibrary, unix.SYS_WRITE, last)
		if got != c.want || got != n.cover(&call{notification: notification{address: inLibrary}}) || uint64(n.Verbs.First) < last*7/8 {
			t.Errorf("%+v: %+v, intercepted = %v", c, n, got)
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
