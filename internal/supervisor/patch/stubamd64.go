//go:build linux && (amd64 || arm64)

package patch

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// amd64 writes a stub's instructions. Parameter i is saved at rbp-8(i+1).
type amd64 struct{ *assembler }

// scratch is the offset from rbp, -64, of 8 free bytes.
const scratch = 0xc0

func saved(param int16) byte { return byte(-8 * (param + 1)) }

func (a amd64) jump(on outcome, to label) {
	a.bytes(0x0f, [...]byte{equal: 0x84, notEqual: 0x85, noError: 0x82, negative: 0x88, notNegative: 0x89}[on])
	a.word(uint32(a.distance(to) - 4))
}

func (a amd64) compareResult(errno syscall.Errno) {
	a.bytes(0x48, 0x3d) // cmp rax, -errno
	a.word(-uint32(errno))
}

func (a amd64) setR11(value uint64) {
	a.bytes(0x49, 0xbb)
	a.quad(value)
}

func (a amd64) call(addr uint64) {
	a.setR11(addr)
	a.bytes(0x41, 0xff, 0xd3) // call r11
}

func (a amd64) tailCall(addr uint64) {
	a.setR11(addr)
	a.bytes(0x41, 0xff, 0xe3) // jmp r11
}

// load sets the registers of a system call's arguments.
func (a amd64) load(args ...Arg) {
	registers := []byte{7, 6, 2, 10, 8, 9} // rdi, rsi, rdx, r10, r8, r9
	for i, arg := range args {
		high, low := registers[i]>>3, registers[i]&7
		if arg.constant {
			a.bytes(0x48|high, 0xc7, 0xc0|low) // mov register, value
			a.word(uint32(int32(arg.value)))
		} else {
			a.bytes(0x48|high<<2, 0x8b, 0x45|low<<3, saved(arg.value)) // mov register, [saved]
		}
	}
}

func (a amd64) syscall(number uint32) {
	a.bytes(0xb8) // mov eax, number
	a.word(number)
	a.bytes(0x0f, 0x05)
}

func (a amd64) test(c Condition) {
	switch c.kind {
	case equals:
		a.bytes(0x81, 0x7d, saved(c.param)) // cmp dword [saved], value
		a.word(c.value)
	case readOnly:
		a.load(Param(0), Const(unix.F_GETFL))
		a.syscall(unix.SYS_FCNTL)
		a.bytes(0xa8, unix.O_ACCMODE) // test al, O_ACCMODE; -EBADF has such bits too
	case socketProtocol:
		a.setR11(4<<32 | uint64(^c.value))
		a.bytes(0x4c, 0x89, 0x5d, scratch) // mov [scratch], r11: another value, and its length
		a.load(Param(0), Const(unix.SOL_SOCKET), Const(unix.SO_PROTOCOL))
		a.bytes(0x4c, 0x8d, 0x55, scratch)   // lea r10, [scratch]
		a.bytes(0x4c, 0x8d, 0x45, scratch+4) // lea r8, [scratch+4]
		a.syscall(unix.SYS_GETSOCKOPT)
		a.bytes(0x81, 0x7d, scratch) // cmp dword [scratch], value
		a.word(c.value)
	}
}

