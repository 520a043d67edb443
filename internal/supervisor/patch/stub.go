//go:build linux && (amd64 || arm64)

package patch

import (
	"debug/elf"
	"encoding/binary"
	"runtime"
)

// A stub does this on either architecture, in a frame that a debugger can follow:
//
//		save the parameters
//		if the condition does not hold, go to original
//	again:	make the marked call
//		if it gives EINTR, go to again
//		if it gives Decline, go to original
//		if it gives Wait: read a byte; go to done if that fails, else to again
//		if it succeeds, go to done
//		set errno, and the result to -1
//	done:	return
//	original: restore the parameters, and jump to the function
type architecture struct {
	assemble  func(stub) []byte
	slotTypes []uint32 // the relocations that fill a slot with an import
	reach     uint64   // of a direct jump
}

var native = map[string]architecture{
	"amd64": {assembleAMD64, []uint32{uint32(elf.R_X86_64_JMP_SLOT), uint32(elf.R_X86_64_GLOB_DAT)}, 1<<31 - 1},
	"arm64": {assembleARM64, []uint32{uint32(elf.R_AARCH64_JUMP_SLOT), uint32(elf.R_AARCH64_GLOB_DAT)}, 1<<27 - 1},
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

// assembler collects code. A first pass finds the labels for the second.
type assembler struct {
	code []byte
	at   [labels]int
}

func inTwoPasses(write func(*assembler)) []byte {
	var a assembler
	write(&a)
	a.code = nil
	write(&a)
	return a.code
}

func (a *assembler) define(l label)       { a.at[l] = len(a.code) }
func (a *assembler) distance(l label) int { return a.at[l] - len(a.code) }
func (a *assembler) bytes(b ...byte)      { a.code = append(a.code, b...) }
func (a *assembler) word(w uint32)        { a.code = binary.LittleEndian.AppendUint32(a.code, w) }
func (a *assembler) quad(q uint64)        { a.code = binary.LittleEndian.AppendUint64(a.code, q) }
