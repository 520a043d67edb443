package daemon

import (
	"slices"

	"github.com/gorxe/gorxe/rxe/link"
)

// Stray reports whether a packet is for a QP number that none of the daemon's devices has handed out.
func (d *Daemon) Stray(p link.Packet) bool {
	return !slices.ContainsFunc(d.slots, func(s *slot) bool { return s.shared || !s.current().Switch.Stray(&p) })
}
