package uverbs

import (
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe"
)

// CounterLifespan is how far the counters in sysfs lag behind a busy device.
const CounterLifespan = 20 * time.Millisecond

// DriverCounters is the group of counters that netlink shows too.
const DriverCounters = "hw_counters"

// Counter is one of the kernel's counters of a port. Group is its directory in sysfs.
type Counter struct {
	Group, Name string
	Value       uint64
}

// Counters returns the counters that kernel rxe has, in its order.
func (p *port) Counters() []Counter {
	dev := p.dev.Load()
	c, downed := dev.Counters(), p.downed.Load()
	sent, repeated, received, duplicates := private.Of(p.s.server.manager).Messages(dev)
	sends, receives := p.sends.Load(), p.receives.Load()
	for i := range sent {
		sends, receives = sends+sent[i], receives+received[i]
	}
	const driver, standard = DriverCounters, "counters"
	all := []Counter{
		{driver, "sent_pkts", c.PacketsSent},
		{driver, "rcvd_pkts", c.PacketsReceived},
		{driver, "duplicate_request", c.Dropped("duplicate_request")},
		{driver, "out_of_seq_request", c.SeqNaksSent},
		{driver, "rcvd_rnr_err", c.RNRNaksReceived},
		{driver, "send_rnr_err", c.RNRNaksSent},
		{driver, "rcvd_seq_err", c.SeqNaksReceived},
		{driver, "ack_deferred", 0}, // the engine handles each response as it arrives
		{driver, "retry_exceeded_err", c.RetriesExceeded},
		{driver, "retry_rnr_exceeded_err", c.RNRRetriesExceeded},
		{driver, "completer_retry_err", c.Timeouts + c.SeqNaksReceived - min(c.RetriesExceeded, c.Timeouts+c.SeqNaksReceived)},
		{driver, "send_err", c.Dropped("send_failed") + c.Dropped("send_queue_full") + c.Dropped("no_route")},
		{driver, "link_downed", downed},
		{driver, "rdma_sends", sends},
		{driver, "rdma_recvs", receives},
		{driver, "sent_bytes", c.BytesSent},
		{driver, "rcvd_bytes", c.BytesReceived},

		{standard, "link_downed", min(downed, 255)},
		{standard, "port_xmit_data", c.BytesSent / 4},
		{standard, "port_rcv_data", c.BytesReceived / 4},
		{standard, "port_xmit_packets", c.PacketsSent},
		{standard, "port_rcv_packets", c.PacketsReceived},
	}
	for _, name := range neverCounted {
		all = append(all, Counter{standard, name, 0})
	}
	for i, name := range cmMessages {
		all = append(all,
			Counter{"cm_tx_msgs", name, sent[i]}, Counter{"cm_tx_retries", name, repeated[i]},
			Counter{"cm_rx_msgs", name, received[i]}, Counter{"cm_rx_duplicates", name, duplicates[i]})
	}
	return all
}

// neverCounted are the InfiniBand counters that kernel rxe leaves at 0.
var neverCounted = []string{
	"VL15_dropped", "excessive_buffer_overrun_errors", "link_error_recovery", "local_link_integrity_errors",
	"multicast_rcv_packets", "multicast_xmit_packets", "port_rcv_constraint_errors", "port_rcv_errors",
	"port_rcv_remote_physical_errors", "port_rcv_switch_relay_errors", "port_xmit_constraint_errors",
	"port_xmit_discards", "port_xmit_wait", "symbol_error", "unicast_rcv_packets", "unicast_xmit_packets",
}

// cmMessages are in the order of their attribute IDs.
var cmMessages = [...]string{"req", "mra", "rej", "rep", "rtu", "dreq", "drep", "sidr_req", "sidr_rep", "lap", "apr"}

// followCounters reports changes of the counters, once in each lifespan, until stop is
// closed. It sleeps while the device is idle.
func (p *port) followCounters(stop <-chan struct{}) {
	for {
		next := private.Of(p.dev.Load()).NextCount()
		// The connection manager counts a message some time after the device has.
		if !p.publishCounters() {
			select {
			case <-stop:
				return
			case <-next:
			}
		}
		select {
		case <-stop:
			return
		case <-time.After(CounterLifespan):
		}
	}
}

// publishCounters reports the counters to the supervisor, and returns whether they have changed.
func (p *port) publishCounters() (changed bool) {
	p.counting.Lock()
	defer p.counting.Unlock()
	now := p.Counters()
	changed, p.counted = !slices.Equal(now, p.counted), now
	p.s.notify(Notice{Kind: Counted, Text: p.dev.Load().Name(), Counters: now})
	return changed
}

// count adds a completion to the counts of messages sent and received.
func (p *port) count(wc *rxe.WC) {
	switch {
	case wc.Status != rxe.StatusSuccess:
	case wc.Op.IsRecv():
		p.receives.Add(1)
	case wc.Op == rxe.WCSend:
		p.sends.Add(1)
	}
}
