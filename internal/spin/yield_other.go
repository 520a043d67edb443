//go:build !linux

package spin

import "runtime"

// Yield offers the processor to other goroutines.
func Yield() { runtime.Gosched() }
