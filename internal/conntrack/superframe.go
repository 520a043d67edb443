package conntrack

import (
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

// minPacket is a BTH and an ICRC.
const minPacket = 12 + roce.ICRCLen

// maxPerFrame is how many packets Linux puts in a super-frame.
const maxPerFrame = 128

// cutFrame is what the snap length has left of a frame that may be a super-frame. All packets
// of one but the last have one size, so that size says how many there are. If it is unknown,
// the PSNs that follow tell.
type cutFrame struct {
	opcode roce.Opcode
	psn    roce.PSN
	length int // from the BTH on; 0 if there is no such frame
	// counted is how much payload the connection has been given for it so far.
	counted int
	// several means that it cannot be one packet.
	several bool
	repeat  bool
	// acknowledged is how many PSNs from psn on have been.
	acknowledged int
}

func (f *cutFrame) full() bool { return !f.opcode.Traits().Any(roce.IsLast) }

// sizeWith returns the size of a packet like the first that has some payload.
func (f *cutFrame) sizeWith(payload int) int {
	return f.opcode.HeaderLen() + payload + roce.PadLen(payload) + roce.ICRCLen
}

func (f *cutFrame) packetsOf(size int) int { return (f.length + size - 1) / size }

// cutFrameOf returns the frame that p starts if more packets may hide behind p, and how many
// it holds if that is known.
func (c *Flow) cutFrameOf(p *dissect.Packet) (f cutFrame, packets int) {
	if p.Rest == 0 && (!p.Cut || p.Segment != 0) {
		return cutFrame{}, 1
	}
	f = cutFrame{opcode: p.Opcode, psn: p.PSN, counted: p.Size}
	f.length = f.sizeWith(p.Size) + p.Rest
	// Segmentation and receive offload both need a UDP checksum, which RoCE otherwise does without.
	offloaded, traits := p.Header.Checksum != 0, p.Opcode.Traits()
	var size int
	switch {
	case p.Rest > 0:
		size = f.sizeWith(p.Size)
	case !traits.Any(roce.HasPayload):
		size = f.sizeWith(0)
	case !offloaded && p.Size <= roce.MaxPayload:
		size = f.length
	case f.full() && c.mtu != 0:
		size = f.sizeWith(int(c.mtu))
	case f.full() && (roce.MTU(p.Size).Valid() || p.Size < 256):
		size = f.length
	case traits.Any(roce.HasRETH) && !f.full() && p.HasHeaders && p.Length <= roce.MaxPayload:
		size = f.sizeWith(int(p.Length))
	default:
		f.several = f.full() || p.Size > roce.MaxPayload || c.mtu != 0 && p.Size > int(c.mtu)
		return f, 0
	}
	if f.length < size+minPacket {
		return cutFrame{}, 1
	}
	return f, f.packetsOf(size)
}

// fits reports whether the frame can hold n packets, and the path MTU if that follows from it.
func (f *cutFrame) fits(n int) (mtu roce.MTU, ok bool) {
	if n < 1 || n == 1 && f.several {
		return 0, false
	}
	if f.full() {
		for mtu = 256; mtu <= roce.MaxPayload; mtu *= 2 {
			if f.packetsOf(f.sizeWith(int(mtu))) == n {
				return mtu, true
			}
		}
		return 0, false
	}
	size := (f.length + 4*n - 1) / (4 * n) * 4
	if f.opcode.Service() == roce.ServiceUD && n*size != f.length { // its sender's PSNs also go to others
		return 0, false
	}
	return 0, size >= f.sizeWith(0) && size <= f.sizeWith(roce.MaxPayload) && (n-1)*size+minPacket <= f.length
}

// count adds the packets that follow the first of a frame of n.
func (f *cutFrame) count(c *Connection, n int) {
	overhead := minPacket
	if !f.full() {
		overhead = f.sizeWith(0)
	}
	if n > 1 {
		c.Packets += n - 1
		c.Hidden += n - 1
		c.Bytes += max(0, f.length-f.sizeWith(0)-(n-1)*overhead) - f.counted
	}
	if f.repeat {
		c.Retransmits += n - 1
	}
}

// countAtEnd counts a frame of r's requester or responder that no packet with a later PSN has followed.
func (r *requests) countAtEnd(f *cutFrame, c *Connection, mtu roce.MTU) {
	_, fits := f.fits(f.acknowledged)
	switch {
	case f.length == 0:
	case f.full() && mtu != 0:
		f.count(c, f.packetsOf(f.sizeWith(int(mtu))))
	case f == &r.cutResponse && r.next == f.psn.Add(1) && r.slack == 0: // nothing more was asked for
	case fits && !r.answersCut && (f.full() || f.length%f.acknowledged == 0):
		f.count(c, f.acknowledged)
	case f.length >= f.sizeWith(0)+minPacket:
		c.Uncounted++
	}
}

// settle counts the frame that r's requester or responder sent before p, if it is uncounted.
func (c *Flow) settle(r *requests, f *cutFrame, p *dissect.Packet) {
	if f.length == 0 {
		return
	}
	n := p.PSN.Sub(f.psn)
	// An ACK may skip PSNs, and so may a request, after new ones that were hidden behind a repeat.
	maySkip := p.Opcode == roce.Ack || r.hiddenRepeats > 0 && !f.several
	if mtu, ok := f.fits(n); ok && (n == 1 || !maySkip) {
		if c.mtu == 0 && n > 2 { // the size of two packets fits more than one MTU
			c.mtu = mtu
		}
		c.reveal(r, f, n)
	} else {
		r.countAtEnd(f, &c.Connection, c.mtu)
	}
	*f = cutFrame{}
}

// reveal takes in that f holds n packets.
func (c *Flow) reveal(r *requests, f *cutFrame, n int) {
	f.count(&c.Connection, n)
	switch after := f.psn.Add(n); {
	case !r.started:
	case f.opcode == roce.ReadRequest:
		r.slack = maxSpan
	case f.repeat: // new requests may follow it in its frame
		r.slack, r.hiddenRepeats = min(r.slack+n-1, maxSpan), r.hiddenRepeats+n-1
	case !f.opcode.Traits().Any(roce.IsResponse):
		if after.Sub(r.next) >= 0 {
			r.next, r.slack = after, 0
		}
	case f.opcode != roce.Ack:
		r.answer(after)
	}
}

// passHidden takes in that n PSNs from r.next on were used in packets that do not show.
func (r *requests) passHidden(n int) {
	n = min(max(n, 0), r.hiddenRepeats)
	r.hiddenRepeats, r.miscounted = r.hiddenRepeats-n, r.miscounted+n
}

// addCut follows the addition of p, the first packet of f, which has n or, for 0, an unknown number.
// What the other packets say is unknown, such as whether they end a message.
func (c *Flow) addCut(r *requests, pending *cutFrame, f cutFrame, n int) {
	f.repeat = c.latest.Repeat
	response := f.opcode.Traits().Any(roce.IsResponse)
	if response {
		r.answersCut, r.midResponse = n > 1 || f.several, false
	} else if !f.repeat {
		r.midMessage = false
	}
	if n > 0 {
		c.reveal(r, &f, n)
		return
	}
	if *pending = f; !response && r.started {
		r.slack = max(r.slack, f.psn.Add(f.length/minPacket).Sub(r.next))
	}
}
