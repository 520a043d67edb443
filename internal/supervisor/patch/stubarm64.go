//go:build linux && (amd64 || arm64)

package patch

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// arm64 writes a stub's instructions. Parameter i is saved at x29+16+8i, and
// x29+64 has 8 free bytes.
type arm64 struct{ *assembler }

// The register that holds addresses and constants. A function that a branch
// through it enters is taken as called.
const x16 = 16

func (a arm64) jump(on outcome, to label) {
	code := [...]uint32{equal: 0, notEqual: 1, noError: 3, negative: 4, notNegative: 5}[on]
	a.word(0x54000000 | uint32(a.distance(to)/4)&0x7ffff<<5 | code)
}

func (a arm64) compareResult(errno syscall.Errno) {
	a.word(0xb100001f | uint32(errno)<<10) // cmn x0, errno
}

func (a arm64) set(register uint32, value uint64) {
	a.word(0xd2800000 | uint32(value&0xffff)<<5 | register) // movz
	for part := uint32(1); part < 4; part++ {
		if bits := uint32(value >> (16 * part) & 0xffff); bits != 0 {
			a.word(0xf2800000 | part<<21 | bits<<5 | register) // movk
		}
	}
}

func (a arm64) call(addr uint64) {
	a.set(x16, addr)
	a.word(0xd63f0200) // blr x16
}

func (a arm64) tailCall(addr uint64) {
	a.set(x16, addr)
	a.word(0xd61f0200) // br x16
}

func (a arm64) loadOne(register uint32, arg Arg) {
	if arg.constant {
		a.set(register, uint64(int64(arg.value)))
	} else {
		a.word(0xf94003a0 | uint32(2+arg.value)<<10 | register) // ldr register, [saved]
	}
}

// load sets the registers of a system call's arguments.
func (a arm64) load(args ...Arg) {
	for i, arg := range args {
		a.loadOne(uint32(i), arg)
	}
}

func (a arm64) syscall(number uint32) {
	a.set(8, uint64(number))
	a.word(0xd4000001) // svc 0
}

func (a arm64) test(c Condition) {
	const compare = 0x6b10001f // cmp w0, w16
	switch c.kind {
	case equals:
		a.loadOne(0, Param(c.param))
		a.set(x16, uint64(c.value))
		a.word(compare)
	case readOnly:
		a.load(Param(0), Const(unix.F_GETFL))
		a.syscall(unix.SYS_FCNTL)
		a.word(0x7200041f) // tst w0, O_ACCMODE; -EBADF has such bits too
	case socketProtocol:
		a.set(x16, 4<<32|uint64(^c.value))
		a.word(0xf90023f0) // str x16, [sp+64]: another value, and its length
		a.load(Param(0), Const(unix.SOL_SOCKET), Const(unix.SO_PROTOCOL))
		a.word(0x910103e3) // add x3, sp, 64
		a.word(0x910113e4) // add x4, sp, 68
		a.syscall(unix.SYS_GETSOCKOPT)
		a.word(0xb94043e0) // ldr w0, [sp+64]
		a.set(x16, uint64(c.value))
		a.word(compare)
	}
}

const dropFrame = 0xa8c57bfd // ldp x29, x30, [sp], 80

func (a arm64) wait(s stub) {
	const dropBuffer = 0x910003bf // mov sp, x29
	onBuffer := func(function uint64) {
		a.word(0x910003e0) // mov x0, sp
		a.call(function)
	}
	if c := s.cleanup; c != nil {
		a.word(0xd10003ff | cleanupSpace<<10) // sub sp, sp, cleanupSpace
		a.set(1, 0)
		onBuffer(c.setjmp)
		a.word(0x7100001f) // cmp w0, 0
		a.jump(equal, notCancelled)
		onBuffer(c.unregister)
		a.word(dropBuffer)
		a.word(dropFrame)
		a.load(Const(-1)) // PTHREAD_CANCELED
		a.tailCall(c.exit)
		a.define(notCancelled)
		onBuffer(c.register)
	}
	a.load(Param(0))
	a.word(0x910103a1) // add x1, x29, 64
	a.set(2, 1)
	a.call(s.read)
	if c := s.cleanup; c != nil {
		a.word(0xf90023a0) // str x0, [x29+64]
		onBuffer(c.unregister)
		a.word(0xf94023a0) // ldr x0, [x29+64]
		a.word(dropBuffer)
	}
	a.word(0xf100001f) // cmp x0, 0
}

func (a arm64) enter() {
	a.word(0xd503245f) // bti c
	a.word(0xa9bb7bfd) // stp x29, x30, [sp-80]!
	a.word(0x910003fd) // mov x29, sp
	a.word(0xa90107e0) // stp x0, x1, [sp+16]
	a.word(0xa9020fe2) // stp x2, x3, [sp+32]
	a.word(0xa90317e4) // stp x4, x5, [sp+48]
}

func (a arm64) leave() {
	a.word(dropFrame)
	a.word(0xd65f03c0) // ret
}

func (a arm64) markedCall(c Call) {
	a.load(c.Args...)
	a.word(0xf2c00000 | Mark&0xffff<<5) // movk x0, lsl 32
	a.word(0xf2e00000 | Mark>>16<<5)    // movk x0, lsl 48
	a.syscall(c.Number)
}

func (a arm64) fail(errnoLocation uint64) {
	a.word(0x4b0003e0) // neg w0, w0
	a.word(0xb90043e0) // str w0, [sp+64]
	a.call(errnoLocation)
	a.word(0xb94043e1) // ldr w1, [sp+64]
	a.word(0xb9000001) // str w1, [x0]
	a.word(0x92800000) // mov x0, -1
}

func (a arm64) passOn(function uint64) {
	a.word(0xa94107e0) // ldp x0, x1, [sp+16]
	a.word(0xa9420fe2) // ldp x2, x3, [sp+32]
	a.word(0xa94317e4) // ldp x4, x5, [sp+48]
	a.word(dropFrame)
	a.tailCall(function)
}
