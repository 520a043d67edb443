package conntrack

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// minSilence is the shortest time without a packet that is worth a word at the end.
const minSilence = 100 * time.Millisecond

// activity is when one side has last sent.
type activity struct {
	last  time.Time
	frame int // 0 if it never has
	class class
	// asking is since when it has asked for an answer without any packet from the other side.
	asking time.Time
}

// touch follows each packet.
func (c *Flow) touch(side int, p *dissect.Packet) {
	if c.requests[0].started || c.requests[1].started {
		c.longestGap = max(c.longestGap, p.Time.Sub(c.lastTime()))
	}
	own := &c.sides[side]
	own.last, own.frame, own.class = p.Time, p.Frame, classOf(&p.Header)
	if own.asking.IsZero() && wantsAnswer(p) {
		own.asking = p.Time
	}
	c.sides[1-side].asking = time.Time{}
}

func wantsAnswer(p *dissect.Packet) bool {
	t := p.Opcode.Traits()
	return p.HasBTH && p.Opcode.Valid() && p.Opcode.Service() == roce.ServiceRC && !t.Any(roce.IsResponse) && (p.AckReq || !t.Any(roce.IsSend|roce.IsWrite))
}

func (c *Flow) lastTime() time.Time {
	if c.sides[1].last.After(c.sides[0].last) {
		return c.sides[1].last
	}
	return c.sides[0].last
}

// oneWay reports whether the capture has the packets of only one side.
func (c *Flow) oneWay() bool { return c.sides[0].frame == 0 || c.sides[1].frame == 0 }

// unfinished reports whether a side is in the middle of a message or a READ response.
func (c *Flow) unfinished(side int) bool {
	return c.requests[side].midMessage || c.requests[1-side].midResponse
}

// Summary returns the connection as it stands.
func (c *Flow) Summary() Connection {
	s := c.Connection
	for side := range c.requests {
		r := &c.requests[side]
		r.countAtEnd(&r.cutRequest, &s, c.mtu)
		r.countAtEnd(&r.cutResponse, &s, c.mtu)
		s.Retransmits -= r.miscounted
		r.blameAtEnd(&s)
	}
	parts := []string{c.requestsOutcome(0), c.requestsOutcome(1), c.handshakeOutcome(), c.pausedAtEnd()}
	s.Outcome = strings.Join(slices.DeleteFunc(parts, func(s string) bool { return s == "" }), "; ")
	s.Failed = s.Failed || max(c.requests[0].vainTries(), c.requests[1].vainTries(), c.handshake.vainTries()) >= hopeless
	return s
}

func (r *requests) unanswered() bool {
	return r.started && !r.answersCut && r.awaited.Sub(r.answered) > 0
}

// vainTries returns how often the first unanswered request has been sent, if it has been repeated.
// In a capture without the answers, that is where the requester has gone back to and stayed.
func (r *requests) vainTries() int {
	if !r.unanswered() || r.heard && r.retried != r.answered || !r.heard && r.wentOn {
		return 0
	}
	return r.tries
}

func (c *Flow) requestsOutcome(side int) string {
	r, sender, receiver := &c.requests[side], c.End(side).Addr, c.End(1-side).Addr
	switch {
	case r.fatal:
		return fmt.Sprintf("both QPs failed with %s", r.refusal)
	case r.midResponse && r.vainTries() == 0:
		return c.unfinishedOutcome(1-side, "a READ response", r.answered)
	case !r.unanswered() && r.midMessage:
		return c.unfinishedOutcome(side, "a message", r.next)
	case !r.unanswered():
		return ""
	case r.vainTries() > 0:
		return fmt.Sprintf("PSN %#x of %v was never acknowledged in %d tries%s", r.retried, sender, r.tries, r.lastAnswer())
	case c.oneWay() && r.asked > 1:
		return fmt.Sprintf("the capture has only this direction, so it does not show whether %v answered", receiver)
	}
	return fmt.Sprintf("PSN %#x of %v was never acknowledged%s", r.answered, sender, r.lastAnswer())
}

func (r *requests) lastAnswer() string {
	if r.refusal == "" {
		return ""
	}
	return ", the last answer being " + r.refusal
}

func (c *Flow) unfinishedOutcome(side int, what string, next roce.PSN) string {
	sender := c.End(side).Addr
	if c.tracker.now.Sub(c.sides[side].last) < minSilence {
		return fmt.Sprintf("%v had not finished %s, whose next PSN is %#x", sender, what, next)
	}
	return fmt.Sprintf("%v fell silent in the middle of %s, before PSN %#x", sender, what, next)
}

func (c *Flow) handshakeOutcome() string {
	switch h := &c.handshake; {
	case h.pending == 0 && h.state == connected:
		return c.openOutcome()
	case c.oneWay() && h.vainTries() == 1 && h.pending == mad.AttrREP:
		return "accepted, but the capture has only this direction"
	case c.oneWay() && h.vainTries() == 1 && h.pending == mad.AttrDREQ && c.Packets > 1:
		return h.state
	}
	return c.handshake.outcome()
}

// openOutcome describes a connection that nobody has disconnected. A host that has crashed
// leaves one, so it says what the capture shows of life at its end.
func (c *Flow) openOutcome() string {
	now := c.tracker.now
	for side, own := range c.sides {
		asking := c.sides[1-side].asking
		if own.frame != 0 && !asking.IsZero() && (now.Sub(asking) >= minSilence || c.requests[1-side].vainTries() >= hopeless) {
			return fmt.Sprintf("never disconnected, but %v has been silent for %v, since frame %d", c.End(side).Addr, rounded(now.Sub(own.last)), own.frame)
		}
	}
	switch silence := now.Sub(c.lastTime()); {
	case c.oneWay():
		return "connected, but the capture has only this direction"
	case c.From.QP == 0 || c.To.QP == 0:
		return "connected, but the capture does not say which QPs are its"
	case silence >= max(minSilence, 2*c.longestGap):
		return fmt.Sprintf("never disconnected, but silent for %v, since frame %d: idle, or a side has gone", rounded(silence), c.LastFrame)
	case c.unfinished(0) || c.unfinished(1) || c.requests[0].unanswered() || c.requests[1].unanswered():
		return "never disconnected"
	case silence == 0:
		return connected + " at the capture's last frame, so a silence after it would not show"
	}
	return connected
}

// pausedAtEnd describes the pauses that have followed the last packet, if a side had more to send.
func (c *Flow) pausedAtEnd() string {
	for side, own := range c.sides {
		if own.frame == 0 || !c.unfinished(side) && !c.requests[1-side].unanswered() {
			continue
		}
		if pauses, explained := c.tracker.pausesIn(c.lastTime(), c.tracker.now, own.class, true); explained {
			return "after the last packet " + pauses
		}
	}
	return ""
}
