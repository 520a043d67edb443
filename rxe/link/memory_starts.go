package link

import (
	"net/netip"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/private"
)

type (
	privateMemory struct{ *Memory }
	memoryMethods = private.Methods[privateMemory]
)

// CountStart records that a device starts on the link, and returns how many have
// started before it on the network with its MAC or one of its addresses. A device
// calls it once, to keep clear of its predecessors' QP numbers.
//
// ok is false for a link from [NewLoopback]. Its addresses are the machine's, so
// other processes have them too, and it cannot count those.
func (m privateMemory) CountStart() (earlier int, ok bool) {
	h, n := m.host, m.host.network
	if h.private {
		return 0, false
	}
	addrs := []netip.Addr{gidtable.DefaultGID(m.Interface().MAC)}
	for _, p := range m.Addrs() {
		addrs = append(addrs, p.Addr())
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.starts == nil {
		n.starts = map[netip.Addr]int{}
	}
	for _, addr := range addrs {
		earlier = max(earlier, n.starts[addr])
	}
	for _, addr := range addrs {
		n.starts[addr] = earlier + 1
	}
	return earlier, true
}
