//go:build linux && (amd64 || arm64)

package patch

import (
	"debug/elf"
	"encoding/binary"
	"runtime"
	"syscall"
)

type architecture struct {
	writer    func(*assembler) writer
	slotTypes []uint32 // the relocations that fill a slot with an import
	reach     uint64   // of a direct jump
}

var native = map[string]architecture{
	"amd64": {func(a *assembler) writer { return amd64{a} }, []uint32{uint32(elf.R_X86_64_JMP_SLOT), uint32(elf.R_X86_64_GLOB_DAT)}, 1<<31 - 1},
	"arm64": {func(a *assembler) writer { return arm64{a} }, []uint32{uint32(elf.R_AARCH64_JUMP_SLOT), uint32(elf.R_AARCH64_GLOB_DAT)}, 1<<27 - 1},
}[runtime.GOARCH]

// maxErrno is the largest error that a system call can return.
const maxErrno = 4095

// cleanupSpace holds a __pthread_unwind_buf_t on either architecture.
const cleanupSpace = 256

type label uint8

const (
	again label = iota
	notCancelled
	notWaiting
	done
	original
	labels
)

// outcome is that of a comparison, on which a jump is taken.
type outcome uint8

const (
	equal outcome = iota
	notEqual
	noError // after a comparison with maxErrno
	negative
	notNegative
)

// writer writes the steps of a stub for one architecture.
type writer interface {
	// enter saves the parameters in a new frame, and leave returns from that.
	enter()
	leave()
	// test compares as equal if c holds.
	test(c Condition)
	markedCall(c Call)
	// compareResult compares the result with a negated errno.
	compareResult(errno syscall.Errno)
	jump(on outcome, to label)
	// wait reads a byte from the first parameter, and compares the result with 0.
	wait(s stub)
	// fail moves the result to errno, and makes it -1.
	fail(errnoLocation uint64)
	// passOn restores the parameters, and leaves the frame for a function.
	passOn(function uint64)
}

// assemble returns a stub's code. The first pass finds the labels for the second.
func (arch architecture) assemble(s stub) []byte {
	a := new(assembler)
	for range 2 {
		a.code = nil
		s.write(a, arch.writer(a))
	}
	return a.code
}

func (s stub) write(a *assembler, w writer) {
	onResult := func(on outcome, errno syscall.Errno, to label) {
		w.compareResult(errno)
		w.jump(on, to)
	}
	w.enter()
	if s.If.kind != always {
		w.test(s.If)
		w.jump(notEqual, original)
	}
	a.define(again)
	w.markedCall(s.Call)
	onResult(equal, syscall.EINTR, again)
	onResult(equal, Decline, original)
	if s.Waits {
		onResult(notEqual, Wait, notWaiting)
		w.wait(s)
		w.jump(notNegative, again)
		w.jump(negative, done)
	}
	a.define(notWaiting)
	onResult(noError, maxErrno, done)
	w.fail(s.errnoLocation)
	a.define(done)
	w.leave()
	a.define(original)
	w.passOn(s.original)
}

// assembler collects code.
type assembler struct {
	code []byte
	at   [labels]int
}

func (a *assembler) define(l label)       { a.at[l] = len(a.code) }
func (a *assembler) distance(l label) int { return a.at[l] - len(a.code) }
func (a *assembler) bytes(b ...byte)      { a.code = append(a.code, b...) }
func (a *assembler) word(w uint32)        { a.code = binary.LittleEndian.AppendUint32(a.code, w) }
func (a *assembler) quad(q uint64)        { a.code = binary.LittleEndian.AppendUint64(a.code, q) }
