package transport

import (
	"math"
	"time"
)

// Windows count bytes: each packet's payload, and packetOverhead for the rest.
const (
	packetOverhead = 128

	// The first flights of 64 senders cross a 10 Mbit/s link in less than half of the
	// usual 8 tries of 67 ms.
	initialWindow = 4 << 10
	// Any room in the window admits a packet, so the least window is one packet.
	minWindow = 256
	// A window grows beyond localWindow, which socket buffers and processor caches
	// hold, only as far as the length of the path needs.
	localWindow = 2 << 20
	maxWindow   = 32 << 20

	// The window aims at a queue of queueDelay, or above localWindow of at most
	// queueTrips round trips. That is more than the scheduling delays of a busy
	// machine, and keeps a path of 1 ms busy with one READ at a time.
	queueDelay = 6 * time.Millisecond
	queueTrips = 6
	// After starvedRounds at the least window, the delay is not this sender's doing.
	starvedRounds = 16

	// After a loss the window grows each round trip by growthTime over the round
	// trip, from 1 to maxGrowth packets. A short round trip means that no queue has
	// built up, and so that the loss was random and the window may recover quickly.
	// The step grows again by as much for each lossFreeRounds without a loss.
	growthTime     = 800 * time.Microsecond
	maxGrowth      = 8
	lossFreeRounds = 16
	// A path counts as lossy for so many rounds after a loss.
	lossyRounds = 4 * lossFreeRounds

	// Timers of the Go runtime fire about a millisecond late on an idle process.
	minProbeTimeout     = time.Millisecond
	initialProbeTimeout = 50 * time.Millisecond

	unmeasured time.Duration = math.MaxInt64
)

// window is the control law: how many bytes may be on their way to and from a peer.
//
// Once each round trip it moves towards the size that gives a queue of queueDelay at
// the measured rate, by a factor of two at most. That also divides a bottleneck among
// senders that know nothing of each other. Where the queue is too short for that, or
// marks packets, each loss or mark takes a third off, and growth is then in steps.
type window struct {
	size      int
	threshold int // where doubling ends; 0 before any loss
	sinceLoss int // rounds since the last loss

	rtt, rttVar time.Duration // 0 until measured
	baseRTT     time.Duration // without a queue
	latestRTT   time.Duration

	// Of the current round:
	leastRTT time.Duration
	rate     float64 // the highest, in bytes per nanosecond
	peak     int     // bytes in flight

	starved    int
	starvedRTT time.Duration // the least of those rounds
}

// restart forgets what may have changed on a path that was not in use.
func (w *window) restart() {
	*w = window{size: initialWindow, rtt: w.rtt, rttVar: w.rttVar, baseRTT: unmeasured, leastRTT: unmeasured}
}

// decay halves the window n times, down to its initial size.
func (w *window) decay(n int) { w.size = max(w.size>>n, min(w.size, initialWindow)) }

// sample takes the round trip of a batch that left with flight bytes in flight, its
// own included. The smoothing has the weights of RFC 6298.
func (w *window) sample(rtt time.Duration, flight int) {
	rtt = max(rtt, 1)
	w.latestRTT, w.leastRTT, w.rate = rtt, min(w.leastRTT, rtt), max(w.rate, float64(flight)/float64(rtt))
	if w.rtt == 0 {
		w.rtt, w.rttVar = rtt, rtt/2
		return
	}
	w.rttVar += ((w.rtt - rtt).Abs() - w.rttVar) / 4
	w.rtt += (rtt - w.rtt) / 8
}

// endRound adjusts the window after a round trip with packets of that cost.
func (w *window) endRound(packet int) {
	delay := queueDelay
	if w.size > localWindow {
		delay = min(delay, queueTrips*min(w.baseRTT, delay))
	}
	// What is added to every sender's fair size makes their shares converge.
	fair := int(min(w.rate*float64(w.baseRTT+delay), maxWindow)) + minWindow
	switch measured := w.leastRTT != unmeasured; {
	case measured && w.leastRTT-w.baseRTT > delay:
		floor := minWindow
		if w.leastRTT-w.baseRTT <= queueDelay {
			floor = localWindow
		}
		w.size = max(min(fair, w.size), w.size/2, floor)
		w.noteStarving(w.size <= packet)
	case measured && w.latestRTT-w.baseRTT > delay/2:
		w.grow(fair, packet)
	default:
		w.grow(maxWindow, packet)
	}
	w.leastRTT, w.rate, w.peak = unmeasured, 0, 0
}

// grow enlarges the window, up to limit. One that is not used proves nothing about
// a larger one.
func (w *window) grow(limit, packet int) {
	w.starved = 0
	w.sinceLoss++
	next := 2 * w.size
	if w.threshold != 0 {
		next = min(next, max(w.threshold, w.size+w.step(packet)*(1+w.sinceLoss/lossFreeRounds)))
	}
	// The path holds baseRTT at the measured rate, and its queue queueTrips as much.
	needed := int(min(w.rate*float64(w.baseRTT)*(1+queueTrips), maxWindow))
	w.size = max(w.size, min(next, limit, 2*w.peak, max(localWindow, needed)))
}

func (w *window) step(packet int) int {
	return packet * int(min(max(growthTime/max(w.rtt, 1), 1), maxGrowth))
}

// noteStarving raises baseRTT if the least window does not shorten the round trip:
// the route has become longer, or other senders keep a queue.
func (w *window) noteStarving(starving bool) {
	if !starving {
		w.starved = 0
		return
	}
	if w.starved++; w.starved == 1 || w.leastRTT < w.starvedRTT {
		w.starvedRTT = w.leastRTT
	}
	if w.starved == starvedRounds {
		w.baseRTT, w.starved = w.starvedRTT-queueDelay/8, 0
	}
}

// cut follows a loss or a congestion notification.
func (w *window) cut(packet int) {
	w.size = max(w.size*2/3, min(w.step(packet), w.size))
	w.threshold, w.sinceLoss = w.size, 0
}

// collapse follows a timeout of a silent peer.
func (w *window) collapse() {
	w.threshold = max(w.size/2, w.threshold, initialWindow)
	w.size, w.sinceLoss = minWindow, 0
}

// lossy reports whether the path has lost packets of late.
func (w *window) lossy() bool { return w.threshold != 0 && w.sinceLoss < lossyRounds }

// longestRTT returns a time that few round trips exceed, or 0 if none was measured.
func (w *window) longestRTT() time.Duration { return 2*w.rtt + 4*w.rttVar }

func (w *window) probeTimeout() time.Duration {
	if w.rtt == 0 {
		return initialProbeTimeout
	}
	return max(w.longestRTT(), minProbeTimeout)
}
