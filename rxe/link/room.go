package link

import (
	"cmp"
	"math"
	"time"

	"github.com/gorxe/gorxe/roce"
)

// Pacer is a [Link] that can hold its sender back, where Send would lose packets or
// leave them in a long queue on this host. A device's QPs then take turns, RC in alternation
// with UC and UD, while acknowledgements and connection management pass them. After a second
// without room the device sends anyway.
//
// This package's links hold a sender back at 2 MiB in the loop, at what leaves an interface in
// about 4 ms, at 2 ms of an in-memory cable's bandwidth, and at 8 MiB in an in-memory receiver.
type Pacer interface {
	Link
	// Room returns how many bytes of packets with that header Send should be given
	// now; a packet more does no harm. If that is none, retry says when to ask again,
	// and 0 means after the next Receive. Room never blocks.
	Room(h roce.Header) (bytes int, retry time.Duration)
}

const (
	// What Room leaves of a queue is for concurrent senders, and for packets that do not ask.
	loopRoom = queueLimit / 8
	wireRoom = queueLimit / 2

	// readerRetry is the wait for the reader of another host's queue.
	readerRetry = 50 * time.Microsecond

	unlimited = math.MaxInt32
)

var _ Pacer = (*Memory)(nil)

// room returns the room in the loop, and whether packets for h.Dst also go on the wire.
func (c *core) room(h *roce.Header) (bytes int, onWire bool) {
	v := c.view.Load()
	local := v.isLocal(h.Dst) && v.loopTarget(cmp.Or(v.holder(h.Src), v.base()), h.Dst) != nil
	if !local && !h.Dst.IsMulticast() {
		return unlimited, true
	}
	return loopRoom - int(c.loop.size.Load()), !local
}

// Room implements [Pacer]. The switch loses nothing to a host that reads its
// packets: it stops the senders, as priority flow control does.
func (m *Memory) Room(h roce.Header) (bytes int, retry time.Duration) {
	bytes, onWire := m.room(&h)
	if bytes <= 0 || !onWire {
		return bytes, 0
	}
	n, from := m.host.network, m.host
	n.mu.RLock()
	defer n.mu.RUnlock()
	for _, to := range n.receiversLocked(&h) {
		if from.reachesLocked(to) && !to.link.closed.Load() {
			bytes = min(bytes, wireRoom-int(to.link.wire.size.Load()))
		}
	}
	if bytes <= 0 {
		return bytes, readerRetry
	}
	room, retry := n.shape.Room(&from.out)
	return min(bytes, room), retry
}
