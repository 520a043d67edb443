package vswitch

import (
	"encoding/json"
	"math"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/runsize"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// maxReported bounds what one client can add to a count, and maxDetail its words for a drop.
const maxReported, maxDetail = 1 << 44, 512

// Counters are those of some engines.
type Counters struct {
	Device rxe.Counters
	CM     cm.Counters
}

// traffic is what the switch itself counts of the clients' packets, so that it
// outlasts one that is killed.
type traffic struct {
	packetsSent, bytesSent, packetsReceived, bytesReceived atomic.Uint64

	ringFull, forbidden, failed drops
}

// sent counts the first n packets of the runs.
func (t *traffic) sent(runs []link.Packet, n int) {
	packets, bytes := runsize.Measure(runs, n)
	t.packetsSent.Add(uint64(packets))
	t.bytesSent.Add(uint64(bytes))
}

func (t *traffic) received(runs []link.Packet) {
	packets, bytes := runsize.Measure(runs, math.MaxInt)
	t.packetsReceived.Add(uint64(packets))
	t.bytesReceived.Add(uint64(bytes))
}

type drops struct {
	mu sync.Mutex
	rxe.DropCount
}

func (d *drops) add(n int, last *link.Packet) {
	if n > 0 {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.Count, d.LastSrc, d.LastDst, d.LastQPN = d.Count+uint64(n), last.Header.Src, last.Header.Dst, destQP(last)
	}
}

func (d *drops) as(reason string) rxe.DropCount {
	d.mu.Lock()
	defer d.mu.Unlock()
	count := d.DropCount
	count.Reason = reason
	return count
}

// Counters adds to the own engine's counters those of the clients, as they last
// reported them, and of the clients that have left.
func (s *Switch) Counters(own Counters) Counters {
	t := &s.traffic
	own.Add(Counters{Device: rxe.Counters{
		PacketsSent: t.packetsSent.Load(), BytesSent: t.bytesSent.Load(),
		PacketsReceived: t.packetsReceived.Load(), BytesReceived: t.bytesReceived.Load(),
		Drops: []rxe.DropCount{t.ringFull.as("receive_queue_full"), t.forbidden.as("forbidden"), t.failed.as("send_failed")},
	}})
	s.mu.RLock()
	defer s.mu.RUnlock()
	own.Add(s.departed)
	for m := range s.clients {
		own.Add(m.last())
	}
	return own
}

// record takes a client's report, in which no count may fall.
func (c *client) record(m *attach.Message) {
	var now Counters
	_, _ = json.Unmarshal(m.Counters, &now.Device), json.Unmarshal(m.CMCounters, &now.CM) // what is missing stays as it was
	now.Device.PacketsSent, now.Device.BytesSent, now.Device.PacketsReceived, now.Device.BytesReceived = 0, 0, 0, 0
	c.countersMu.Lock()
	defer c.countersMu.Unlock()
	c.counters.merge(now, func(old, reported uint64) uint64 { return max(old, min(reported, maxReported)) })
}

func (c *client) last() Counters {
	c.countersMu.Lock()
	defer c.countersMu.Unlock()
	last := c.counters
	last.Device.Drops = slices.Clone(last.Device.Drops)
	return last
}

// Add adds other to c. A count stops at its largest value.
func (c *Counters) Add(other Counters) {
	c.merge(other, func(a, b uint64) uint64 { return a + min(b, math.MaxUint64-a) })
}

// merge combines each count with the other's. It keeps only the reasons for drops that c has.
func (c *Counters) merge(other Counters, combine func(own, other uint64) uint64) {
	for _, pair := range [][2]reflect.Value{
		{reflect.ValueOf(&c.Device).Elem(), reflect.ValueOf(other.Device)},
		{reflect.ValueOf(&c.CM).Elem(), reflect.ValueOf(other.CM)},
	} {
		for i := range pair[0].NumField() {
			if field := pair[0].Field(i); field.CanUint() {
				field.SetUint(combine(field.Uint(), pair[1].Field(i).Uint()))
			}
		}
	}
	for _, d := range other.Device.Drops {
		i := slices.IndexFunc(c.Device.Drops, func(own rxe.DropCount) bool { return own.Reason == d.Reason })
		if i < 0 {
			continue
		}
		own := &c.Device.Drops[i]
		if own.Count = combine(own.Count, d.Count); d.LastSrc.IsValid() {
			own.LastSrc, own.LastDst, own.LastQPN = plain(d.LastSrc), plain(d.LastDst), d.LastQPN
			own.LastDetail = d.LastDetail[:min(len(d.LastDetail), maxDetail)]
		}
	}
}

func plain(addr netip.Addr) netip.Addr { return addr.WithZone("") }

// noCounts returns counters of zero, with the reasons for drops that the device has.
func noCounts(d *attach.Device) (c Counters) {
	var own rxe.Counters
	_ = json.Unmarshal(d.Counters(), &own) // it is this process's own
	for _, reason := range own.Drops {
		c.Device.Drops = append(c.Device.Drops, rxe.DropCount{Reason: reason.Reason})
	}
	return c
}
