package transport

import (
	"time"

	"github.com/gorxe/gorxe/roce"
)

const (
	// The window starts at what a small socket buffer holds.
	initialWindowBytes   = 128 << 10
	initialWindowPackets = 128
	maxWindowBytes       = 1 << 20
	maxWindowPackets     = 1024
	minWindowPackets     = 8

	// After a loss the window grows each round trip by growthTime over the round
	// trip, from 1 to maxGrowth packets. A short round trip means that no queue has
	// built up, and so that the loss was random and the window may recover quickly.
	growthTime = 800 * time.Microsecond
	maxGrowth  = 8

	// Timers of the Go runtime fire about a millisecond late on an idle process.
	minProbeTimeout     = time.Millisecond
	initialProbeTimeout = 20 * time.Millisecond
)

// window limits the packets in flight, since plain Ethernet drops what it cannot
// queue. It doubles each round trip until the first loss, loses a third on loss
// or congestion, and then grows by a few packets each round trip. It also measures
// the round trip.
type window struct {
	packets   int // 0 until first used
	threshold int // where doubling ends; 0 before any loss
	credit    int // packets acknowledged since the last step of growth
	filled    bool

	// Notifications before notifiedEnd is reached belong to the last cut.
	notified    bool
	notifiedEnd roce.PSN

	timing        bool
	timedPSN      roce.PSN
	timedAt       Time
	rtt, rttSwing time.Duration
}

func (w *window) size(mtu int) int {
	if w.packets == 0 {
		w.packets = min(initialWindowPackets, initialWindowBytes/mtu)
	}
	return w.packets
}

// ackInterval returns how many packets may pass without asking for an ACK.
func ackInterval(window int) int { return min(window/2, framePackets-2) }

// acknowledged follows the acknowledgement of the n packets before una.
func (w *window) acknowledged(now Time, una roce.PSN, n, mtu int) {
	if w.timing && una.Sub(w.timedPSN) > 0 {
		w.timing = false
		w.sample(now - w.timedAt)
	}
	if w.notified && una.Sub(w.notifiedEnd) >= 0 {
		w.notified = false
	}
	if !w.filled {
		return // a window that is not used proves nothing about a larger one
	}
	w.credit += n
	if w.credit < w.packets {
		return
	}
	step := int(min(max(growthTime/max(w.rtt, 1), 1), maxGrowth))
	if w.threshold == 0 || w.packets < w.threshold {
		step = w.packets
	}
	w.packets = min(w.packets+step, maxWindowPackets, maxWindowBytes/mtu)
	w.credit, w.filled = 0, false
}

// cut shrinks the window after a loss. Everything in flight is then sent again,
// so the next loss is news, however soon it comes.
func (w *window) cut() {
	w.packets = max(w.packets*2/3, minWindowPackets)
	w.threshold, w.credit = w.packets, 0
}

// congested cuts the window after a notification, but only once for the packets
// from una to end, which are in flight.
func (w *window) congested(una, end roce.PSN) {
	if !w.notified && una != end {
		w.cut()
		w.notified, w.notifiedEnd = true, end
	}
}

// collapse follows a timeout.
func (w *window) collapse() {
	w.threshold = max(w.packets/2, w.threshold, minWindowPackets)
	w.packets, w.credit = minWindowPackets, 0
}

func (w *window) startTiming(now Time, psn roce.PSN) {
	if !w.timing {
		w.timing, w.timedPSN, w.timedAt = true, psn, now
	}
}

// stopTiming drops a measurement that a retransmission would make ambiguous.
func (w *window) stopTiming() { w.timing = false }

// sample smooths round trips with the weights of RFC 6298.
func (w *window) sample(rtt time.Duration) {
	if w.rtt == 0 {
		w.rtt, w.rttSwing = max(rtt, 1), rtt/2
		return
	}
	w.rttSwing += ((w.rtt - rtt).Abs() - w.rttSwing) / 4
	w.rtt += (rtt - w.rtt) / 8
}

func (w *window) probeTimeout() time.Duration {
	if w.rtt == 0 {
		return initialProbeTimeout
	}
	return max(2*w.rtt+4*w.rttSwing, minProbeTimeout)
}
