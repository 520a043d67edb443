//go:build linux && (amd64 || arm64)

package patch

import "runtime"

// StubFrame returns the frame pointer of a stub that has the stack pointer sp, or 0. The stub
// is in its marked call or, with waiting, in the C library's read. word reads the stack.
func StubFrame(sp uint64, waiting bool, word func(addr uint64) uint64) uint64 {
	const (
		savedByEnter = 64
		callerSP     = 168 // in what describeCaller pushes
		frameRecord  = 16
	)
	switch onARM := runtime.GOARCH == "arm64"; {
	case onARM && waiting:
		return 0
	case onARM:
		return sp
	case waiting:
		return max(word(sp+callerSP), frameRecord) - frameRecord
	}
	return sp + savedByEnter
}
