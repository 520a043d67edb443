package maphook

import (
	"bytes"
	"encoding/binary"
	"slices"

	"golang.org/x/arch/x86/x86asm"

	"github.com/gorxe/gorxe/internal/supervisor/patch"
)

const (
	callInstruction = "\x0f\x05"
	// lookBack is enough for decoding, from wherever it starts, to fall into step with the instructions.
	lookBack = 128
	jumpSize = 5
	// lastArgument is the instruction before the call in the function syscall, and in valgrind's: mov r9, [rsp+8].
	lastArgument = "\x4c\x8b\x4c\x24\x08"
)

// movable are instructions that do the same at any address, unless an operand is relative to that.
var movable = []x86asm.Op{x86asm.MOV, x86asm.MOVSXD, x86asm.MOVZX, x86asm.LEA, x86asm.XOR, x86asm.OR}

// examine looks at the code before the bytes of a system call, and reports whether
// they are an instruction. The jump will replace the instruction that sets the call's number.
func examine(before []byte, call uint64, text patch.Range) (site, bool) {
	var instructions []x86asm.Inst
	code, next := slices.Concat(before, []byte(callInstruction), make([]byte, 16)), 0
	for next < len(before) {
		inst, err := x86asm.Decode(code[next:], 64)
		if err != nil {
			inst = x86asm.Inst{Len: 1}
		}
		instructions, next = append(instructions, inst), next+inst.Len
	}
	s := site{call: call}
	if next != len(before) {
		return s, false
	}
	const farthest = 6
	for _, inst := range slices.Backward(instructions[max(len(instructions)-farthest, 0):]) {
		next -= inst.Len
		rest := before[next:]
		if s.from = call - uint64(len(rest)); inst.Len == jumpSize {
			operand := binary.LittleEndian.Uint32(rest[1:])
			target := s.from + jumpSize + uint64(int32(operand))
			if rest[0] == 0xb8 && kinds[operand] != "" || string(rest) == lastArgument {
				s.moved = rest
			}
			s.diverted = inst.Op == x86asm.JMP && (target < text.Start || target >= text.End)
		}
		if s.hooked() || !slices.Contains(movable, inst.Op) || inst.PCRel != 0 {
			break
		}
	}
	return s, true
}

// jumpsAway reports whether a function starts with a jump, which may first load its target.
func jumpsAway(code []byte) bool {
	code = bytes.TrimPrefix(code, []byte("\xf3\x0f\x1e\xfa")) // endbr64
	inst, _ := x86asm.Decode(code, 64)
	if inst.Op == x86asm.MOV {
		inst, _ = x86asm.Decode(code[inst.Len:], 64)
	}
	return inst.Op == x86asm.JMP
}

func jump(from, to uint64) []byte {
	return binary.LittleEndian.AppendUint32([]byte{0xe9}, uint32(to-from-jumpSize))
}

// entry returns a site's own code: what was moved; lea rcx, [the call]; jmp announce.
func (s site) entry(at, announce uint64) []byte {
	code := slices.Concat(s.moved, []byte{0x48, 0x8d, 0x0d})
	code = binary.LittleEndian.AppendUint32(code, uint32(s.call-at-uint64(len(code))-4))
	return append(code, jump(at+uint64(len(code)), announce)...)
}

// announce has the registers of a system call, and in rcx, which that would destroy, the
// address of its instruction. It goes on there unless it has to report the result. So a
// call that blocks or makes a thread runs where debuggers and unwinders expect it.
var announce = []byte{
	0x83, 0xf8, 0x0c, 0x74, 0x53, // if eax is brk, go to begin
	0x83, 0xf8, 0x0b, 0x74, 0x4e, // munmap
	0x83, 0xf8, 0x19, 0x74, 0x49, // mremap
	0x83, 0xf8, 0x3b, 0x74, 0x44, // execve
	0x83, 0xf8, 0x43, 0x74, 0x3f, // shmdt
	0x3d, 0xd8, 0x00, 0x00, 0x00, 0x74, 0x38, // remap_file_pages
	0x3d, 0x42, 0x01, 0x00, 0x00, 0x74, 0x31, // execveat
	0x83, 0xf8, 0x09, 0x75, 0x06, 0x41, 0xf6, 0xc2, 0x10, 0x75, 0x26, // mmap with MAP_FIXED
	0x83, 0xf8, 0x1e, 0x75, 0x05, 0xf6, 0xc6, 0x40, 0x75, 0x1c, // shmat with SHM_REMAP
	0x83, 0xf8, 0x1c, 0x75, 0x14, // madvise with
	0x83, 0xfa, 0x04, 0x74, 0x12, // MADV_DONTNEED,
	0x83, 0xfa, 0x09, 0x74, 0x0d, // MADV_REMOVE,
	0x83, 0xfa, 0x18, 0x74, 0x08, // MADV_DONTNEED_LOCKED
	0x83, 0xfa, 0x66, 0x74, 0x03, // or MADV_GUARD_INSTALL
	0x3e, 0xff, 0xe1, // notrack jmp rcx

	0x48, 0x8d, 0x64, 0x24, 0x80, // begin: lea rsp, [rsp-128], past the red zone
	0x51, 0x50, 0x56, 0x52, 0x41, 0x52, 0x41, 0x50, 0x41, 0x51, // push rcx, rax, rsi, rdx, r10, r8, r9
	0x4d, 0x89, 0xc1, 0x4d, 0x89, 0xd0, 0x49, 0x89, 0xd2, // mov r9, r8; mov r8, r10; mov r10, rdx
	0x8d, 0x90, 0x00, 0x00, Advice >> 16 & 0xff, Advice >> 24, // lea edx, [rax+Advice]
	0x83, 0xf8, 0x0c, 0x74, 0x05, // for brk
	0x83, 0xf8, 0x43, 0x75, 0x02, 0x31, 0xf6, // and shmdt, clear rsi, which valgrind would find undefined
	0xb8, 0x1c, 0x00, 0x00, 0x00, 0x0f, 0x05, // madvise
	0x48, 0x83, 0xf8, 0xfc, 0x74, 0xf3, // again after EINTR
	0x48, 0x89, 0xc1, // mov rcx, rax: the token
	0x41, 0x59, 0x41, 0x58, 0x41, 0x5a, 0x5a, 0x5e, 0x58, // pop r9, r8, r10, rdx, rsi, rax
	0x48, 0x85, 0xc9, 0x7e, 0x27, // unless the token is positive, go to done

	0x57, 0x56, 0x52, 0x51, // push rdi, rsi, rdx, rcx
	0x0f, 0x05, // the call itself
	0x5e, 0x48, 0x89, 0xc7, // pop rsi; mov rdi, rax
	0xba, 0xff, 0xff, Advice >> 16 & 0xff, Advice >> 24, // mov edx, Advice|0xffff
	0xb8, 0x1c, 0x00, 0x00, 0x00, 0x0f, 0x05, // madvise
	0x48, 0x83, 0xf8, 0xfc, 0x74, 0xf3, // again after EINTR
	0x48, 0x89, 0xf8, 0x5a, 0x5e, 0x5f, // mov rax, rdi; pop rdx, rsi, rdi
	0x48, 0x83, 0x04, 0x24, 0x02, // add qword [rsp], 2: go on after the instruction

	0x59, 0x48, 0x8d, 0xa4, 0x24, 0x80, 0x00, 0x00, 0x00, // done: pop rcx; lea rsp, [rsp+128]
	0x3e, 0xff, 0xe1, // notrack jmp rcx
}
