package link

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
)

// A frame that a link refuses is no [Packet], and does not come out of Receive. It is
// counted in [Drops] and shown to the link's watchers, which are its device and captures.

// refusals is a link's watchers, and the frames that wait to be shown to them.
type refusals struct {
	mu       sync.Mutex // serialises changes to watchers
	watchers atomic.Pointer[[]func(*diagnose.Refusal)]
	ordered  atomic.Int32 // how many want to see frames and packets in the order of the wire

	// Only Receive uses these. waiting has the refusals that came after a packet of the
	// batch, and rest the packets that came after the first of them.
	current diagnose.Refusal
	waiting []waitingRefusal
	rest    []Packet
	behind  atomic.Bool // waiting is not empty
}

type waitingRefusal struct {
	diagnose.Refusal
	after int // packets of the batch
}

// refusalMethods gives a device its link's refusals.
type refusalMethods = private.Methods[diagnose.Source]

// refuser is a link that has refusals.
type refuser interface {
	Link
	refusalSource() diagnose.Source
}

func (c *core) refusalSource() diagnose.Source { return &c.refusals }

// Refusals returns what the link refuses.
func (m privateMemory) Refusals() diagnose.Source { return m.refusalSource() }

// Watch implements [diagnose.Source].
func (r *refusals) Watch(show func(*diagnose.Refusal)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var list []func(*diagnose.Refusal)
	if old := r.watchers.Load(); old != nil {
		list = slices.Clone(*old)
	}
	list = append(list, show)
	r.watchers.Store(&list)
}

// KeepOrder implements [diagnose.Source].
func (r *refusals) KeepOrder() (stop func()) {
	r.ordered.Add(1)
	return sync.OnceFunc(func() { r.ordered.Add(-1) })
}

// refuse counts a frame and shows it.
func (c *core) refuse(r *diagnose.Refusal) {
	if r.IsMisaddressed() {
		c.foreign.Add(uint64(r.Packets))
	} else {
		c.malformed.Add(uint64(r.Packets))
	}
	if list := c.refusals.watchers.Load(); list != nil {
		for _, show := range *list {
			show(r)
		}
	}
}

// refuseDatagram is for Receive, when there is no frame to show for the n packets in p.
func (c *core) refuseDatagram(reason drop.Reason, p *Packet, n int) {
	c.refusals.current = diagnose.Refusal{Reason: reason, Packets: n, Header: p.Header, Transport: p.Data}
	c.refuse(&c.refusals.current)
}

// refuseUnreadable is for Receive, when nothing is known of a frame.
func (c *core) refuseUnreadable() { c.refuseDatagram(drop.BadFrame, &Packet{}, 1) }

// refuses is for Receive. It takes a closer look at a frame that is in any way unusual,
// and reports whether that is the end of it. segment is the size of its packets.
func (c *core) refuses(v *view, n *netif, seen disposition, h *roce.Header, frame []byte, segment int) bool {
	r := &c.refusals.current
	*r = diagnose.Refusal{Packets: 1, Header: *h, Frame: frame}
	switch isRoCE := r.Check(); {
	case !isRoCE:
		return true
	case seen == foreign:
		if v.whyForeign(n, r); segment >= minSegment {
			r.Packets = max(1, (len(r.Transport)+segment-1)/segment)
		}
	case r.Reason == drop.None && segment < min(minSegment, len(r.Transport)):
		r.Reason = drop.BadFrame
	case r.Reason == drop.None:
		return false
	}
	r.Header.VLAN |= n.VLAN
	if len(c.batch) > 0 && (len(c.refusals.waiting) > 0 || c.refusals.ordered.Load() > 0) {
		c.refusals.waiting = append(c.refusals.waiting, waitingRefusal{*r, len(c.batch)})
	} else {
		c.refuse(r)
	}
	return true
}

// whyForeign gives the reason for a frame that came on n, and that no interface takes. It
// is its sender's mistake only if it is for one of the link's IP addresses.
func (v *view) whyForeign(n *netif, r *diagnose.Refusal) {
	h, meant := &r.Header, v.holder(r.Header.Dst)
	if slices.Contains(v.holders[h.Dst], n) {
		meant = n
	}
	if r.Reason = drop.ForeignFrame; meant == nil || !n.Up {
		return
	}
	r.MAC, r.VLAN = meant.MAC, meant.VLAN
	switch id := h.VLAN & vlanIDMask; {
	case h.DstMAC == diagnose.Broadcast:
		r.Reason = drop.BroadcastMAC
	case h.DstMAC == meant.MAC && id != 0 && id != meant.VLAN:
		r.Reason = drop.UnknownVLAN
	case h.DstMAC != meant.MAC && (id == 0 || id == meant.VLAN):
		r.Reason = drop.WrongMAC
	}
}

// holdBack ends the batch ahead of the first refusal that waits.
func (c *core) holdBack() {
	if r := &c.refusals; len(r.waiting) > 0 {
		r.rest = append(r.rest[:0], c.batch...)
		c.batch = c.batch[:r.waiting[0].after]
		r.behind.Store(true)
	}
}

// catchUp shows the refusals that are due, and appends to the batch the packets up to the
// next. It reports whether there were any, and so whether the buffers are still in use.
func (c *core) catchUp() bool {
	r := &c.refusals
	if len(r.waiting) == 0 {
		return false
	}
	from, to := r.waiting[0].after, len(r.rest)
	due := 0
	for ; due < len(r.waiting) && r.waiting[due].after == from; due++ {
		c.refuse(&r.waiting[due].Refusal)
	}
	if r.waiting = slices.Delete(r.waiting, 0, due); len(r.waiting) > 0 {
		to = r.waiting[0].after
	}
	c.batch = append(c.batch, r.rest[from:to]...)
	r.behind.Store(len(r.waiting) > 0)
	return from < to
}
