package link

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/internal/inject"
	"github.com/gorxe/gorxe/internal/private"
)

// Direction says which way a packet crossed a link.
type Direction uint8

// The directions.
const (
	Sent Direction = iota + 1
	Received
)

// String returns "sent" or "received".
func (d Direction) String() string {
	switch d {
	case Sent:
		return "sent"
	case Received:
		return "received"
	}
	return fmt.Sprintf("Direction(%d)", uint8(d))
}

// Record is a packet as a [Tap] sees it. The tap must neither change nor keep its bytes.
type Record struct {
	Time      time.Time
	Direction Direction
	Packet    Packet
	// Frame is set for an Ethernet frame that the link refused, which only a tap from
	// [Capture.AttachWithRefused] sees. Packet then has no Data, and what could be read of the Header.
	Frame []byte
}

// Tap is called for each packet, on the goroutine that sends or receives it, and so
// concurrently. It holds up traffic until it returns, and must not call the link.
type Tap func(Record)

// Capture is a [Link] that shows the packets of another to its taps. A packet is
// shown before it is sent, so an answer never comes ahead of its question, even
// for a tap on several links. A looped packet is shown only as sent.
// A Capture comes from [NewCapture], and may be used concurrently as [Link] says.
//
//	capture := link.NewCapture(a) // give this link to the device
//	detach := capture.Attach(func(r link.Record) { fmt.Println(r.Direction, r.Packet.Header.Dst) })
type Capture struct {
	inner
	captureMethods
	runs     RunCarrier         // of inner
	single   []Packet           // what was last received, if that was split
	admit    func([]Packet) int // nil if the innermost link cannot say
	leaving  func([]Packet)     // showLeaving, bound once so as not to allocate
	refusals diagnose.Source    // nil if the innermost link has none
	frame    []byte             // the last that it refused

	active atomic.Bool // changed under mu
	mu     sync.RWMutex
	taps   []*attachedTap
}

type attachedTap struct {
	show Tap
	// looped says that it sees looped packets a second time, as they come back.
	looped bool
	// refused says that it sees the frames that the link refuses.
	refused bool
}

// captureMethods is Attach for a tap that sees looped packets come back.
type captureMethods = private.Methods[func(Tap) func()]

// inner lets a wrapper embed its link without exporting the field.
type inner = Link

// admitter is a link that can say how many packets Send would take.
type admitter interface {
	Link
	admit(packets []Packet) int
}

// daemonPort is an admitter from outside this package.
type daemonPort interface {
	Link
	private.Holder[func([]Packet) int]
}

var (
	_ Wrapper    = (*Capture)(nil)
	_ RunCarrier = (*Capture)(nil)
)

// NewCapture wraps l, which closing the result closes. Without taps the wrapper costs
// nothing per packet.
func NewCapture(l Link) *Capture {
	c := &Capture{inner: l, runs: Runs(l)}
	if base, ok := Find[admitter](l); ok {
		c.admit = base.admit
	} else if port, ok := Find[daemonPort](l); ok {
		c.admit = private.Of(port)
	}
	if base, ok := Find[refuser](l); ok {
		c.refusals = base.refusalSource()
		c.refusals.Watch(c.showRefused)
	}
	c.leaving = c.showLeaving
	private.Set(c, func(tap Tap) func() { return c.attach(&attachedTap{show: tap, looped: true}) })
	return c
}

// Unwrap implements [Wrapper].
func (c *Capture) Unwrap() Link { return c.inner }

// Attach adds a tap, at any time. Once detach has returned, the tap is not
// running and is never called again. A tap must not call Attach or detach.
func (c *Capture) Attach(tap Tap) (detach func()) { return c.attach(&attachedTap{show: tap}) }

// AttachWithRefused is Attach for a tap that also sees the frames which an interface's link refuses for
// their sender's mistake, such as a wrong length or MAC address. It sees none of other hosts.
func (c *Capture) AttachWithRefused(tap Tap) (detach func()) {
	if c.refusals == nil {
		return c.Attach(tap)
	}
	stop, remove := c.refusals.KeepOrder(), c.attach(&attachedTap{show: tap, refused: true})
	return func() {
		remove()
		stop()
	}
}

func (c *Capture) showRefused(r *diagnose.Refusal) {
	if !c.active.Load() || r.Frame == nil || r.Reason == drop.ForeignFrame {
		return
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	c.frame = r.AppendFrame(c.frame[:0])
	for _, tap := range c.taps {
		if tap.refused {
			tap.show(Record{Time: time.Now(), Direction: Received, Packet: Packet{Header: r.Header}, Frame: c.frame})
		}
	}
}

func (c *Capture) attach(tap *attachedTap) (detach func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.taps = append(c.taps, tap)
	c.active.Store(true)
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.taps = slices.DeleteFunc(c.taps, func(t *attachedTap) bool { return t == tap })
		c.active.Store(len(c.taps) > 0)
	}
}

// Send implements [Link]. Taps do not see packets that the interface or the outage of a
// fault link directly below refuses. They do see those that a wrapper below the capture
// takes and then loses.
func (c *Capture) Send(packets []Packet) (int, error) {
	if !c.active.Load() {
		return c.runs.Send(packets)
	}
	return sendSplit(packets, c.sendShown)
}

func (c *Capture) sendShown(packets []Packet) (int, error) {
	if refuser, ok := c.inner.(private.Holder[inject.LinkMethods[Packet]]); ok {
		return private.Of(refuser).SendShowing(packets, c.leaving)
	}
	c.showLeaving(packets)
	return c.inner.Send(packets)
}

func (c *Capture) showLeaving(packets []Packet) {
	if c.admit != nil {
		packets = packets[:c.admit(packets)]
	}
	c.show(Sent, packets)
}

// Receive implements [Link].
func (c *Capture) Receive() []Packet { return split(&c.single, c.ReceiveRuns()) }

// Self implements [RunCarrier].
func (c *Capture) Self() Link { return c }

// ReceiveRuns implements [RunCarrier]. Taps see single packets with their ICRCs.
func (c *Capture) ReceiveRuns() []Packet {
	packets := c.runs.ReceiveRuns()
	if len(packets) > 0 && c.active.Load() {
		packets = split(&c.single, packets)
		c.show(Received, packets)
	}
	return packets
}

func (c *Capture) show(d Direction, packets []Packet) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	now := time.Now()
	for i := range packets {
		for _, tap := range c.taps {
			if d == Sent || !packets[i].Looped || tap.looped {
				tap.show(Record{Time: now, Direction: d, Packet: packets[i]})
			}
		}
	}
}