func (a amd64) wait(s stub) {
	onBuffer := func(function uint64) {
		a.bytes(0x48, 0x8d, 0xbd) // lea rdi, [scratch-cleanupSpace]
		a.word(1<<32 - 64 - cleanupSpace)
		a.call(function)
	}
	if c := s.cleanup; c != nil {
		a.bytes(0x48, 0x81, 0xec) // sub rsp, cleanupSpace
		a.word(cleanupSpace)
		a.bytes(0x31, 0xf6) // xor esi, esi
		onBuffer(c.setjmp)
		a.bytes(0x85, 0xc0) // test eax, eax
		a.jump(equal, notCancelled)
		onBuffer(c.unregister)
		a.bytes(0xc9)     // leave
		a.load(Const(-1)) // PTHREAD_CANCELED
		a.tailCall(c.exit)
		a.define(notCancelled)
		onBuffer(c.register)
	}
	a.describeCaller()
	a.load(Param(0))
	a.bytes(0x48, 0x8d, 0x75, scratch) // lea rsi, [scratch]
	a.bytes(0x6a, 1, 0x5a)             // push 1; pop rdx
	a.call(s.read)
	if c := s.cleanup; c != nil {
		a.bytes(0x48, 0x89, 0x45, scratch) // mov [scratch], rax
		onBuffer(c.unregister)
		a.bytes(0x48, 0x8b, 0x45, scratch) // mov rax, [scratch]
	}
	a.bytes(0x48, 0x8d, 0x65, scratch) // lea rsp, [scratch]
	a.bytes(0x48, 0x85, 0xc0)          // test rax, rax
}

// describeCaller lets gdb show the callers of a thread that waits. Where there is no
// unwind table gdb takes the top of the stack for a return address, and the only
// frame that it knows by its code alone is that of a signal. So this pushes one,
// which is never returned to.
func (a amd64) describeCaller() {
	a.bytes(0x50, 0xff, 0x75, 8)                            // push padding, and the caller's rip
	a.bytes(0x48, 0x8d, 0x45, 16, 0x50)                     // push its rsp
	a.bytes(0x50, 0x50, 0x50, 0x53, 0xff, 0x75, 0)          // push three that are dead, rbx and its rbp
	a.bytes(0x50, 0x50)                                     // push two more
	a.bytes(0x41, 0x57, 0x41, 0x56, 0x41, 0x55, 0x41, 0x54) // push r15, r14, r13, r12
	a.bytes(0x48, 0x83, 0xec, 4*8+40)                       // sub rsp: r11 to r8, and the head of a ucontext_t
	a.bytes(0x48, 0x8d, 0x05, 3, 0, 0, 0, 0x50)             // push the address after the next jump
	a.bytes(0xeb, 9)                                        // jmp over what follows
	a.bytes(0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05)      // mov rax, SYS_rt_sigreturn; syscall
}

func (a amd64) enter() {
	a.bytes(0xf3, 0x0f, 0x1e, 0xfa)                         // endbr64
	a.bytes(0x55, 0x48, 0x89, 0xe5)                         // push rbp; mov rbp, rsp
	a.bytes(0x57, 0x56, 0x52, 0x51, 0x41, 0x50, 0x41, 0x51) // push rdi, rsi, rdx, rcx, r8, r9
	a.bytes(0x50, 0x50)                                     // push rax, which a variadic function reads; scratch
}

func (a amd64) leave() { a.bytes(0xc9, 0xc3) } // leave; ret

func (a amd64) markedCall(c Call) {
	a.load(c.Args...)
	a.setR11(Mark << 32)
	a.bytes(0x89, 0xff, 0x4c, 0x09, 0xdf) // mov edi, edi; or rdi, r11
	a.syscall(c.Number)
}

func (a amd64) fail(errnoLocation uint64) {
	a.bytes(0xf7, 0xd8, 0x89, 0x45, scratch) // neg eax; mov [scratch], eax
	a.call(errnoLocation)
	a.bytes(0x8b, 0x4d, scratch, 0x89, 0x08) // mov ecx, [scratch]; mov [rax], ecx
	a.bytes(0x48, 0x83, 0xc8, 0xff)          // or rax, -1
}

func (a amd64) passOn(function uint64) {
	a.bytes(0x58, 0x58)                                           // pop scratch, rax
	a.bytes(0x41, 0x59, 0x41, 0x58, 0x59, 0x5a, 0x5e, 0x5f, 0x5d) // pop r9, r8, rcx, rdx, rsi, rdi, rbp
	a.tailCall(function)
}
