package supervisor

import (
	"debug/elf"

	"golang.org/x/sys/unix"
)

const (
	elfMachine = elf.EM_X86_64
	auditArch  = unix.AUDIT_ARCH_X86_64
	sysOpen    = unix.SYS_OPEN
	sysStat    = unix.SYS_STAT
	largeFile  = 0o100000 // O_LARGEFILE as the kernel defines it
)

// idleCode closes all descriptors but standard input, reads a byte of that, and exits.
var idleCode = []byte{
	0xbf, 1, 0, 0, 0, // mov edi, 1
	0xbe, 0xff, 0xff, 0xff, 0xff, // mov esi, -1
	0x31, 0xd2, // xor edx, edx
	0xb8, unix.SYS_CLOSE_RANGE & 0xff, unix.SYS_CLOSE_RANGE >> 8, 0, 0, // mov eax, SYS_CLOSE_RANGE
	0x0f, 0x05, // syscall
	0x31, 0xff, // xor edi, edi
	0x48, 0x89, 0xe6, // mov rsi, rsp
	0xba, 1, 0, 0, 0, // mov edx, 1
	0xb8, unix.SYS_READ, 0, 0, 0, // mov eax, SYS_READ
	0x0f, 0x05, // syscall
	0xb8, unix.SYS_EXIT, 0, 0, 0, // mov eax, SYS_EXIT
	0x0f, 0x05, // syscall
}
