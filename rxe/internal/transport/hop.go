package transport

import (
	"sync/atomic"

	"github.com/gorxe/gorxe/roce"
)

// Hop is a next hop that paths share, and that may change while they use it. Its
// owner sets its state before the first use. It is safe for concurrent use.
type Hop struct {
	atomic.Pointer[HopState]
}

// HopState is a [Hop] at one moment. It never changes.
type HopState struct {
	MAC roce.MAC
	// Unroutable says that the host's route is gone, so that packets must not leave.
	Unroutable bool
	// OnUse, if set, is called for each batch.
	OnUse func()
}

// address directs a packet to the hop. A nil Hop leaves the header as it is.
func (h *Hop) address(header *roce.Header) {
	if h == nil {
		return
	}
	s := h.Load()
	if header.DstMAC = s.MAC; s.OnUse != nil {
		s.OnUse()
	}
}
