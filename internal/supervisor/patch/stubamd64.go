//go:build linux && (amd64 || arm64)

package patch

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// amd64 writes a stub's instructions. Parameter i is saved at rbp-8(i+1).
type amd64 struct{ *assembler }

// The condition codes of a jump.
const (
	jumpBelow    = 0x82
	jumpEqual    = 0x84
	jumpNotEqual = 0x85
	jumpSign     = 0x88
	jumpNotSign  = 0x89
)

// scratch is the offset from rbp, -64, of 8 free bytes.
const scratch = 0xc0

func saved(param int16) byte { return byte(-8 * (param + 1)) }

func (a amd64) jump(condition byte, to label) {
	a.bytes(0x0f, condition)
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
	case always:
		return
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
	a.jump(jumpNotEqual, original)
}

func assembleAMD64(s stub) []byte {
	return inTwoPasses(func(code *assembler) {
		a := amd64{code}
		a.bytes(0xf3, 0x0f, 0x1e, 0xfa)                         // endbr64
		a.bytes(0x55, 0x48, 0x89, 0xe5)                         // push rbp; mov rbp, rsp
		a.bytes(0x57, 0x56, 0x52, 0x51, 0x41, 0x50, 0x41, 0x51) // push rdi, rsi, rdx, rcx, r8, r9
		a.bytes(0x50, 0x50)                                     // push rax, which a variadic function reads; scratch
		a.test(s.If)

		a.define(again)
		a.load(s.Args...)
		a.setR11(Mark << 32)
		a.bytes(0x89, 0xff, 0x4c, 0x09, 0xdf) // mov edi, edi; or rdi, r11
		a.syscall(s.Number)
		a.compareResult(unix.EINTR)
		a.jump(jumpEqual, again)
		a.compareResult(Decline)
		a.jump(jumpEqual, original)
		if s.Waits {
			a.compareResult(Wait)
			a.jump(jumpNotEqual, notWaiting)
			a.load(Param(0))
			a.bytes(0x48, 0x8d, 0x75, scratch) // lea rsi, [scratch]
			a.bytes(0x6a, 1, 0x5a)             // push 1; pop rdx
			a.call(s.read)
			a.bytes(0x48, 0x85, 0xc0) // test rax, rax
			a.jump(jumpNotSign, again)
			a.jump(jumpSign, done)
		}
		a.define(notWaiting)
		a.compareResult(maxErrno)
		a.jump(jumpBelow, done)
		a.bytes(0xf7, 0xd8, 0x89, 0x45, scratch) // neg eax; mov [scratch], eax
		a.call(s.errnoLocation)
		a.bytes(0x8b, 0x4d, scratch, 0x89, 0x08) // mov ecx, [scratch]; mov [rax], ecx
		a.bytes(0x48, 0x83, 0xc8, 0xff)          // or rax, -1
		a.define(done)
		a.bytes(0xc9, 0xc3) // leave; ret

		a.define(original)
		a.bytes(0x58, 0x58)                                           // pop scratch, rax
		a.bytes(0x41, 0x59, 0x41, 0x58, 0x59, 0x5a, 0x5e, 0x5f, 0x5d) // pop r9, r8, rcx, rdx, rsi, rdi, rbp
		a.setR11(s.original)
		a.bytes(0x41, 0xff, 0xe3) // jmp r11
	})
}
