//go:build linux && (amd64 || arm64)

package supervisor

import (
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/supervisor/patch"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// markDoorbells makes ibv_post_send wait until the device has seen the request, which a strict
// device needs to know what a buffer held then. The provider writes nothing but doorbells.
// One that is linked into its program keeps the ordinary doorbell.
func (p *Process) markDoorbells(t thread) {
	process, err := patch.Open(int(t))
	if err == nil {
		defer process.Close()
		for _, o := range process.Objects {
			if err == nil && strings.HasPrefix(filepath.Base(o.Path), "librxe") {
				err = o.Hook("write", patch.Call{Number: unix.SYS_WRITE})
			}
		}
	}
	if err != nil {
		p.warn(t, "may change a send buffer unnoticed, because its posts cannot be intercepted: %v", explainExhaustion(err))
	}
}

// doorbell answers a marked write to a verbs descriptor.
func (p *Process) doorbell(c *call, f *file) {
	written := make([]byte, abi.DoorbellSize)
	if c.args[2] != abi.DoorbellSize || c.read(c.args[1], written) != nil {
		c.decline()
		return
	}
	p.later(c, func(c *call) {
		p.backend.Do(uverbs.Request{Action: uverbs.Doorbell, File: f.id, Value: written})
		c.succeed(len(written))
	})
}
