//go:build linux && (amd64 || arm64)

package supervisor

import (
	"debug/elf"
	"encoding/binary"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// groupSignals tells a signal for the whole process group, which the program has got already,
// from one for the front alone. A signal does not say which it is. So the front keeps an idle
// process in the group, with all signals blocked: what is pending there went to the group.
// Linux signals a group's newer members first, so it is pending before the front gets it.
//
// The idle process is not this binary, or killall and pidof would have it signalled too.
// Where it cannot be started, every signal counts as the front's alone.
type groupSignals struct {
	mu      sync.Mutex
	pid     int // of the idle process, or 0
	input   int // the pipe whose closing ends it
	pending signalSet
}

// take reports whether sig went to the group. It must be called for each signal that the front gets.
func (g *groupSignals) take(sig syscall.Signal) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.pid != 0 {
		// Only a new process has nothing pending.
		if now, _ := strconv.ParseUint(thread(g.pid).field("status", "ShdPnd"), 16, 64); now != 0 {
			g.pending |= signalSet(now)
			g.stopLocked()
			g.startLocked()
		}
	}
	found := g.pending&setOf(sig) != 0
	g.pending &^= setOf(sig)
	return found
}

func (g *groupSignals) start() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.startLocked()
}

func (g *groupSignals) stop() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.stopLocked()
}

func (g *groupSignals) startLocked() {
	const name = "idle"
	image, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		return
	}
	defer closeFD(image)
	var pipe [2]int
	if _, err := unix.Write(image, idleProgram()); err != nil || unix.Pipe2(pipe[:], unix.O_CLOEXEC) != nil {
		return
	}
	defer closeFD(pipe[0])
	defer blockSignals()() // the child gets this thread's mask
	const closed = ^uintptr(0)
	attr := &syscall.ProcAttr{Dir: "/", Files: []uintptr{uintptr(pipe[0]), closed, closed, uintptr(image)}}
	if g.pid, err = syscall.ForkExec("/proc/self/fd/3", []string{name}, attr); err != nil {
		closeFD(pipe[1])
	}
	g.input = pipe[1]
}

func (g *groupSignals) stopLocked() {
	if g.pid == 0 {
		return
	}
	_ = unix.Kill(g.pid, unix.SIGKILL)
	_, _ = ignoringEINTR(func() (int, error) { return unix.Wait4(g.pid, nil, 0, nil) })
	closeFD(g.input)
	g.pid = 0
}

// idleProgram returns an executable file that runs idleCode.
func idleProgram() []byte {
	const base = 0x400000
	headerSize, segmentSize := binary.Size(elf.Header64{}), binary.Size(elf.Prog64{})
	start := uint64(headerSize + segmentSize)
	size := start + uint64(len(idleCode))
	file := abi.Encode(elf.Header64{
		Ident: [elf.EI_NIDENT]byte{0x7f, 'E', 'L', 'F', byte(elf.ELFCLASS64), byte(elf.ELFDATA2LSB), byte(elf.EV_CURRENT)},
		Type:  uint16(elf.ET_EXEC), Machine: uint16(elfMachine), Version: uint32(elf.EV_CURRENT), Entry: base + start,
		Phoff: uint64(headerSize), Ehsize: uint16(headerSize), Phentsize: uint16(segmentSize), Phnum: 1,
	})
	file = abi.Append(file, elf.Prog64{Type: uint32(elf.PT_LOAD), Flags: uint32(elf.PF_R | elf.PF_X), Vaddr: base, Filesz: size, Memsz: size})
	return append(file, idleCode...)
}
