//go:build linux && (amd64 || arm64)

package supervisor

import (
	"strconv"

	"github.com/gorxe/gorxe/internal/uverbs"
)

// Capable reports whether the thread has a capability in its own user namespace.
func (t thread) Capable(c uverbs.Capability) bool {
	effective, _ := strconv.ParseUint(t.field("status", "CapEff"), 16, 64)
	return effective&(1<<c) != 0
}
