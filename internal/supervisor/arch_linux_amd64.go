package supervisor

import "golang.org/x/sys/unix"

const (
	auditArch = unix.AUDIT_ARCH_X86_64
	sysOpen   = unix.SYS_OPEN
	sysStat   = unix.SYS_STAT
	largeFile = 0o100000 // O_LARGEFILE as the kernel defines it
)
