package conntrack

import (
	"fmt"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

// requests follows the request packets that one side sends, and the answers to them.
type requests struct {
	started bool
	srcPort uint16
	first   roce.PSN
	next    roce.PSN // after the highest sent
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
}

// findByQP finds the connection of an RC or UC packet. Packets name only their
// destination, so without the CM's help the two directions are paired when one
// answers a PSN of the other.
func (t *Tracker) findByQP(p *dissect.Packet) (b binding, absorbed *Flow) {
	k := key{src: p.Header.Src, dst: p.Header.Dst, id: p.DestQP}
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
		distance := r.next.Add(r.slack).Sub(p.PSN)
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
	c.Failed = c.Failed || o.Failed
	c.FirstFrame = min(c.FirstFrame, o.FirstFrame)
	c.Packets += o.Packets
	c.Bytes += o.Bytes
	c.Retransmits += o.Retransmits
	c.NAKs += o.NAKs
	c.BadICRCs += o.BadICRCs
	c.CNPs += o.CNPs
	if o.Fault != "" && (c.Fault == "" || o.FaultFrame < c.FaultFrame) {
		c.Fault, c.FaultFrame = o.Fault, o.FaultFrame
	}
}

func (c *Flow) addData(side int, p *dissect.Packet) {
	switch {
	case !p.HasBTH || !p.Opcode.Valid():
		return
	case p.Opcode == roce.CNP:
		c.CNPs++
		return
	}
	c.Bytes += p.Size
	if p.Opcode.Service() == roce.ServiceUD {
		return
	}
	c.checkMTU(p)
	r, add := &c.requests[side], c.addRequest
	if p.Opcode.Traits().Any(roce.IsResponse) {
		r, add = &c.requests[1-side], c.addResponse
	}
	// A bad ICRC may mean a damaged PSN, after which all others would pass for repeats.
	if damaged := p.ICRC == dissect.ICRCBad && p.Mistake == ""; !damaged || !r.started || p.PSN.Sub(r.next) <= r.slack {
		add(r, p)
	}
}

// checkMTU uses the rule that every packet but a message's last is one MTU long.
func (c *Flow) checkMTU(p *dissect.Packet) {
	full := !p.Opcode.Traits().Any(roce.IsLast)
	switch size := roce.MTU(p.Size); {
	case p.Cut && (c.mtu == 0 || size > c.mtu) && !size.Valid(): // perhaps a super-frame
	case full && !size.Valid():
		c.fault(p, "%v sent %v with %d bytes, which is no path MTU", p.Header.Src, p.Opcode, size)
	case full && c.mtu == 0:
		c.mtu = size
	case full && size != c.mtu || c.mtu != 0 && size > c.mtu:
		c.fault(p, "the path MTUs differ: %v sent %v with %d bytes, and the connection's MTU is %d", p.Header.Src, p.Opcode, size, c.mtu)
	}
}

func (c *Flow) addRequest(r *requests, p *dissect.Packet) {
	if !r.started {
		*r = requests{started: true, srcPort: p.Header.SrcPort, first: p.PSN, next: p.PSN, answered: p.PSN, awaited: p.PSN}
	}
	switch ahead := p.PSN.Sub(r.next); {
	case ahead < 0 && r.afterRead && p.Opcode != roce.ReadRequest && p.PSN.Sub(r.readPSN) > 0:
		c.fault(p, "%v gave a new request PSN %#x, so it passes for a duplicate: the READ at %#x uses one PSN for each response", p.Header.Src, p.PSN, r.readPSN)
	case ahead < 0:
		c.addRepeat(r, p)
	case ahead > r.slack:
		c.fault(p, "%v skipped from PSN %#x to %#x: the packets between were lost before the capture, or by it", p.Header.Src, r.next, p.PSN)
		fallthrough
	default:
		r.next, r.slack = c.span(p)
		r.afterRead, r.readPSN = p.Opcode == roce.ReadRequest, p.PSN
	}
	if p.Opcode.Service() == roce.ServiceRC && (p.AckReq || !p.Opcode.Traits().Any(roce.IsSend|roce.IsWrite)) {
		r.awaited = later(r.awaited, p.PSN.Add(1))
	}
	r.last, r.lastPSN = p.Time, p.PSN
}

// span returns the PSN that follows request p, and how much later it may be.
func (c *Flow) span(p *dissect.Packet) (next roce.PSN, slack int) {
	const most = 1<<23 - 1
	packets := func(mtu roce.MTU) int { return int(min(max(1, (int64(p.Length)+int64(mtu)-1)/int64(mtu)), most)) }
	switch {
	case !p.HasHeaders && p.Opcode == roce.ReadRequest:
		return p.PSN.Add(1), most
	case p.Opcode == roce.ReadRequest && c.mtu != 0:
		return p.PSN.Add(packets(c.mtu)), 0
	case p.Opcode == roce.ReadRequest:
		return p.PSN.Add(1), packets(256) - 1
	case p.Cut: // it may be a super-frame
		return p.PSN.Add(1), p.Size / p.Opcode.HeaderLen()
	}
	return p.PSN.Add(1), 0
}

func (c *Flow) addRepeat(r *requests, p *dissect.Packet) {
	c.Retransmits++
	c.latest.Repeat = true
	if p.PSN.Sub(r.lastPSN) <= 0 || p.Opcode == roce.ReadRequest {
		if r.tries == 0 || r.retried != p.PSN {
			r.retried, r.tries = p.PSN, 1
		}
		r.tries++
	}
	why := "no acknowledgement came in time, or packets were reordered"
	switch answered := p.PSN.Sub(r.answered) < 0; {
	case p.Opcode.Service() != roce.ServiceRC:
		why = "packets were duplicated or reordered"
	case p.Opcode == roce.ReadRequest:
		why = "a READ response was lost or late"
	case answered:
		why = "its acknowledgement was lost or late"
	}
	c.fault(p, "%v sent PSN %#x again after %v: %s", p.Header.Src, p.PSN, rounded(p.Time.Sub(r.last)), why)
}

func (c *Flow) addResponse(r *requests, p *dissect.Packet) {
	if p.HasHeaders && p.Opcode.Traits().Any(roce.HasAETH) && !p.Syndrome.IsAck() {
		c.NAKs++
		c.fault(p, "%v answered PSN %#x with %v: %s", p.Header.Src, p.PSN, p.Syndrome, nakMeaning(p.Syndrome))
		r.answered = later(r.answered, p.PSN)
		if !r.fatal {
			r.refusal, r.fatal = p.Syndrome.String(), p.Syndrome.IsNak() && p.Syndrome != roce.NakSequence
			c.latest.Fatal = r.fatal
		}
		return
	}
	if after := p.PSN.Add(1); r.started && after.Sub(r.answered) > 0 {
		r.answered = after
		if !r.fatal {
			r.refusal = ""
		}
		if n := after.Sub(r.next); n > 0 && n <= r.slack {
			r.next, r.slack = after, r.slack-n
		}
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

// vainTries returns how often the first unanswered request has been sent, if it has been repeated.
func (r *requests) vainTries() int {
	if !r.started || r.awaited.Sub(r.answered) <= 0 || r.retried != r.answered {
		return 0
	}
	return r.tries
}

func (r *requests) outcome(sender Endpoint) string {
	if r.fatal {
		return fmt.Sprintf("both QPs failed with %s", r.refusal)
	}
	if !r.started || r.awaited.Sub(r.answered) <= 0 {
		return ""
	}
	s := fmt.Sprintf("PSN %#x of %v was never acknowledged", r.answered, sender.Addr)
	if r.vainTries() > 0 {
		s += fmt.Sprintf(" in %d tries", r.tries)
	}
	if r.refusal != "" {
		s += ", the last answer being " + r.refusal
	}
	return s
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
