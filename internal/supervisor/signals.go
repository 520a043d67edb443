//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	lastSignal = 64

	defaultAction, ignoreAction = 0, 1 // SIG_DFL and SIG_IGN
)

// signalSet has the bit of each signal, as the kernel numbers them.
type signalSet uint64

func setOf(sig syscall.Signal) signalSet { return 1 << (sig - 1) }

// ignoredAtStart returns the signals that this process was started ignoring. Before any Go
// code runs, the runtime gives all but SIGHUP and SIGINT a handler. It keeps the old
// actions in an array that only the symbol table leads to, so a stripped binary sees those two.
func ignoredAtStart() signalSet {
	var actions [lastSignal + 1]uint64
	readVariable("runtime.fwdSig", unsafe.Slice((*byte)(unsafe.Pointer(&actions)), unsafe.Sizeof(actions)))
	return leftIgnored | signalsWhere(func(sig syscall.Signal) bool { return actions[sig] == ignoreAction })
}

// leftIgnored are the signals that the runtime left ignored, whatever main has done since.
var leftIgnored = signalsWhere(func(sig syscall.Signal) bool { return signal.Ignored(sig) })

func signalsWhere(f func(syscall.Signal) bool) (set signalSet) {
	for sig := syscall.Signal(1); sig <= lastSignal; sig++ {
		if f(sig) {
			set |= setOf(sig)
		}
	}
	return set
}

// readVariable fills value from this process's variable of that name and size, if it finds one.
func readVariable(name string, value []byte) {
	exe, err := elf.Open("/proc/self/exe")
	if err != nil {
		return
	}
	defer exe.Close()
	addr, ok := findSymbol(exe, name, len(value))
	if !ok {
		return
	}
	const entryPoint = 9 // AT_ENTRY
	vector, _ := unix.Auxv()
	for _, pair := range vector {
		if pair[0] == entryPoint {
			addr += uint64(pair[1]) - exe.Entry
		}
	}
	self := call{notification: notification{tid: uint32(os.Getpid())}}
	_ = self.read(addr, value)
}

// findSymbol looks up one name without decoding them all, as [elf.File.Symbols] would.
func findSymbol(exe *elf.File, name string, size int) (addr uint64, ok bool) {
	table, strings := exe.Section(".symtab"), exe.Section(".strtab")
	if table == nil || strings == nil {
		return 0, false
	}
	symbols, _ := table.Data()
	names, _ := strings.Data()
	at := bytes.Index(names, []byte(name+"\x00"))
	le := binary.LittleEndian
	for ; at >= 0 && len(symbols) >= elf.Sym64Size; symbols = symbols[elf.Sym64Size:] {
		if le.Uint32(symbols) == uint32(at) && le.Uint64(symbols[16:]) == uint64(size) {
			return le.Uint64(symbols[8:]), true
		}
	}
	return 0, false
}

// ignore has this process ignore the signals, behind the runtime's back. It is for one that is about to execute a program.
func (set signalSet) ignore() {
	for sig := syscall.Signal(1); sig <= lastSignal; sig++ {
		if set&setOf(sig) != 0 {
			setAction(sig, ignoreAction)
		}
	}
}

// blockSignals keeps the goroutine on its thread, and all signals from that, until restore.
func blockSignals() (restore func()) {
	runtime.LockOSThread()
	var all, old unix.Sigset_t
	all.Val[0] = ^uint64(0)
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &all, &old)
	return func() {
		_ = unix.PthreadSigmask(unix.SIG_SETMASK, &old, nil)
		runtime.UnlockOSThread()
	}
}

func setAction(sig syscall.Signal, handler uint64) {
	action := [4]uint64{handler} // struct sigaction
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(sig), uintptr(unsafe.Pointer(&action)), 0, 8, 0, 0)
}
