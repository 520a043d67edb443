package link

import (
	"encoding/binary"
	"hash/maphash"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// A packet socket gets its frames ahead of the host's firewall. So every UD packet,
// which is the only kind that a stranger can have acted on, must also come out of the
// host's IP stack:
//
//	wire ──► packet socket ───────────────────────────► guard ──► batch
//	  └────► tc, netfilter, rp_filter ──► UDP port 4791 ──┘
//
// The packet socket is always first. If the stack's copy is not there yet, the guard
// holds the packet until it is, or for holdTime. Other packets do not wait for it.

// Verdict is what the host's own network makes of a received packet. A device drops
// a packet that is not admitted, and counts it under the reason.
type Verdict uint8

// The verdicts. Only a [Socket] gives any but the first.
const (
	// VerdictAdmitted is also the verdict on a packet that was not checked.
	VerdictAdmitted Verdict = iota
	// VerdictFiltered means that the host's IP stack did not deliver the packet within 100 ms.
	// Causes are a netfilter, tc or IPsec rule, rp_filter, a wrong UDP checksum, and a GID whose
	// address the interface lacks. That can be GID 0, where IPv6 is off or its link-local
	// address is not made from the MAC.
	VerdictFiltered
	// VerdictNoRouteBack means that the link has no route to the sender, or a blackhole,
	// unreachable or prohibit route. An IPv6 link-local sender needs none.
	VerdictNoRouteBack
	// VerdictPortFull means that UDP port 4791 had no room for the stack's copy. A sender
	// that was admitted during the last second is admitted then too.
	VerdictPortFull
	// VerdictNeedsIPsec means that an IPsec policy covers the sender of an RC or UC packet.
	// The verdicts before it are given only to UD packets.
	VerdictNeedsIPsec
)

// String returns a name such as "filtered".
func (v Verdict) String() string {
	return nameOf(v, "Verdict", []string{"admitted", "filtered", "no-route-back", "port-full", "needs-ipsec"})
}

const (
	// holdTime is how long the stack may take over a packet. It is also the period of
	// the guard's timer, and how long a route counts at most.
	holdTime = 100 * time.Millisecond
	// senderTime is how long a sender counts as known after a packet that was delivered.
	senderTime = time.Second

	maxHeld      = 1024
	maxHeldBytes = 4 << 20
	maxSenders   = 4096
	// maxCopies is more than the frames that the packet socket can hold.
	maxCopies = 1 << 16
	// maxLookups bounds, for each holdTime, the routes looked up for undelivered packets.
	maxLookups = 64
)

// hostStack is the host's own network, as a guard asks it.
type hostStack interface {
	// collect passes on some of the datagrams that the stack has delivered, oldest
	// first, and returns how many more it had no room for.
	collect(each func(src netip.AddrPort, dst netip.Addr, data []byte)) (lost int)
	// canAsk reports whether collect covers the interface with that index.
	canAsk(iface int) bool
	// wakeOnDelivery says whether a datagram for collect ends a Wait.
	wakeOnDelivery(on bool)
	// caughtUp reports whether every frame that has arrived was received.
	caughtUp() bool
	routeBack(f flow) returnPath
}

// flow is a sender, with the address and the interface that it sends to.
type flow struct {
	src, dst netip.Addr
	iface    int
}

type returnPath struct {
	exists bool
	// sibling is the MAC of the interface, if the sender is another one of this host.
	sibling roce.MAC
}

// flowState is what a guard remembers of a flow.
type flowState struct {
	returnPath
	lookedUp, delivered time.Time
}

// heldPacket owns its data, whose buffer a later one reuses.
type heldPacket struct {
	Packet
	digest uint64
	since  time.Time
	gone   bool // it is in the batch
}

// guard gives UD packets their [Verdict]. Only Receive uses it, except for its atomics.
type guard struct {
	stack hostStack
	// due asks for a look at the stack and the clock, even without a datagram.
	due atomic.Bool
	// sawSibling says that a packet was admitted because it came from this host.
	sawSibling atomic.Bool

	seed   maphash.Seed
	record func(netip.AddrPort, netip.Addr, []byte) // addCopy, bound once so as not to allocate
	copies map[uint64]int32                         // of the stack's, by digest, that no packet has matched
	added  bool                                     // to copies, in this batch
	lost   int                                      // copies that there was no room for
	flows  map[flow]flowState

	held      []heldPacket
	heldBytes int
	out       []Packet

	now      time.Time
	timer    *time.Timer
	nextTick time.Time // zero while the timer is stopped
	active   bool      // a datagram has come since the last tick
	lookups  int
}

// init makes g ready. wake must lead to a call of screen.
func (g *guard) init(stack hostStack, wake func()) {
	g.stack, g.seed, g.record = stack, maphash.MakeSeed(), g.addCopy
	g.timer = time.AfterFunc(time.Hour, func() {
		g.due.Store(true)
		wake()
	})
	g.timer.Stop()
}

func isDatagram(p *Packet) bool {
	return len(p.Data) >= minSegment && roce.Opcode(p.Data[0]).Service() == roce.ServiceUD && !p.Looped
}

func hasDatagram(batch []Packet) bool {
	for i := range batch {
		if isDatagram(&batch[i]) {
			return true
		}
	}
	return false
}

func isForQP1(p *Packet) bool {
	const destQPAt = 4
	return binary.BigEndian.Uint32(p.Data[destQPAt:])&(1<<24-1) == roce.GSIQPN
}

// isRequest reports whether a packet for QP1 asks for a connection or a service's QP.
func isRequest(p *Packet) bool {
	var packet roce.Packet
	if packet.Parse(p.Data) != nil {
		return false
	}
	attribute, _ := mad.Peek(packet.Payload) // The device counts what is malformed.
	return attribute == mad.AttrREQ || attribute == mad.AttrSIDRREQ
}

// screen returns the batch without the datagrams that must wait, and after those
// whose wait is over. The result is valid until the next call.
func (g *guard) screen(batch []Packet) []Packet {
	datagrams := hasDatagram(batch)
	if !datagrams && len(g.held) == 0 && !g.due.Load() {
		return batch
	}
	g.due.Store(false)
	g.now, g.out, g.active = time.Now(), g.out[:0], g.active || datagrams
	g.compact()
	if !datagrams && (len(g.copies) > 0 || g.lost > 0) && g.stack.caughtUp() {
		clear(g.copies) // Their packets would have come before them.
		g.lost = 0
	}
	g.added = false
	lost := g.stack.collect(g.record)
	g.lost += lost
	ticked := !g.nextTick.IsZero() && !g.now.Before(g.nextTick)
	if g.added || lost > 0 || ticked {
		g.release()
	}
	for i := range batch {
		if p := &batch[i]; isDatagram(p) {
			g.arrive(p)
		} else {
			g.out = append(g.out, *p)
		}
	}
	g.schedule(ticked)
	return g.out
}

// digest is unpredictable, so no sender can make one packet stand for another.
func (g *guard) digest(src netip.AddrPort, dst netip.Addr, data []byte) uint64 {
	return maphash.Comparable(g.seed, struct {
		src, dst   [16]byte
		port, data uint64
	}{src.Addr().As16(), dst.As16(), uint64(src.Port()), maphash.Bytes(g.seed, data)})
}

func (g *guard) addCopy(src netip.AddrPort, dst netip.Addr, data []byte) {
	if g.copies == nil {
		g.copies = map[uint64]int32{}
	}
	if len(g.copies) == maxCopies {
		g.lost += maxCopies
		clear(g.copies)
	}
	g.copies[g.digest(src, dst, data)]++
	g.added = true
}

func (g *guard) takeCopy(digest uint64) bool {
	n := g.copies[digest]
	if n > 1 {
		g.copies[digest] = n - 1
	} else if n == 1 {
		delete(g.copies, digest)
	}
	return n > 0
}

func (g *guard) arrive(p *Packet) {
	digest := g.digest(netip.AddrPortFrom(p.Header.Src, p.Header.SrcPort), p.Header.Dst, p.Data)
	p.Verdict = VerdictFiltered
	if g.takeCopy(digest) || !g.stack.canAsk(p.Interface) {
		g.pass(p, true)
	} else if !g.passWithoutCopy(p) {
		g.hold(p, digest)
	}
}

// pass puts in the batch a packet that the stack has no objection to.
func (g *guard) pass(p *Packet, delivered bool) {
	f := flow{p.Header.Src, p.Header.Dst, p.Interface}
	state := g.flows[f]
	if g.needsLookup(state, p) {
		state.returnPath, state.lookedUp = g.stack.routeBack(f), g.now
	}
	if delivered {
		state.delivered = g.now
	}
	g.remember(f, state)
	if p.Verdict = VerdictAdmitted; !state.exists {
		p.Verdict = VerdictNoRouteBack
	}
	g.out = append(g.out, *p)
}

// needsLookup has each batch of connection management see a new route, and each
// batch of requests a new null route.
func (g *guard) needsLookup(state flowState, p *Packet) bool {
	age := g.now.Sub(state.lookedUp)
	return age >= holdTime || age > 0 && isForQP1(p) && (!state.exists || isRequest(p))
}

func (g *guard) remember(f flow, state flowState) {
	if g.flows == nil {
		g.flows = map[flow]flowState{}
	}
	if len(g.flows) == maxSenders {
		clear(g.flows)
	}
	g.flows[f] = state
}

// passWithoutCopy passes a packet whose copy cannot be expected, and reports whether it did.
// Otherwise it may improve on the verdict that the packet gets if none comes.
func (g *guard) passWithoutCopy(p *Packet) bool {
	f := flow{p.Header.Src, p.Header.Dst, p.Interface}
	state := g.flows[f]
	if g.needsLookup(state, p) && g.lookups < maxLookups {
		g.lookups++
		state.returnPath, state.lookedUp = g.stack.routeBack(f), g.now
		g.remember(f, state)
	}
	switch {
	case f.src.Is4() && state.sibling != roce.MAC{} && state.sibling == p.Header.SrcMAC:
		g.sawSibling.Store(true) // IPv4 discards what bears one of the host's own addresses.
	case g.lost > 0 && g.now.Sub(state.delivered) < senderTime:
		g.lost-- // A copy that was lost had passed the firewall.
	case !state.lookedUp.IsZero() && !state.exists:
		p.Verdict = VerdictNoRouteBack // With rp_filter, that is why the stack drops it.
		return false
	default:
		if g.lost > 0 {
			p.Verdict = VerdictPortFull
		}
		return false
	}
	g.pass(p, false)
	return true
}

// hold keeps a copy of p, at the cost of the oldest packets if there is no room.
func (g *guard) hold(p *Packet, digest uint64) {
	n := len(g.held)
	g.held = slices.Grow(g.held, 1)[:n+1]
	h := &g.held[n]
	data := h.Data[:0]
	if cap(data) > 2*len(p.Data) { // so that heldBytes stays near the memory in use
		data = nil
	}
	data = append(data, p.Data...)
	*h = heldPacket{Packet: *p, digest: digest, since: g.now}
	h.Data = data
	g.heldBytes += len(p.Data)
	for i := 0; n-i >= maxHeld || g.heldBytes > maxHeldBytes; i++ {
		g.refuse(&g.held[i])
	}
}

func (g *guard) refuse(h *heldPacket) {
	if !h.gone {
		g.out = append(g.out, h.Packet)
		g.forget(h)
	}
}

func (g *guard) forget(h *heldPacket) {
	h.gone = true
	g.heldBytes -= len(h.Data)
}

// release ends the wait of the held packets that have a verdict by now.
func (g *guard) release() {
	for i := range g.held {
		switch h := &g.held[i]; {
		case g.takeCopy(h.digest):
			g.pass(&h.Packet, true)
			g.forget(h)
		case g.lost > 0 && g.passWithoutCopy(&h.Packet):
			g.forget(h)
		case g.now.Sub(h.since) >= holdTime:
			g.refuse(h)
		}
	}
}

// compact moves the packets of the last batch behind the end of held.
func (g *guard) compact() {
	kept := 0
	for i := range g.held {
		if g.held[i].gone {
			continue
		}
		if kept != i {
			g.held[kept], g.held[i] = g.held[i], g.held[kept]
		}
		kept++
	}
	g.held = g.held[:kept]
}

// schedule runs the timer while there is anything to time, and otherwise gives memory back.
//
// While datagrams keep coming, each batch collects their copies, and being woken for
// those too would only add to the round trip.
func (g *guard) schedule(ticked bool) {
	waiting := g.heldBytes > 0
	if ticked {
		g.lookups = 0
	}
	if ticked || g.nextTick.IsZero() {
		busy := g.active || waiting || len(g.copies) > 0 || g.lost > 0
		g.nextTick, g.active = time.Time{}, false
		if busy {
			g.nextTick = g.now.Add(holdTime)
			g.timer.Reset(holdTime)
		} else {
			g.copies, g.flows, g.held = nil, nil, nil
		}
	}
	g.stack.wakeOnDelivery(waiting || !g.active)
}
