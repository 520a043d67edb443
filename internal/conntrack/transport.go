package conntrack

import (
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

// maxSpan is the most PSNs that a request can take.
const maxSpan = 1<<23 - 1

// requests follows the request packets that one side sends, and the answers to them.
type requests struct {
	started   bool
	keptAlive bool // one has been sent
	srcPort   uint16
	first     roce.PSN
	next      roce.PSN // after the highest sent
	// slack is how far past next the next request may start, since the path MTU,
	// and so the number of responses to a READ, may be unknown.
	slack int
	last  time.Time
	// afterRead is set while the highest request is a READ, which took readPSN.
	afterRead bool
	readPSN   roce.PSN

	answered roce.PSN // after the highest acknowledged
	awaited  roce.PSN // after the highest that asked for an answer
	lastPSN  roce.PSN
	retried  roce.PSN // where the latest retransmission began
	tries    int      // how often retried has been sent
	refusal  string   // the latest NAK, until the peer makes progress
	fatal    bool

	sent, asked int       // how many were new, and how many asked for an answer
	heard       bool      // the capture has a response
	progress    time.Time // when the oldest unanswered request became that
	wentOn      bool      // a new request has followed the latest retransmission
	// midMessage and midResponse are set until the last packet of a message or READ response.
	midMessage, midResponse bool

	gaps                   []gap
	quickRounds            int
	firstQuick, firstRetry suspect

	// cutRequest and cutResponse are the latest frames, if their packets are yet to be counted.
	cutRequest, cutResponse cutFrame
	answersCut              bool // the snap length has cut off the latest responses
	// hiddenRepeats counts the packets that are cut off behind a repeat, and taken for repeats too.
	// miscounted is how many such have turned out to be new.
	hiddenRepeats, miscounted int
}

// findByQP finds the connection of an RC or UC packet. Packets name only their
// destination, so without the CM's help the two directions are paired when one
// answers a PSN of the other.
func (t *Tracker) findByQP(p *dissect.Packet) (b binding, absorbed *Flow) {
	k := dataKey(p)
	own, known := t.bindings[k]
	if !p.Opcode.Traits().Any(roce.IsResponse) || known && !own.conn.unpaired() {
		return t.find(p, k), nil
	}
	other := t.requester(p, own.conn)
	if other == nil {
		return t.find(p, k), nil
	}
	b = binding{other, 1}
	other.From.QP = p.DestQP
	if known {
		t.remove(own.conn)
		other.absorb(own.conn)
	}
	t.bind(k, b)
	return b, own.conn
}

func (c *Flow) unpaired() bool { return c.From.QP == 0 && c.Transport == "RC" }

// requester returns the unpaired connection that response p most likely answers:
// one with the same UDP source port, as Linux uses, and else the nearest PSN.
func (t *Tracker) requester(p *dissect.Packet, not *Flow) (best *Flow) {
	const searched, otherPort = 1024, 1 << 24
	bestDistance := 0
	for e, n := t.recent.Back(), 0; e != nil && n < searched; e, n = e.Prev(), n+1 {
		c := e.Value.(*Flow)
		r := &c.requests[0]
		if c == not || !c.unpaired() || !r.started || c.From.Addr != p.Header.Dst || c.To.Addr != p.Header.Src {
			continue
		}
		distance := r.next.Sub(p.PSN) + r.slack
		if distance < 0 || distance > r.next.Since(r.first)+r.slack+1 {
			continue
		}
		if r.srcPort != p.Header.SrcPort {
			distance += otherPort
		}
		if best == nil || distance < bestDistance {
			best, bestDistance = c, distance
		}
	}
	return best
}

// absorb makes o, which so far was a connection of its own, c's other direction.
func (c *Flow) absorb(o *Flow) {
	c.requests[1], c.mtu = o.requests[0], max(c.mtu, o.mtu)
	o.requests[1].countAtEnd(&o.requests[1].cutResponse, &o.Connection, c.mtu)
	c.Failed = c.Failed || o.Failed
	c.FirstFrame = min(c.FirstFrame, o.FirstFrame)
	c.Packets += o.Packets
	c.Bytes += o.Bytes
	c.Retransmits += o.Retransmits
	c.NAKs += o.NAKs
	c.BadICRCs += o.BadICRCs
	c.CNPs += o.CNPs
	c.Hidden += o.Hidden
	c.Uncounted += o.Uncounted
	c.Stalls += o.Stalls
	c.blame(suspect{o.FaultFrame, o.Fault})
	if o.longestStall > c.longestStall {
		c.Stall, c.StallFrame, c.longestStall = o.Stall, o.StallFrame, o.longestStall
	}
	c.sides[1], o.partOf = o.sides[0], c
}

func (c *Flow) addData(side int, p *dissect.Packet) {
	switch {
	case !p.HasBTH && p.Size > roce.MaxPayload:
		c.Uncounted++
		return
	case !p.HasBTH || !p.Opcode.Valid():
		return
	case p.Opcode == roce.CNP:
		c.CNPs++
		return
	}
	if c.Bytes += p.Size; c.Transport == "CM" { // its REQ is missing, or cut short
		c.Transport = p.Opcode.Service().String()
	}
	r, add := &c.requests[side], c.addRequest
	pending := &r.cutRequest
	if p.Opcode.Traits().Any(roce.IsResponse) {
		r, add = &c.requests[1-side], c.addResponse
		pending = &r.cutResponse
	}
	c.settle(r, pending, p)
	cut, packets := c.cutFrameOf(p)
	// A bad ICRC may mean a damaged PSN, after which all others would pass for repeats.
	damaged := p.ICRC == dissect.ICRCBad && p.Mistake == ""
	if p.Opcode.Service() != roce.ServiceUD {
		if packets == 1 || p.Segment != 0 {
			c.checkMTU(p)
		}
		if !damaged || !r.started || p.PSN.Sub(r.next) <= r.slack {
			add(r, p)
		}
	}
	if packets != 1 {
		c.addCut(r, pending, cut, packets)
	}
}

// checkMTU uses the rule that every packet but a message's last is one MTU long.
func (c *Flow) checkMTU(p *dissect.Packet) {
	full := !p.Opcode.Traits().Any(roce.IsLast)
	switch size := roce.MTU(p.Size); {
	case full && !size.Valid():
		c.fault(p, "%v sent %v with %d bytes, which is no path MTU", p.Header.Src, p.Opcode, size)
	case full && c.mtu == 0:
		c.mtu = size
	case full && size != c.mtu || c.mtu != 0 && size > c.mtu:
		c.fault(p, "the path MTUs differ: %v sent %v with %d bytes, and the connection's MTU is %d", p.Header.Src, p.Opcode, size, c.mtu)
	}
}

func (c *Flow) addRequest(r *requests, p *dissect.Packet) {
	if p.IsKeepAlive() { // its PSN is an old one
		r.keptAlive = true
		return
	}
	if !r.started {
		*r = requests{started: true, srcPort: p.Header.SrcPort, first: p.PSN, next: p.PSN, answered: p.PSN, awaited: p.PSN}
	}
	if !r.unanswered() {
		r.progress = p.Time
	}
	switch ahead := p.PSN.Sub(r.next); {
	case ahead < 0 && r.fillGap(p):
	case ahead < 0 && r.afterRead && p.Opcode != roce.ReadRequest && p.PSN.Sub(r.readPSN) > 0:
		c.fault(p, "%v gave a new request PSN %#x, so it passes for a duplicate: the READ at %#x uses one PSN for each response", p.Header.Src, p.PSN, r.readPSN)
	case ahead < 0:
		c.addRepeat(r, p)
	case ahead > max(r.slack, min(r.hiddenRepeats, maxPerFrame)):
		c.addGap(r, p)
		fallthrough
	default:
		r.passHidden(ahead)
		r.next, r.slack = c.span(p)
		r.afterRead, r.readPSN = p.Opcode == roce.ReadRequest, p.PSN
		r.sent, r.wentOn, r.midMessage = r.sent+1, true, !p.Opcode.Traits().Any(roce.IsLast)
	}
	// Whoever repeats a request waits for its answer, also if the snap length hides the one that asks.
	if wantsAnswer(p) || c.latest.Repeat && p.Opcode.Service() == roce.ServiceRC {
		r.awaited, r.asked = later(r.awaited, p.PSN.Add(1)), r.asked+1
	}
	r.last, r.lastPSN = p.Time, p.PSN
}

// span returns the PSN that follows request p, and how much later it may be.
func (c *Flow) span(p *dissect.Packet) (next roce.PSN, slack int) {
	packets := func(mtu roce.MTU) int { return int(min(max(1, (int64(p.Length)+int64(mtu)-1)/int64(mtu)), maxSpan)) }
	switch {
	case !p.HasHeaders && p.Opcode == roce.ReadRequest:
		return p.PSN.Add(1), maxSpan
	case p.Opcode == roce.ReadRequest && c.mtu != 0:
		return p.PSN.Add(packets(c.mtu)), 0
	case p.Opcode == roce.ReadRequest:
		return p.PSN.Add(1), packets(256) - 1
	}
	return p.PSN.Add(1), 0
}

func (c *Flow) addResponse(r *requests, p *dissect.Packet) {
	r.heard, r.answersCut = true, false
	if p.HasHeaders && p.Opcode.Traits().Any(roce.HasAETH) && !p.Syndrome.IsAck() {
		c.NAKs++
		c.fault(p, "%v answered PSN %#x with %v: %s", p.Header.Src, p.PSN, p.Syndrome, nakMeaning(p.Syndrome))
		r.answered = later(r.answered, p.PSN)
		if c.clearGaps(r); p.Syndrome == roce.NakSequence {
			c.blameGaps(r)
		}
		if !r.fatal {
			r.refusal, r.fatal = p.Syndrome.String(), p.Syndrome.IsNak() && p.Syndrome != roce.NakSequence
			c.latest.Fatal = r.fatal
		}
		return
	}
	if r.keptAlive && p.Opcode == roce.Ack && p.PSN.Sub(r.next) >= r.slack {
		return // kernel rxe answers a keep-alive with any PSN if it has had only READs
	}
	if after := p.PSN.Add(1); r.started && after.Sub(r.answered) > 0 {
		r.answer(after)
		r.progress, r.midResponse = p.Time, !p.Opcode.Traits().Any(roce.IsLast)
		c.clearGaps(r)
	}
}

// answer takes in that all before a PSN has been acknowledged.
func (r *requests) answer(after roce.PSN) {
	r.answered = later(r.answered, after)
	r.cutRequest.acknowledged = r.answered.Sub(r.cutRequest.psn)
	if !r.fatal {
		r.refusal = ""
	}
	if n := after.Sub(r.next); n > 0 && n <= r.slack {
		r.passHidden(n)
		r.next, r.slack = after, r.slack-n
	}
}

func nakMeaning(s roce.Syndrome) string {
	switch {
	case s.IsRNR():
		return "no receive was posted"
	case s == roce.NakSequence:
		return "that packet never reached it, or was dropped there"
	case s == roce.NakInvalidRequest:
		return "the QP does not allow the operation, the message is too long for its receive, or the path MTUs differ"
	case s == roce.NakRemoteAccess:
		return "the key, the address range or the access rights are wrong"
	case s == roce.NakRemoteOperation:
		return "the responder failed, for instance on a receive that is too small or badly registered"
	}
	return "the specification does not define it"
}

func later(a, b roce.PSN) roce.PSN {
	if b.Sub(a) > 0 {
		return b
	}
	return a
}

// rounded keeps three significant digits.
func rounded(d time.Duration) time.Duration {
	unit := time.Duration(1)
	for d.Abs()/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit)
}
