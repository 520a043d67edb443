package rxe

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// A drop costs a count and a copy of the packet, which replaces that of the last drop for the
// same reason. The words are made from the copy, when the counters are read.

// explainedPerSecond is how many trace events of one reason get the packet's values.
// The rest of a flood get only the reason's meaning.
const explainedPerSecond = 100

// dropped is a packet that was dropped, with what the device expected in its place.
type dropped struct {
	diagnose.Refusal
	byLink bool
	qpn    uint32
	iface  int
	// byQP says that the packet has reached its QP, and want what that expected.
	byQP bool
	want transport.Expectation
}

type dropRecord struct {
	count uint64
	at    transport.Time
	last  dropped
	bytes []byte // which last points into

	second    transport.Time // in which the trace has had
	explained int            // this many explanations
}

// watchRefusals has the frames that the link refuses counted here, if it shows them.
func (d *Device) watchRefusals() {
	type socket interface {
		link.Link
		private.Holder[diagnose.Source]
	}
	if s, ok := link.Find[socket](d.link); ok {
		d.refusals = private.Of(s)
	} else if m := d.memoryLink; m != nil {
		d.refusals = private.Of(m).Refusals()
	} else {
		return
	}
	d.refusals.Watch(func(r *diagnose.Refusal) {
		p := dropped{Refusal: *r, byLink: true, qpn: r.DestQP()}
		d.count(&p, d.now())
		if observers := d.observers(); len(observers) > 0 {
			d.observe(observers, &p)
		}
	})
}

// drop counts n packets like the one with header h, of which no more is known.
func (d *Device) drop(reason drop.Reason, n int, h *roce.Header, qpn uint32, now transport.Time) {
	d.count(&dropped{Refusal: diagnose.Refusal{Reason: reason, Packets: n, Header: *h}, qpn: qpn}, now)
}

func (d *Device) count(p *dropped, now transport.Time) {
	c := &d.counters
	c.mu.Lock()
	r := &c.drops[p.Reason]
	r.count, r.at, r.last = r.count+uint64(p.Packets), now, *p
	switch r.last.Frame, r.last.Transport = nil, nil; {
	case p.IsMisaddressed():
	case p.byLink:
		r.bytes = append(r.bytes[:0], p.Frame...)
		r.last.Frame = r.bytes
	default:
		r.bytes = append(r.bytes[:0], p.Transport...)
		r.last.Transport = r.bytes
	}
	if second := now.Truncate(time.Second); second != r.second {
		r.second, r.explained = second, 0
	}
	tracing := d.tracing()
	explain := tracing && r.explained < explainedPerSecond
	if explain {
		r.explained++
	}
	c.mu.Unlock()
	if c.changed(); !tracing {
		return
	}
	e := trace.Event{
		Name: trace.PacketDrop, Status: p.Reason.String(), Detail: p.Reason.Meaning(),
		Src: netip.AddrPortFrom(p.Header.Src, 0), Dst: netip.AddrPortFrom(p.Header.Dst, 0), QPN: p.qpn,
	}
	if explain {
		e.Detail = cmp.Or(d.explain(p), e.Detail)
	}
	d.trace(e)
}

// dropCounts returns a count for each reason.
func (d *Device) dropCounts() []DropCount {
	c := &d.counters
	counts, last := make([]DropCount, 0, drop.Count), []dropped(nil)
	c.mu.Lock()
	for reason := drop.None + 1; reason < drop.Count; reason++ {
		r := &c.drops[reason]
		counts = append(counts, DropCount{
			Reason: reason.String(), Meaning: reason.Meaning(), Count: r.count,
			LastSrc: r.last.Header.Src, LastDst: r.last.Header.Dst, LastQPN: r.last.qpn,
		})
		if p := r.last; r.count > 0 {
			p.Frame, p.Transport = slices.Clone(p.Frame), slices.Clone(p.Transport)
			last = append(last, p)
		}
	}
	c.mu.Unlock()
	for i := range last {
		counts[last[i].Reason-1].LastDetail = d.explain(&last[i])
	}
	return counts
}

