package transport

import (
	"fmt"
	"time"

	"github.com/gorxe/gorxe/roce"
)

// A QP with nothing to send never learns that its peer is gone. So after a silence it
// sends a duplicate, as TCP does, which every responder acknowledges without executing it.
// That takes no sequence number, no place in a queue and no access right at either end.
// One that cannot leave fails nothing, and counts as unanswered.

const (
	// keepAliveTries is how many go unanswered before the QP fails. They are spread over
	// as long as the silence before them, or over minKeepAliveWait.
	keepAliveTries   = 8
	minKeepAliveWait = time.Second
)

type keepAlive struct {
	idle       time.Duration // 0 if off
	heard      Time          // of the peer's last packet
	askedAt    Time
	tries      int // since heard
	due        bool
	unanswered int // how many acknowledgements may still come

	// After maxRounds silences with no request in either direction, the QP asks no more
	// until there is one. 0 means no limit.
	rounds, maxRounds int
	psns              [2]roce.PSN // during those rounds
}

// SetKeepAlive has an RC QP ask for its peer after a silence of idle, counted from now. 0 ends that.
// Unless maxRounds is 0, it does so only that many times between two requests.
func (q *QP) SetKeepAlive(now Time, idle time.Duration, maxRounds int) {
	const century = 100 * 365 * 24 * time.Hour // and no deadline overflows
	q.keepAlive = keepAlive{idle: min(idle, century), heard: now, unanswered: q.keepAlive.unanswered, maxRounds: maxRounds}
}

// nextPSNs changes with every request, of either side.
func (q *QP) nextPSNs() [2]roce.PSN { return [2]roce.PSN{q.req.end, q.resp.psn} }

func (k *keepAlive) hear(now Time) { k.heard, k.tries = now, 0 }

// answersKeepAlive reports whether a response is one that a keep-alive has asked for.
//
// Kernel rxe answers with the PSN of the last request other than a READ, or with 0xffffff.
// A packet in flight can have the same PSN, so that one acknowledges nothing while an answer
// may still come. If it was the packet's own ACK, it counts as lost.
func (q *QP) answersKeepAlive(p *roce.Packet, inFlight bool) bool {
	k := &q.keepAlive
	if k.unanswered == 0 || p.Opcode != roce.Ack || !p.Syndrome.IsAck() || inFlight && p.PSN != q.req.afterNonRead.Add(-1) {
		return false
	}
	k.unanswered--
	return true
}

func (q *QP) keepAliveDeadline() Time {
	switch k := &q.keepAlive; {
	case k.idle == 0 || q.state != RTS && q.state != SQD:
		return 0
	case k.tries > 0:
		return k.askedAt + max(k.idle, minKeepAliveWait)/keepAliveTries
	case k.maxRounds > 0 && k.rounds >= k.maxRounds && k.psns == q.nextPSNs():
		return 0
	default:
		return k.heard + k.idle
	}
}

// expireKeepAlive has the next Transmit ask, or gives up.
func (q *QP) expireKeepAlive(now Time) {
	k := &q.keepAlive
	if deadline := q.keepAliveDeadline(); deadline == 0 || now < deadline {
		return
	}
	if k.psns != q.nextPSNs() {
		k.psns, k.rounds = q.nextPSNs(), 0
	}
	if k.tries == 0 {
		k.rounds++
	}
	if k.tries < keepAliveTries {
		k.tries, k.askedAt, k.due = k.tries+1, now, true
		return
	}
	q.Host.Raise(PeerSilent, fmt.Errorf("%v has been silent for %v, and answered none of %d keep-alives",
		q.Path.Header.Dst, (now-k.heard).Round(time.Millisecond), keepAliveTries))
	q.Fail()
}

// sendKeepAlive adds the one that is due to out. A full batch needs none.
func (q *QP) sendKeepAlive(out *Batch) {
	k := &q.keepAlive
	if k.due = false; q.state > SQD || !q.HasRoom(out) {
		return
	}
	p := roce.KeepAlive(q.DestQP, q.req.una.Add(-1))
	out.stage(&p, 1, 0)
	q.add(out, &q.Path, true)
	k.unanswered = min(k.unanswered+1, keepAliveTries)
}
