package rxe

import (
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/link"
)

// Counters count what a device has done since it was made.
// Bytes are counted from the BTH to the ICRC.
type Counters struct {
	PacketsSent     uint64 `json:"packets_sent"`
	BytesSent       uint64 `json:"bytes_sent"`
	PacketsReceived uint64 `json:"packets_received"`
	BytesReceived   uint64 `json:"bytes_received"`

	// Retransmits counts request packets sent again after a NAK or a timeout, and
	// Probes those sent again ahead of the timeout.
	Retransmits uint64 `json:"retransmits"`
	Probes      uint64 `json:"probes"`
	Timeouts    uint64 `json:"timeouts"`

	SeqNaksSent     uint64 `json:"seq_naks_sent"`
	SeqNaksReceived uint64 `json:"seq_naks_received"`
	RNRNaksSent     uint64 `json:"rnr_naks_sent"`
	RNRNaksReceived uint64 `json:"rnr_naks_received"`
	CNPsSent        uint64 `json:"cnps_sent"`
	CNPsReceived    uint64 `json:"cnps_received"`

	RetriesExceeded    uint64 `json:"retries_exceeded"`
	RNRRetriesExceeded uint64 `json:"rnr_retries_exceeded"`

	// Drops has an entry for every reason, always in the same order.
	Drops []DropCount `json:"drops"`
}

// DropCount counts the packets that were discarded for one reason.
type DropCount struct {
	// Reason is a fixed name such as "bad_icrc", and Meaning explains it.
	Reason  string `json:"reason"`
	Meaning string `json:"meaning"`
	Count   uint64 `json:"count"`
	// The addresses and destination QP of the latest such packet, where known.
	LastSrc netip.Addr `json:"last_src,omitzero"`
	LastDst netip.Addr `json:"last_dst,omitzero"`
	LastQPN uint32     `json:"last_qpn,omitzero"`
	// LastDetail says what that packet had and what it should have had, where there is more to say than Meaning.
	LastDetail string `json:"last_detail,omitzero"`
}

// Dropped returns the count for a [DropCount.Reason], or 0 if there is no such reason.
func (c Counters) Dropped(reason string) uint64 {
	for _, d := range c.Drops {
		if d.Reason == reason {
			return d.Count
		}
	}
	return 0
}

type counters struct {
	transport.Counters
	packetsSent, bytesSent         atomic.Uint64
	packetsReceived, bytesReceived atomic.Uint64
	// awaited is closed at the next change. It is nil while nobody waits for one.
	awaited atomic.Pointer[chan struct{}]

	mu    sync.Mutex
	drops [drop.Count]dropRecord
}

// changed follows each batch of packets, and whatever else is counted.
func (c *counters) changed() {
	if c.awaited.Load() == nil {
		return
	}
	if ch := c.awaited.Swap(nil); ch != nil {
		close(*ch)
	}
}

// NextCount returns a channel that is closed when the counters next change.
func (d *privateDevice) NextCount() <-chan struct{} {
	for {
		if ch := d.counters.awaited.Load(); ch != nil {
			return *ch
		}
		if ch := make(chan struct{}); d.counters.awaited.CompareAndSwap(nil, &ch) {
			return ch
		}
	}
}

// Counters returns the device's counters.
func (d *Device) Counters() Counters {
	c := &d.counters
	all := Counters{
		PacketsSent: c.packetsSent.Load(), BytesSent: c.bytesSent.Load(),
		PacketsReceived: c.packetsReceived.Load(), BytesReceived: c.bytesReceived.Load(),
		Retransmits: c.Retransmits.Load(), Probes: c.Probes.Load(), Timeouts: c.Timeouts.Load(),
		SeqNaksSent: c.SeqNaksSent.Load(), SeqNaksReceived: c.SeqNaksReceived.Load(),
		RNRNaksSent: c.RNRNaksSent.Load(), RNRNaksReceived: c.RNRNaksReceived.Load(),
		CNPsSent: c.CNPsSent.Load(), CNPsReceived: c.CNPsReceived.Load(),
		RetriesExceeded: c.RetriesExceeded.Load(), RNRRetriesExceeded: c.RNRRetriesExceeded.Load(),
	}
	all.Drops = d.dropCounts()
	l, ok := link.Find[link.DropCounter](d.link)
	if !ok {
		return all
	}
	own := l.Drops()
	if d.refusals != nil { // which has shown each of these with its reason
		own.Malformed, own.Foreign = 0, 0
	}
	for reason, n := range map[drop.Reason]uint64{
		drop.BadFrame: own.Malformed, drop.ForeignFrame: own.Foreign, drop.ReceiveQueueFull: own.ReceiveFull,
		drop.SendQueueFull: own.SendFull, drop.Firewall: own.Filtered, drop.NoRoute: own.NoRoute,
	} {
		all.Drops[reason-1].Count += n
	}
	return all
}

// timeoutHint returns what the device knows of why a QP hears nothing from its
// peer, as clauses to append to the error.
func (d *Device) timeoutHint(attr *QPAttr, qpn uint32) string {
	const recent = time.Minute
	peer, peerQPN := attr.AH.Dest, attr.DestQP
	// Another QP's damaged packet says something only if it came while this QP was trying.
	trying := 2 * time.Duration(attr.RetryCount+1) * attr.Timeout.Duration()
	text := ""
	if port := d.Port(); !port.Active {
		text = "; " + condition(port)
	}
	d.counters.mu.Lock()
	defer d.counters.mu.Unlock()
	if r := &d.counters.drops[drop.UnknownQP]; r.last.Header.Dst == peer && r.last.qpn == peerQPN && d.now()-r.at < recent {
		text += fmt.Sprintf("; %v is this device's own address, and it has no QP %d: "+
			"the peer has closed that QP, or uses another device, as under a separate gorxe exec", peer, peerQPN)
	}
	for reason := range drop.Count {
		r := &d.counters.drops[reason]
		h := &r.last.Header
		ours := r.last.qpn == qpn && (h.Src == peer || reason == drop.WrongAddress) || h.Src == peer && reason == drop.BadICRC && d.now()-r.at < trying
		if r.count > 0 && ours && !reason.Routine() && d.now()-r.at < recent {
			text += fmt.Sprintf("; a packet from %v to %v was dropped here because %s", h.Src, h.Dst, reason.Meaning())
		}
	}
	return text
}
