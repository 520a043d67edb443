package conntrack

import (
	"fmt"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

// AllPriorities is the priority of a pause frame that stops the whole link.
const AllPriorities = 8

const (
	// quantum is 512 bit times at 1 Gb/s. A capture does not say how fast its link is, so
	// this gives the longest that a pause can have lasted.
	quantum = 512 * time.Nanosecond
	// minStall is the shortest gap that is a stall, and how long packets may still come after a pause frame.
	minStall = 100 * time.Microsecond
	// longStall is the gap beside which pauses are shown even if they do not account for it.
	longStall = 10 * time.Millisecond

	maxPausers, maxPausesKept = 64, 16
)

// Pause is what a flow control frame asks for one priority. No Quanta ends a pause.
type Pause struct {
	Frame    int
	Time     time.Time
	From     roce.MAC
	Priority int
	Quanta   uint16
}

// pauser is a port that pauses one priority.
type pauser struct {
	from     roce.MAC
	priority int
	periods  []pausePeriod // the latest last
}

// pausePeriod is a run of pause frames, each sent before the one before it ran out.
type pausePeriod struct {
	start, last, until    time.Time
	firstFrame, lastFrame int
}

func (s *pauser) latest() *pausePeriod { return &s.periods[len(s.periods)-1] }

// AddPause takes the next pause frame, for one priority.
func (t *Tracker) AddPause(p Pause) {
	t.Advance(p.Time)
	until := p.Time.Add(time.Duration(p.Quanta) * quantum)
	i := slices.IndexFunc(t.pausers, func(s *pauser) bool { return s.from == p.From && s.priority == p.Priority })
	if i >= 0 && p.Time.Before(t.pausers[i].latest().until) {
		period := t.pausers[i].latest()
		period.last, period.until, period.lastFrame, t.lastPause = p.Time, until, p.Frame, p.Time
		return
	}
	if p.Quanta == 0 {
		return
	}
	s := &pauser{from: p.From, priority: p.Priority}
	if i >= 0 {
		s = t.pausers[i]
		t.pausers = slices.Delete(t.pausers, i, i+1)
	}
	s.periods = appendBounded(s.periods, pausePeriod{p.Time, p.Time, until, p.Frame, p.Frame}, maxPausesKept)
	t.pausers, t.lastPause = appendBounded(t.pausers, s, maxPausers), p.Time
}

// appendBounded appends v, and drops the oldest element if there would be more than limit.
func appendBounded[T any](s []T, v T, limit int) []T {
	if len(s) == limit {
		s = slices.Delete(s, 0, 1)
	}
	return append(s, v)
}

// class is what decides whether a pause frame can hold a side's packets back.
type class struct {
	mac roce.MAC
	// A switch takes the priority from the VLAN tag, or by default from the DSCP's upper bits.
	byTag, byDSCP int
}

func classOf(h *roce.Header) class {
	return class{h.SrcMAC, int(h.VLAN >> 13), int(h.TrafficClass >> 5)}
}

func (k class) unmarked() bool { return k.byTag == 0 && k.byDSCP == 0 }

func (k class) has(priority int) bool {
	if priority == 0 {
		return k.unmarked()
	}
	return priority == AllPriorities || priority == k.byTag || priority == k.byDSCP
}

// overlap is how one pauser's frames lie in a gap.
type overlap struct {
	*pauser
	// most is how long they can have paused it, and spanned the time between them.
	most, spanned         time.Duration
	firstFrame, lastFrame int
}

func (s *pauser) overlap(from, to time.Time) overlap {
	within := func(start, end time.Time) time.Duration {
		return max(0, min(end.Sub(from), to.Sub(from))-max(start.Sub(from), 0))
	}
	o := overlap{pauser: s}
	for _, p := range s.periods {
		if d := within(p.start, p.until); d > 0 && from.Sub(p.last) <= minStall {
			if o.most == 0 {
				o.firstFrame = p.firstFrame
			}
			o.most, o.lastFrame = o.most+d, p.lastFrame
			if from.Sub(p.start) <= minStall { // else packets have passed in spite of it
				o.spanned += within(p.start, p.last)
			}
		}
	}
	return o
}

func (o overlap) String() string {
	what, frames := fmt.Sprint("priority ", o.priority), fmt.Sprintf("frames %d-%d", o.firstFrame, o.lastFrame)
	if o.priority == AllPriorities {
		what = "the link"
	}
	if o.firstFrame == o.lastFrame {
		frames = fmt.Sprint("frame ", o.firstFrame)
	}
	return fmt.Sprintf("%v paused %s (%s)", o.from, what, frames)
}

// pausesIn describes the pause frames that lie in a gap in the packets of class k, and says
// whether they account for it. A sender that is not known to be busy may as well have been idle,
// so then the frames themselves must span the gap.
func (t *Tracker) pausesIn(from, to time.Time, k class, busy bool) (text string, explained bool) {
	gap := to.Sub(from)
	if len(t.pausers) == 0 || gap < minStall || from.Sub(t.lastPause) > minStall {
		return "", false
	}
	var own, other overlap
	for _, s := range t.pausers {
		best := &other
		if k.has(s.priority) {
			best = &own
		}
		if o := s.overlap(from, to); o.most > best.most && (s.from != k.mac || k.mac == roce.MAC{}) {
			*best = o
		}
	}
	fills := func(o overlap) bool { return o.spanned >= gap/2 || busy && o.most >= gap/2 }
	switch {
	case fills(own):
		return own.String(), true
	case fills(other) && k.unmarked():
		return other.String() + ", though neither a DSCP nor a VLAN tag gives these packets that priority", false
	case busy && own.most > 0 && gap >= longStall:
		return fmt.Sprintf("%v, but for at most %v", own, rounded(own.most)), false
	}
	return "", false
}

// checkStall looks for pauses in the gap that p ends, before p is added.
func (c *Flow) checkStall(side int, p *dissect.Packet) {
	if len(c.tracker.pausers) == 0 || c.Packets == 0 {
		return
	}
	since := c.lastTime()
	if c.unfinished(side) { // it had more to send, whatever the other side has sent since
		since = c.sides[side].last
	}
	busy := c.unfinished(side) || c.requests[0].unanswered() || c.requests[1].unanswered() || c.handshake.pending != 0
	pauses, explained := c.tracker.pausesIn(since, p.Time, classOf(&p.Header), busy)
	if pauses == "" {
		return
	}
	gap := p.Time.Sub(since)
	c.latest.Stall = fmt.Sprintf("%v sent nothing for %v while %s", p.Header.Src, rounded(gap), pauses)
	if explained && c.Stalls == 0 || explained == (c.Stalls > 0) && gap > c.longestStall {
		c.Stall, c.StallFrame, c.longestStall = c.latest.Stall, p.Frame, gap
	}
	if explained {
		c.Stalls++
	}
}
