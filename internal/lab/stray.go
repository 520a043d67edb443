package lab

import (
	"slices"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/rxe/link"
)

// withoutStrays is a real interface without the packets for QPs that its daemon never had.
// A peer may go on sending to an earlier case, and those packets would take this one's faults.
type withoutStrays struct {
	link.Link
	// owner is nil until the daemon has started.
	owner *atomic.Pointer[daemon.Daemon]
}

func (l withoutStrays) Unwrap() link.Link { return l.Link }

func (l withoutStrays) Receive() []link.Packet {
	all, d := l.Link.Receive(), l.owner.Load()
	kept := slices.DeleteFunc(all, func(p link.Packet) bool { return d == nil || d.Stray(p) })
	if len(kept) == 0 && len(all) > 0 {
		l.Wake() // more may have arrived
	}
	return kept
}
