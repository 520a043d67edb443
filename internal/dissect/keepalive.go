package dissect

import (
	"net/netip"
	"sync"

	"github.com/gorxe/gorxe/roce"
)

// KeepAlives picks keep-alives and their answers from the packets of a network. The zero
// value is ready, and it is safe for concurrent use.
type KeepAlives struct {
	mu    sync.Mutex
	asked map[question]int
}

type question struct {
	src, dst netip.Addr
	psn      roce.PSN
}

// Match reports whether the next packet is one of them.
func (k *KeepAlives) Match(h *roce.Header, transport []byte) bool {
	var p roce.Packet
	if p.Parse(transport) != nil || !p.IsKeepAlive() && (p.Opcode != roce.Ack || !p.Syndrome.IsAck()) {
		return false
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if p.IsKeepAlive() {
		if k.asked == nil {
			k.asked = map[question]int{}
		}
		k.asked[question{h.Src, h.Dst, p.PSN}]++
		return true
	}
	q := question{h.Dst, h.Src, p.PSN}
	open := k.asked[q]
	if delete(k.asked, q); open > 1 {
		k.asked[q] = open - 1
	}
	return open > 0
}
