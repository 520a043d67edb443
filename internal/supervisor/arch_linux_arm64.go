package supervisor

import (
	"debug/elf"

	"golang.org/x/sys/unix"
)

const (
	elfMachine = elf.EM_AARCH64
	auditArch  = unix.AUDIT_ARCH_AARCH64
	// This architecture has neither open nor stat; no call has these numbers.
	sysOpen   = 1<<30 - 1
	sysStat   = 1<<30 - 2
	largeFile = 0o400000 // O_LARGEFILE as the kernel defines it
)

// idleCode reads a byte of standard input, and exits.
var idleCode = []byte{
	0x00, 0x00, 0x80, 0xd2, // mov x0, #0
	0xe1, 0x03, 0x00, 0x91, // mov x1, sp
	0x22, 0x00, 0x80, 0xd2, // mov x2, #1
	0xe8, 0x07, 0x80, 0xd2, // mov x8, #63 (read)
	0x01, 0x00, 0x00, 0xd4, // svc #0
	0xa8, 0x0b, 0x80, 0xd2, // mov x8, #93 (exit)
	0x01, 0x00, 0x00, 0xd4, // svc #0
}
