package conntrack

import (
	"fmt"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

// A repeat or a gap in the PSNs is not always a fault. A requester may probe for a late ACK,
// and a capture may miss packets that arrived. What follows decides.

const (
	// quick is less than the usual ACK timeouts, which start at 67 ms.
	quick = 50 * time.Millisecond
	// Quick retransmissions are a fault once there are manyRounds of them, and one in manyShare requests.
	manyRounds, manyShare = 3, 10
	maxGaps               = 16
)

// suspect is a fault that may turn out to be none.
type suspect struct {
	frame int
	text  string
}

// gap is a run of PSNs that the capture lacks, and that have not been acknowledged yet.
type gap struct {
	suspect
	from, to roce.PSN
	missing  int
	filled   bool // some have come late
}

// blame makes s the first fault, unless there is an earlier one.
func (c *Connection) blame(s suspect) {
	if s.text != "" && (c.Fault == "" || s.frame < c.FaultFrame) {
		c.Fault, c.FaultFrame = s.text, s.frame
	}
}

func (c *Flow) suspect(p *dissect.Packet, format string, args ...any) suspect {
	s := suspect{p.Frame, fmt.Sprintf(format, args...)}
	if c.latest.Fault == "" {
		c.latest.Fault = s.text
	}
	return s
}

func (c *Flow) fault(p *dissect.Packet, format string, args ...any) {
	c.blame(c.suspect(p, format, args...))
}

func (c *Flow) addGap(r *requests, p *dissect.Packet) {
	s := c.suspect(p, "%v skipped from PSN %#x to %#x: the packets between were lost before the capture, or by it", p.Header.Src, r.next, p.PSN)
	switch missing := p.PSN.Sub(r.next) - r.slack; {
	case p.Opcode.Service() != roce.ServiceRC:
		c.blame(s)
	case len(r.gaps) == maxGaps:
		r.gaps[maxGaps-1].missing += missing
	default:
		r.gaps = append(r.gaps, gap{suspect: s, from: r.next, to: p.PSN, missing: missing})
	}
}

// fillGap reports whether a request with an old PSN has merely been overtaken.
func (r *requests) fillGap(p *dissect.Packet) bool {
	for i := range r.gaps {
		if g := &r.gaps[i]; g.missing > 0 && p.PSN.Sub(g.from) >= 0 && p.PSN.Sub(g.to) < 0 && p.Time.Sub(r.last) < quick {
			g.missing--
			g.filled = true
			return true
		}
	}
	return false
}

// clearGaps forgets the gaps that have been acknowledged: their packets did arrive.
func (c *Flow) clearGaps(r *requests) {
	for len(r.gaps) > 0 && r.answered.Sub(r.gaps[0].to) >= 0 {
		c.Missed += r.gaps[0].missing
		r.gaps = r.gaps[1:]
	}
}

// blameGaps follows a sign that the responder did not get all requests either.
func (c *Flow) blameGaps(r *requests) {
	if len(r.gaps) > 0 {
		c.blame(r.gaps[0].suspect)
		r.gaps = nil
	}
}

// blameAtEnd judges what is still in doubt.
func (r *requests) blameAtEnd(c *Connection) {
	for _, g := range r.gaps {
		if g.missing > 0 {
			c.blame(g.suspect)
		}
	}
	if r.quickRounds >= manyRounds && r.quickRounds*manyShare >= r.sent {
		c.blame(suspect{r.firstQuick.frame, fmt.Sprintf("%s; it went back so %d times", r.firstQuick.text, r.quickRounds)})
	}
}

func (c *Flow) addRepeat(r *requests, p *dissect.Packet) {
	c.Retransmits++
	c.latest.Repeat = true
	answered, reliable := p.PSN.Sub(r.answered) < 0, p.Opcode.Service() == roce.ServiceRC
	why := "no acknowledgement came in time, or packets were reordered"
	switch {
	case !reliable:
		why = "packets were duplicated or reordered"
	case p.Opcode == roce.ReadRequest:
		why = "a READ response was lost or late"
	case answered:
		why = "its acknowledgement was lost or late"
	}
	wait := p.Time.Sub(r.last)
	s := c.suspect(p, "%v sent PSN %#x again after %v: %s", p.Header.Src, p.PSN, rounded(wait), why)
	if !answered && !c.oneWay() { // the timer has run since the last progress, whatever was sent meanwhile
		wait = max(wait, p.Time.Sub(r.progress))
	}
	if p.PSN.Sub(r.lastPSN) <= 0 || p.Opcode == roce.ReadRequest {
		r.startRound(p.PSN, s, wait)
	}
	if !reliable || wait >= quick || r.tries >= hopeless || len(r.gaps) > 0 && r.gaps[0].filled {
		if c.blameGaps(r); r.tries >= hopeless {
			c.blame(r.firstRetry)
		}
		c.blame(s)
	}
}

// startRound follows a request by which the requester goes back.
func (r *requests) startRound(psn roce.PSN, s suspect, wait time.Duration) {
	if r.tries == 0 || r.retried != psn {
		r.retried, r.tries, r.firstRetry = psn, 1, s
	}
	r.tries, r.wentOn = r.tries+1, false
	if wait < quick {
		if r.quickRounds++; r.quickRounds == 1 {
			r.firstQuick = s
		}
	}
}
