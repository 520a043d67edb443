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

// ErrNotReady explains a [Retrying] that follows an RNR NAK.
var ErrNotReady = errors.New("the peer has no receive posted")

var (
	errSequenceNak = errors.New("the peer reported a missing packet")
	errShortRepair = errors.New("the peer lacks more than the packet that it reported missing")
	errAnswerLost  = errors.New("the answer to a READ or atomic is missing")
	errTimeout     = errors.New("no acknowledgement within the timeout")
)

// recovery is the requester's timers and retry budgets. RC recovers from a gap
// by going back to the oldest unacknowledged packet and sending all again,
// or by a [repair].
type recovery struct {
	// The timers run while a batch is in flight, and count from waitingSince.
	waitingSince Time
	probeAt      Time // 0 until the answer is first overdue
	repeatedAt   Time // of the last probe or timeout
	rnrUntil     Time
	since        Time // when the wait for progress began

	retries, rnrRetries int  // what is left of each budget
	recovering          bool // further signs of the same loss are ignored
	timedOut            bool // since the last progress
	notReady            bool // an RNR NAK has come since the last progress
	probes              int  // sent since the last progress
	responses           int  // heard since the last progress or retry
	probesDue           int  // packets of a probe still to send
	freeNaks            int  // one for each probe, which may have drawn it

	afterGap roce.PSN // of the last answer that came ahead of a missing one

	repair   repair
	gsoProbe gsoProbe

	largest     int // the largest payload that is known to have got through
	retransmits uint64
}

func (r *recovery) refill(p *Params) {
	r.retries, r.rnrRetries, r.notReady = p.RetryCount, p.RNRRetry, false
}

func (r *recovery) startTimers(now Time) { r.waitingSince, r.probeAt = now, 0 }

func (r *recovery) stopTimers() { r.rnrUntil, r.probesDue, r.repair.due = 0, 0, 0 }

// rewind makes una the next packet to send.
func (r *requester) rewind() {
	r.next, r.psn, r.reads.asked = r.queue.Head(), r.una, 0
	r.flight.clear()
}

// Deadline returns when Expire must be called, or 0.
func (q *QP) Deadline() Time {
	return earlier(earlier(q.sendDeadline(), q.keepAliveDeadline()), earlier(q.resp.kept.until, q.exchange.ackAt))
}

func earlier(a, b Time) Time {
	if a == 0 || b != 0 && b < a {
		return b
	}
	return a
}

func (q *QP) sendDeadline() Time {
	if r := &q.req; r.rnrUntil != 0 || r.flight.batches.Len() == 0 {
		return r.rnrUntil
	}
	return earlier(q.ackDeadline(), q.probeDeadline())
}

// ackDeadline returns when the ACK timeout expires, or 0. The timeout stretches to
// the measured round trip, since sending again cannot pass a queue. While that is
// unknown it stretches fourfold at most, as the specification allows.
func (q *QP) ackDeadline() Time {
	if q.Timeout == 0 {
		return 0
	}
	a, timeout := &q.req.flight.allowed, max(q.Timeout.Duration(), minTimeout)
	return q.req.waitingSince + max(timeout, a.longestRTT, min(a.backoffRTT, 4*timeout))
}

// Expire acts on a deadline that has passed. Calling it early does no harm.
func (q *QP) Expire(now Time) {
	r := &q.req
	if until := q.resp.kept.until; until != 0 && now >= until {
		q.discardKept()
	}
	if now >= q.exchange.ackAt {
		q.hastenAck()
	}
	q.expireKeepAlive(now)
	if deadline := q.sendDeadline(); deadline == 0 || now < deadline {
		return
	}
	if r.rnrUntil != 0 {
		r.rnrUntil = 0
		return
	}
	status := q.share.statusOf(now, r.flight.oldest())
	r.flight.allowed = status.allowance
	if !status.overtaken && status.heardAt > r.waitingSince {
		r.startTimers(status.heardAt) // the packets ahead of this QP's are still being answered
	}
	if deadline := q.ackDeadline(); deadline != 0 && now >= deadline {
		q.timeOut(now, status.overtaken)
	} else if deadline := q.probeDeadline(); deadline != 0 && now >= deadline {
		q.overdue(now, status.overtaken)
	}
}

// timeOut spends a retry on the same two packets as a probe. Going back would add the
// whole flight to a queue that may still hold it, and a NAK will say if that is needed.
func (q *QP) timeOut(now Time, overtaken bool) {
	r := &q.req
	q.Counters.Timeouts.Add(1)
	if !overtaken {
		q.share.timedOut()
	}
	if !q.spendRetry(now, errTimeout) {
		return
	}
	q.Host.Raise(TimedOut, errTimeout)
	r.recovering, r.freeNaks, r.timedOut, r.probesDue = false, 0, true, 2
	r.responses = 0
	r.startTimers(now)
	r.markRepeated(now)
}

// noteSent does the bookkeeping for n packets from psn on.
func (q *QP) noteSent(now Time, n int, ackReq bool, out *Batch) {
	r := &q.req
	if r.una == r.end {
		r.since = now
	}
	if r.sinceAck += n; ackReq {
		r.sinceAck = 0
	}
	if r.psn != r.end {
		q.countRetransmits(n)
	}
	r.gsoProbe.start(q, r.psn, r.psn != r.end, out)
}

func (q *QP) countRetransmits(n int) {
	q.req.retransmits += uint64(n)
	q.Counters.Retransmits.Add(uint64(n))
}

// noteProgress follows a move of una.
func (q *QP) noteProgress(now Time) {
	r := &q.req
	r.refill(&q.Params)
	r.flight.answered(now, r.una)
	// An answer that comes a round trip after a probe shows loss, and a later one delay.
	if r.timedOut || r.probes > 0 && now-r.repeatedAt > r.flight.allowed.longestRTT {
		r.flight.heard.waited = now - r.since
	}
	r.gsoProbe.acknowledged(q, r.una)
	r.since, r.recovering, r.timedOut, r.probes, r.responses = now, false, false, 0, 0
	r.stopTimers()
	r.startTimers(now)
	if r.una == r.end {
		r.freeNaks = 0
	}
}

// retry repairs or goes back after a sign that a packet was lost.
func (q *QP) retry(now Time, why error) {
	r := &q.req
	if q.state > SQD || r.recovering || r.una == r.end {
		return
	}
	if !r.takeFreeNak() && !q.spendRetry(now, why) {
		return
	}
	q.Host.Raise(Retrying, why)
	r.flight.heard.waited = 0 // it was loss, not delay
	repairing, congested := false, true
	if errors.Is(why, errSequenceNak) {
		repairing, congested = q.startRepair()
	}
	if congested {
		q.share.congested(r.flight.oldest())
	}
	if !repairing {
		q.goBack()
	}
	r.recovering = true
}

func (q *QP) goBack() {
	r := &q.req
	r.responses, r.repair.open = 0, false
	r.rewind()
	r.stopTimers()
	r.gsoProbe.repeatFrom(r.una)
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
	q.Host.Raise(Retrying, ErrNotReady)
	r.gsoProbe = gsoProbe{}
	q.goBack()
	// The peer is alive, and rxe follows an RNR NAK with a sequence NAK.
	r.retries, r.recovering, r.timedOut, r.probes = q.RetryCount, true, false, 0
	r.rnrUntil, r.notReady = now+timer.Duration(), true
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
