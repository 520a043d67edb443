//go:build linux && (amd64 || arm64)

package supervisor

import (
	"golang.org/x/net/bpf"

	"github.com/gorxe/gorxe/internal/supervisor/patch"
)

// ifMarked runs body for a call that one of package patch's stubs makes.
func ifMarked(body ...bpf.Instruction) []bpf.Instruction {
	return append([]bpf.Instruction{bpf.LoadAbsolute{Off: dataArgs + 4, Size: 4}}, ifEqual(patch.Mark, body)...)
}

func (c *call) marked() bool { return c.args[0]>>32 == patch.Mark }

// decline lets a call that concerns no device go its ordinary way.
func (c *call) decline() {
	if c.marked() {
		c.fail(patch.Decline)
	} else {
		c.pass()
	}
}
