package transport

import (
	"errors"
	"fmt"
	"time"

	"github.com/gorxe/gorxe/roce"
)

const (
	// minTimeout is the least ACK timeout. Shorter ones, meant for hardware, would
	// expire while the peer waits for a processor; the kernel rounds up to a tick.
	minTimeout = 4 * time.Millisecond
	// rnrForever is the RNR retry count that never runs out.
	rnrForever = 7
)

var (
	errSequenceNak = errors.New("the peer reported a missing packet")
	errAnswerLost  = errors.New("the answer to a READ or atomic is missing")
	errTimeout     = errors.New("no acknowledgement within the timeout")
	errNotReady    = errors.New("the peer has no receive posted")
)

// recovery is the requester's timers and retry budgets. RC recovers from loss
// by going back to the oldest unacknowledged packet and sending all again.
type recovery struct {
	ackDeadline Time
	probeAt     Time
	rnrUntil    Time
	since       Time // when the wait for progress began

	retries, rnrRetries int  // what is left of each budget
	recovering          bool // further signs of the same loss are ignored
	probes              int  // sent since the last progress or timeout
	probesDue           int  // packets of a probe still to send
	freeNaks            int  // one for each probe, which may have drawn it

	witness    witness
	witnessPSN roce.PSN

	largest     int // the largest payload that is known to have got through
	retransmits uint64
}

func (r *recovery) refill(p *Params) { r.retries, r.rnrRetries = p.RetryCount, p.RNRRetry }

func (r *recovery) stopTimers() { r.ackDeadline, r.probeAt, r.rnrUntil, r.probesDue = 0, 0, 0, 0 }

// rewind makes una the next packet to send.
func (r *requester) rewind() { r.next, r.psn, r.asked = r.queue.Head(), r.una, 0 }

// Deadline returns when Expire must be called, or 0.
func (q *QP) Deadline() Time {
	r := &q.req
	switch {
	case r.rnrUntil != 0:
		return r.rnrUntil
	case r.probeAt != 0:
		return r.probeAt
	}
	return r.ackDeadline
}

// Expire acts on a deadline that has passed. Calling it early does no harm.
func (q *QP) Expire(now Time) {
	r := &q.req
	switch {
	case r.rnrUntil != 0:
		if now >= r.rnrUntil {
			r.rnrUntil = 0
		}
	case r.ackDeadline != 0 && now >= r.ackDeadline:
		q.Counters.Timeouts.Add(1)
		r.window.collapse()
		if q.spendRetry(now, errTimeout) {
			q.Host.Raise(TimedOut, errTimeout)
			q.goBack()
			r.recovering, r.freeNaks, r.probes = false, 0, maxProbes
		}
	case r.probeAt != 0 && now >= r.probeAt:
		q.probe(now)
	}
}

// noteSent starts the timers and the bookkeeping for the packet at psn.
func (q *QP) noteSent(now Time, ackReq bool, out *Batch) {
	r := &q.req
	if r.una == r.end {
		r.since = now
	}
	if r.ackDeadline == 0 {
		q.armTimers(now)
	}
	if ackReq {
		r.sinceAck = 0
	}
	if r.psn != r.end {
		r.retransmits++
		q.Counters.Retransmits.Add(1)
		return
	}
	if ackReq {
		r.window.startTiming(now, r.psn)
	}
	if r.witness == noWitness && !q.Peer.takesPacking() && out.endsInRun() {
		r.witness, r.witnessPSN = witnessPacked, r.psn
	}
}

// noteProgress follows the acknowledgement of n more packets.
func (q *QP) noteProgress(now Time, n int) {
	r := &q.req
	r.refill(&q.Params)
	q.Peer.heard(now)
	r.window.acknowledged(now, r.una, n, q.MTU)
	if r.witness != noWitness && r.una.Sub(r.witnessPSN) > 0 {
		q.judgePacking(r.witness == witnessPacked)
		r.witness = noWitness
	}
	r.since, r.recovering, r.probes = now, false, 0
	r.stopTimers()
	if r.una == r.end {
		r.freeNaks = 0
	}
	if r.psn.Sub(r.una) > 0 {
		q.armTimers(now)
	}
}

func (q *QP) armTimers(now Time) {
	if q.Timeout != 0 {
		q.req.ackDeadline = now + max(q.Timeout.Duration(), minTimeout)
		q.armProbe(now)
	}
}

// retry goes back after a sign that a packet was lost.
func (q *QP) retry(now Time, why error) {
	r := &q.req
	if q.state > SQD || r.recovering || r.una == r.end {
		return
	}
	if !r.takeFreeNak() && !q.spendRetry(now, why) {
		return
	}
	q.Host.Raise(Retrying, why)
	r.window.cut()
	q.goBack()
	r.recovering = true
}

func (q *QP) goBack() {
	r := &q.req
	r.rewind()
	r.stopTimers()
	r.window.stopTiming()
	if r.witness == witnessPacked {
		r.witness = witnessResent
	}
}

// spendRetry takes one from the budget, or fails the QP if that is empty.
func (q *QP) spendRetry(now Time, why error) bool {
	r := &q.req
	if r.retries > 0 {
		r.retries--
		return true
	}
	q.Counters.RetriesExceeded.Add(1)
	peer := q.Path.Header.Dst
	outcome := fmt.Sprintf("no reply from %v", peer)
	if !errors.Is(why, errTimeout) {
		outcome = fmt.Sprintf("packets to or from %v keep getting lost", peer)
	}
	if size := min(r.queue.At(r.queue.Head()).Length, q.MTU); r.largest > 0 && size > max(r.largest, 256) {
		outcome += fmt.Sprintf("; only packets smaller than this one's %d bytes have got through, so check the MTU along the path", size)
	}
	q.failOldest(RetryExceeded, fmt.Errorf("%s, %s", tries(q.RetryCount+1, now-r.since), outcome))
	return false
}

// waitForReceiver pauses after an RNR NAK.
func (q *QP) waitForReceiver(now Time, timer roce.RNRTimer) {
	r := &q.req
	if q.state > SQD || r.rnrUntil != 0 {
		return
	}
	if q.RNRRetry != rnrForever && !r.takeFreeNak() {
		if r.rnrRetries == 0 {
			q.Counters.RNRRetriesExceeded.Add(1)
			q.failOldest(RNRRetryExceeded, fmt.Errorf("%s, %v has no receive posted",
				tries(q.RNRRetry+1, now-r.since), q.Path.Header.Dst))
			return
		}
		r.rnrRetries--
	}
	q.Host.Raise(Retrying, errNotReady)
	r.witness = noWitness
	q.goBack()
	// The peer is alive, and rxe follows an RNR NAK with a sequence NAK.
	r.retries, r.recovering = q.RetryCount, true
	r.rnrUntil = now + timer.Duration()
}

func tries(n int, d time.Duration) string {
	if d >= time.Millisecond {
		d = d.Round(time.Millisecond)
	}
	if n == 1 {
		return fmt.Sprintf("1 try in %v", d)
	}
	return fmt.Sprintf("%d tries in %v", n, d)
}
