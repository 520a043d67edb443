package transport

import (
	"sync/atomic"

	"github.com/gorxe/gorxe/roce"
)

// Hop is the Ethernet address of a next hop, which may change while paths use it.
// It is safe for concurrent use.
type Hop struct {
	state atomic.Pointer[hopState]
}

type hopState struct {
	mac roce.MAC
}

// address directs a packet to the hop. A nil Hop leaves the header as it is.
func (h *Hop) address(header *roce.Header) {
	if h == nil {
		return
	}
	if s := h.state.Load(); s != nil {
		header.DstMAC = s.mac
	}
}
