package callstack

import (
	"cmp"
	"encoding/binary"
	"os"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"time"
	"unsafe"

	"github.com/go-delve/delve/pkg/dwarf/frame"

	"github.com/gorxe/gorxe/internal/recent"
)

const (
	maxDepth   = 48
	maxThreads = 64
	// sleepWait is how long a thread may take to fall asleep after it has sent its call.
	sleepWait = time.Second
)

// Reader reads stacks, and remembers what it learns of processes and their files.
// The zero value is ready, and its methods may be called concurrently.
type Reader struct {
	// StubFrame returns the frame pointer of code that has been placed after a file's text,
	// or 0. inCall says that the code has called a function, and not the kernel.
	StubFrame func(sp uint64, inCall bool, word func(addr uint64) uint64) uint64

	mu        sync.Mutex
	processes map[int][]code
	objects   map[build]*object
	stacks    recent.Map[string, *stack] // so that the objects from one place share theirs
}

type stack struct {
	places   []*place // keeps alive the addresses that its key is made of
	function string
	frames   []Frame
}

// registers are those that unwinding needs. The kernel does not show fp, which is 0 while it is unknown.
type registers struct{ pc, sp, fp uint64 }

func (r *Reader) open(pid int) *process {
	r.mu.Lock()
	defer r.mu.Unlock()
	return &process{reader: r, pid: pid, dir: "/proc/" + strconv.Itoa(pid), code: r.processes[pid]}
}

// Stack returns the program's frames of a thread that waits for the answer to a system call.
// They are shared, and must not be changed.
func (r *Reader) Stack(pid, tid int) []Frame {
	p := r.open(pid)
	regs, running := p.registers(tid)
	for pause := 10 * time.Microsecond; running && pause < sleepWait/2; pause *= 2 {
		time.Sleep(pause)
		regs, running = p.registers(tid)
	}
	return r.share(p.unwind(regs)).frames
}

// Blocked returns the calls in which the threads of a process sleep.
func (r *Reader) Blocked(program string, pid int) (calls []Call) {
	p := r.open(pid)
	threads, _ := os.ReadDir(p.dir + "/task")
	for _, thread := range threads[:min(len(threads), maxThreads)] {
		tid, _ := strconv.Atoi(thread.Name())
		regs, _ := p.registers(tid)
		p.windowAt = 0
		if s := r.share(p.unwind(regs)); len(s.places) > 0 {
			calls = append(calls, Call{program, pid, cmp.Or(s.function, "a system call"), s.frames})
		}
	}
	return calls
}

func (r *Reader) share(places []*place) *stack {
	var key []byte
	for _, p := range places {
		key = binary.LittleEndian.AppendUint64(key, uint64(uintptr(unsafe.Pointer(p))))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	s, ok := r.stacks.Get(string(key))
	if !ok {
		s = &stack{places: places}
		for _, p := range places {
			s.frames = append(s.frames, p.frames...)
		}
		s.function, s.frames = split(slices.Clip(s.frames))
		r.stacks.Put(string(key), s)
	}
	return s
}

// unwind stops at the first frame whose caller it would have to guess.
func (p *process) unwind(regs registers) (places []*place) {
	for depth := 0; depth < maxDepth && regs.pc != 0; depth++ {
		addr := regs.pc - 1 // within the instruction that called
		c := p.codeAt(addr)
		if c == nil || c.object == nil {
			break
		}
		at := c.object.at(p.root(), c.Path, addr-c.Start+c.Offset)
		if !at.outside {
			places = append(places, at)
		} else if regs.fp == 0 && p.reader.StubFrame != nil {
			regs.fp = p.reader.StubFrame(regs.sp, depth > 0, p.word)
		}
		if at.outside || runtime.GOARCH == "arm64" {
			regs = p.followRecord(regs)
		} else {
			regs = p.followRules(regs, at.rules)
		}
	}
	return places
}

// followRecord returns the caller of a function that keeps a frame record, as all do on arm64.
func (p *process) followRecord(regs registers) registers {
	const addressBits = 1<<48 - 1 // the others may hold a signature
	if regs.fp == 0 {
		return registers{}
	}
	return registers{pc: p.word(regs.fp+8) & addressBits, sp: regs.fp + 16, fp: p.word(regs.fp)}
}

// followRules returns the caller of an amd64 function by its unwind table.
func (p *process) followRules(regs registers, rules *frame.FrameContext) registers {
	const rbp, rsp = 6, 7
	if rules == nil || rules.CFA.Rule != frame.RuleCFA {
		return registers{}
	}
	var base uint64
	switch rules.CFA.Reg {
	case rsp:
		base = regs.sp
	case rbp:
		base = regs.fp
	}
	returns := rules.Regs[rules.RetAddrReg]
	if base == 0 || returns.Rule != frame.RuleOffset {
		return registers{}
	}
	caller := registers{sp: base + uint64(rules.CFA.Offset), fp: regs.fp}
	caller.pc = p.word(caller.sp + uint64(returns.Offset))
	if saved := rules.Regs[rbp]; saved.Rule == frame.RuleOffset {
		caller.fp = p.word(caller.sp + uint64(saved.Offset))
	}
	return caller
}
