package callstack

import (
	"runtime"
	"slices"
	"strings"
)

func hasPrefix(s string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(s, p) })
}

func isRDMACore(object string) bool {
	return hasPrefix(object, "libibverbs.so", "librdmacm.so", "librxe-rdmav")
}

// isSystem reports whether a file is the C library or one of rdma-core's, or a tool of Valgrind,
// which makes the program's calls from a stack of its own.
func isSystem(object string) bool {
	return isRDMACore(object) || strings.HasSuffix(object, "-"+runtime.GOARCH+"-linux") ||
		hasPrefix(object, "libc.so", "libc-2.", "libpthread", "ld-linux", "ld-musl")
}

// inHeader reports whether a frame is one of the inline functions of rdma-core's headers.
func inHeader(f Frame) bool {
	return strings.HasSuffix(f.File, "/infiniband/verbs.h") || strings.HasSuffix(f.File, "/rdma/rdma_verbs.h")
}

// split returns the library function that the program has called, and the program's frames.
func split(stack []Frame) (function string, own []Frame) {
	first := 0
	if !slices.ContainsFunc(stack, func(f Frame) bool { return isRDMACore(f.Object) }) {
		// If rdma-core is linked in, only its names tell it from the program.
		for i := 0; i < len(stack) && stack[i].Line == 0; i++ {
			if hasPrefix(strings.TrimLeft(stack[i].Function, "_"), "ibv_", "rdma_") {
				first = i + 1
			}
		}
	}
	for first < len(stack) && (isSystem(stack[first].Object) || inHeader(stack[first])) {
		first++
	}
	if first > 0 {
		function = strings.TrimLeft(stack[first-1].Function, "_")
	}
	return function, stack[first:]
}
