package rxe

import (
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

const (
	firstQPN = 17 // as in the kernel, which keeps the lower ones for itself
	maxQPN   = 1<<24 - 1
)

// startingQPN returns the number from which a new device on l counts its QPs.
//
// Peers may still be sending to the QPs of an earlier device at the same address,
// and nothing but the number tells those packets from new ones. So the start is
// random, except on an in-memory network, where it follows from the number of
// earlier devices and a test sees the same numbers in every run.
func startingQPN(l link.Link) uint32 {
	const (
		span = roce.MulticastQPN - firstQPN
		// step is span divided by the golden ratio, which keeps all starts far apart.
		step = span * 618_034 / 1_000_000
	)
	offset := random()
	if m, ok := link.Find[*link.Memory](l); ok {
		if earlier, ok := private.Of(m).CountStart(); ok {
			offset = uint64(earlier) * step
		}
	}
	return firstQPN + uint32(offset%span)
}

// nextQPNLocked returns a free number, of which MaxObjects always leaves some.
func (d *Device) nextQPNLocked() uint32 {
	for {
		d.lastQPN = max((d.lastQPN+1)%roce.MulticastQPN, firstQPN)
		if d.qps[d.lastQPN] == nil {
			return d.lastQPN
		}
	}
}

// removeQP frees a QP's number. With LowestQPN, no number up to lastQPN is free.
func (d *Device) removeQP(num uint32) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if delete(d.qps, num); d.cfg.LowestQPN {
		d.lastQPN = min(d.lastQPN, num-1)
	}
}