// explain returns what came and what was expected, or "" if the reason says it all. Keys and
// sequence numbers are in hexadecimal, by which a daemon finds them to hide them from other users.
func (d *Device) explain(p *dropped) string {
	switch {
	case p.byLink:
		return p.Explain()
	case p.Reason == drop.UnknownGID:
		return d.explainGID(p)
	case p.Reason == drop.UnknownQP:
		return fmt.Sprintf("this device has no QP %d", p.qpn)
	case p.byQP && p.Reason != drop.BadPKey:
		return p.explainForQP()
	case p.Transport == nil:
		return ""
	}
	return diagnose.Transport(p.Reason, &p.Header, p.Transport)
}

func (d *Device) explainGID(p *dropped) string {
	dst := p.Header.Dst
	var own []netip.Addr
	for _, e := range d.gids.Entries() {
		switch {
		case e.State != gidtable.StateValid:
		case e.GID == dst && e.Interface.Index != p.iface:
			return fmt.Sprintf("the destination IP address %v is on %s, and the frame came by another interface: check its VLAN tag", dst, e.Interface.Name)
		case e.Interface.Index == p.iface && e.GID.Is4() == dst.Is4() && e.GID.IsLinkLocalUnicast() == dst.IsLinkLocalUnicast():
			own = append(own, e.GID)
		}
	}
	switch {
	case slices.Contains(own, dst):
		return fmt.Sprintf("the destination IP address %v was not this device's at the time", dst)
	case len(own) == 0:
		return fmt.Sprintf("the destination IP address is %v, and the interface has no such address", dst)
	}
	reversed, why := dst.AsSlice(), ""
	slices.Reverse(reversed)
	meant, _ := netip.AddrFromSlice(reversed)
	if slices.Contains(own, meant) {
		why = diagnose.WrongOrder
	} else if meant = own[0]; len(own) > 1 {
		why = " or another of the interface's"
	}
	return fmt.Sprintf("the destination IP address is %v, and should be %v%s", dst, meant, why)
}

func (p *dropped) explainForQP() string {
	var came roce.Packet
	_ = came.Parse(p.Transport) // it did before
	want, psn := &p.want, uint32(came.PSN)
	switch p.Reason {
	case drop.WrongService:
		return fmt.Sprintf("the opcode is %v (%#02x), and the QP is %v", came.Opcode, uint8(came.Opcode), want.Service)
	case drop.WrongState:
		return fmt.Sprintf("the QP is in state %v, which does not take %v", State(want.State), came.Opcode)
	case drop.WrongAddress:
		return fmt.Sprintf("the packet is from %v to %v, and should be from %v to %v: check the GID index at both ends",
			p.Header.Src, p.Header.Dst, want.Src, want.Dst)
	case drop.BadQKey:
		return fmt.Sprintf("the Q_Key is %#x, and should be %#x%s", came.QKey, want.QKey, diagnose.Swapped(uint64(came.QKey), uint64(want.QKey), 4))
	case drop.ReceiveTooSmall:
		return fmt.Sprintf("the receive buffer cannot hold the datagram's %d bytes and its 40-byte header", len(came.Payload))
	case drop.OutOfSequence, drop.DuplicateRequest, drop.StaleResponse, drop.UnexpectedResponse:
		why := cmp.Or(diagnose.Swapped(uint64(psn), uint64(want.PSN), 3), ": "+p.Reason.Meaning())
		switch {
		case want.Cause != nil:
		case came.Opcode.Traits().Any(roce.IsResponse) && want.Outstanding == 0:
			return fmt.Sprintf("the PSN is %#x, and no request waits for an answer; the next will have %#x", psn, uint32(want.PSN))
		case want.Outstanding > 1:
			return fmt.Sprintf("the PSN is %#x, and should be from %#x to %#x%s", psn, uint32(want.PSN), uint32(want.PSN.Add(want.Outstanding-1)), why)
		case came.PSN != want.PSN:
			return fmt.Sprintf("the PSN is %#x, and should be %#x%s", psn, uint32(want.PSN), why)
		case came.Opcode.Traits().Any(roce.IsResponse):
			return fmt.Sprintf("the AETH's syndrome %#02x is reserved", uint8(came.Syndrome))
		default:
			return fmt.Sprintf("%v came without its first packet", came.Opcode)
		}
	}
	if want.Cause != nil {
		return want.Cause.Error()
	}
	return ""
}
