package spin

import "golang.org/x/sys/unix"

// Yield offers the processor to other threads.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
