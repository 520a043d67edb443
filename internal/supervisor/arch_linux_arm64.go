package supervisor

import "golang.org/x/sys/unix"

const (
	auditArch = unix.AUDIT_ARCH_AARCH64
	// This architecture has neither open nor stat; no call has these numbers.
	sysOpen   = 1<<30 - 1
	sysStat   = 1<<30 - 2
	largeFile = 0o400000 // O_LARGEFILE as the kernel defines it
)
