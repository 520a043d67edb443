package maphook

import (
	"encoding/binary"
	"slices"

	"github.com/gorxe/gorxe/internal/supervisor/patch"
)

const (
	callInstruction = "\x01\x00\x00\xd4"
	lookBack        = 40
	svc             = 0xd4000001
)

// examine looks at the code before the bytes of a system call, and reports whether they
// are an instruction. The jump will replace the call, if the number in x8 is one of
// the kinds or, as in the function syscall, comes from x0.
func examine(before []byte, call uint64, _ patch.Range) (site, bool) {
	s := site{call: call, from: call}
	for end := len(before); end >= 4; end -= 4 {
		const wide, immediate = 1 << 31, 0xffff << 5
		inst := binary.LittleEndian.Uint32(before[end-4:]) &^ wide
		setsNumber := inst&^immediate == 0x52800008                             // mov w8, number
		if setsNumber && kinds[inst&immediate>>5] != "" || inst == 0x2a0003e8 { // mov w8, w0
			s.moved = words(svc)
		}
		if setsNumber {
			break
		}
	}
	return s, call%4 == 0
}

// jumpsAway reports whether a function starts with a jump through a register.
func jumpsAway(code []byte) bool {
	const register, br = 0x1f << 5, 0xd61f0000
	for inst := range slices.Chunk(code, 4) {
		if binary.LittleEndian.Uint32(inst)&^register == br {
			return true
		}
	}
	return false
}

func words(instructions ...uint32) (code []byte) {
	for _, inst := range instructions {
		code = binary.LittleEndian.AppendUint32(code, inst)
	}
	return code
}

func branch(from, to uint64) uint32 { return 0x14000000 | uint32((to-from)>>2)&0x3ffffff }

func jump(from, to uint64) []byte { return words(branch(from, to)) }

// entry returns a site's own code.
func (s site) entry(at, announce uint64) []byte {
	const restore = 0xa8c17bf0 // ldp x16, x30, [sp], 16
	return words(
		0xa9bf7bf0,                   // stp x16, x30, [sp-16]!
		1<<31|branch(at+4, announce), // bl announce
		0xb5000090,                   // if that has made the call, skip three instructions
		restore, svc, branch(at+20, s.call+4),
		restore, branch(at+28, s.call+4),
	)
}

// announce has the registers of a system call. It makes the call only if it has to report
// the result, and says so in x16. It leaves the flags alone, as a system call does.
var announce = words(
	0x51035910, 0x340003f0, // if w8 is brk, go to begin
	0x51035d10, 0x340003b0, // munmap
	0x51036110, 0x34000370, // mremap
	0x51037510, 0x34000330, // execve
	0x51031510, 0x340002f0, // shmdt
	0x5103a910, 0x340002b0, // remap_file_pages
	0x51046510, 0x34000270, // execveat
	0x51037910, 0x35000050, 0x37200203, // mmap with MAP_FIXED
	0x51031110, 0x35000050, 0x377001a2, // shmat with SHM_REMAP
	0x5103a510, 0x35000130, // madvise with
	0x51001050, 0x34000130, // MADV_DONTNEED,
	0x51002450, 0x340000f0, // MADV_REMOVE,
	0x51006050, 0x340000b0, // MADV_DONTNEED_LOCKED
	0x51019850, 0x34000070, // or MADV_GUARD_INSTALL
	0xd2800010, 0xd65f03c0, // mov x16, 0; ret

	0xa9bc07e0, 0xa9010fe2, 0xa90217e4, 0xf9001be8, // begin: save x0 to x5, and x8
	0xaa0403e5, 0xaa0303e4, 0xaa0203e3, // mov x5, x4; mov x4, x3; mov x3, x2
	0x2a0803e2, 0x72a00002|Advice>>16<<5, // mov w2, w8|Advice
	0x51035910, 0x34000070, // for brk
	0x51031510, 0x35000050, 0xd2800001, // and shmdt, clear x1, which valgrind would find undefined
	0xd2801d28, 0xf94003e0, svc, // madvise
	0x91001010, 0xb4ffffb0, // again after EINTR
	0x8aa0fc10,                                     // x16 = max(x0, 0): the token
	0xa94007e0, 0xa9410fe2, 0xa94217e4, 0xf9401be8, // restore x0 to x5, and x8
	0xb40001f0, // without a token, go to done

	svc,                    // the call itself
	0xf90003e0, 0xaa1003e1, // save the result as x0; mov x1, x16
	0x529fffe2, 0x72a00002|Advice>>16<<5, // mov w2, Advice|0xffff
	0xd2801d28, 0xf94003e0, svc, // madvise
	0x91001010, 0xb4ffffb0, // again after EINTR
	0xa94007e0, 0xf9400be2, 0xf9401be8, // restore x0 to x2, and x8
	0xd2800030, // mov x16, 1

	0x910103ff, 0xd65f03c0, // done: add sp, sp, 64; ret
)
