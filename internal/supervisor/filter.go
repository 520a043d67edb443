//go:build linux && (amd64 || arm64)

package supervisor

import (
	"slices"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// Offsets in struct seccomp_data.
const (
	dataNumber  = 0
	dataArch    = 4
	dataAddress = 8 // of the instruction
	dataArgs    = 16
)

const (
	deviceOpenFlags = unix.O_RDWR | unix.O_CLOEXEC
	atFDCWD         = 1<<32 + unix.AT_FDCWD
)

var (
	allow  = bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}
	notify = bpf.RetConstant{Val: unix.SECCOMP_RET_USER_NOTIF}
)

// filter returns the seccomp program for a mode. The kernel skips it for calls
// that it allows whatever their arguments.
func filter(mode Mode, n numbers) []bpf.Instruction {
	var stat, statAt, statx []bpf.Instruction
	if mode == Trap {
		stat = []bpf.Instruction{notify}
		statAt = ifArg(0, atFDCWD, ifArg(3, 0, stat))
		statx = ifArg(0, atFDCWD, ifArg(2, unix.AT_NO_AUTOMOUNT, stat))
	}
	return slices.Concat(
		[]bpf.Instruction{
			bpf.LoadAbsolute{Off: dataArch, Size: 4},
			bpf.JumpIf{Cond: bpf.JumpEqual, Val: auditArch, SkipTrue: 1},
			allow,
			bpf.LoadAbsolute{Off: dataNumber, Size: 4},
		},
		onCall(unix.SYS_WRITE, n.onChannels()),
		onCall(unix.SYS_IOCTL, ifArg(1, abi.Ioctl, []bpf.Instruction{notify})),
		onCall(unix.SYS_FSTAT, n.onAll()),
		onCall(unix.SYS_NEWFSTATAT, slices.Concat(statAt, n.onAll())),
		onCall(unix.SYS_STATX, slices.Concat(statx, n.onAll())),
		onCall(sysStat, stat),
		onCall(unix.SYS_MADVISE, announcesChange),
		onCall(unix.SYS_OPENAT, opensDevice(2)),
		onCall(sysOpen, opensDevice(1)),
		onCall(unix.SYS_SOCKET, ifArg(0, unix.AF_NETLINK, ifArg(2, unix.NETLINK_RDMA, []bpf.Instruction{notify}))),
		onCall(unix.SYS_SENDTO, n.onChannels()),
		onCall(unix.SYS_SENDMSG, n.onChannels()),
		startFilter(mode),
		[]bpf.Instruction{allow},
	)
}

// loadArg loads the low half of an argument, which is all that the kernel uses
// of a descriptor or of flags.
func loadArg(i uint32) bpf.Instruction { return bpf.LoadAbsolute{Off: dataArgs + 8*i, Size: 4} }

func ifEqual(value uint32, body []bpf.Instruction) []bpf.Instruction {
	return append([]bpf.Instruction{bpf.JumpIf{Cond: bpf.JumpEqual, Val: value, SkipFalse: uint8(len(body))}}, body...)
}

func ifArg(i, value uint32, body []bpf.Instruction) []bpf.Instruction {
	return append([]bpf.Instruction{loadArg(i)}, ifEqual(value, body)...)
}

func onCall(number uint32, body []bpf.Instruction) []bpf.Instruction {
	return ifEqual(number, append(slices.Clone(body), allow))
}

func opensDevice(flagsArg uint32) []bpf.Instruction {
	return append([]bpf.Instruction{loadArg(flagsArg), bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: ^uint32(largeFile)}},
		ifEqual(deviceOpenFlags, []bpf.Instruction{notify})...)
}
