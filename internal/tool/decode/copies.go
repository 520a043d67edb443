package decode

import (
	"hash/maphash"
	"net/netip"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/recent"
	"github.com/gorxe/gorxe/roce"
)

// A capture may hold a packet several times that was sent once. Over IPv6, and from senders
// with a constant IPv4 ID, a retransmission has the very same bytes as such a copy. So:
//
//   - Across places, such as two interfaces or both sides of a router, a packet is a copy if
//     its place has seen it less often than some other place has.
//   - At one place, a mirror copies all packets of a path, and at once. A sender repeats only
//     some, after a timeout or a NAK. So each packet votes on how often its path is copied,
//     and is judged only when those after it have voted too. Three quarters of the votes
//     decide, or a third if the sender counts its IPv4 IDs.

const (
	// maxRemembered is how many packets may pass between one and its copy.
	maxRemembered = 1 << 15
	// maxCopies is how often a mirror may show a packet at one place.
	maxCopies = 4
	// maxPlaces is how many places of a path are remembered.
	maxPlaces = 32
	// A copy that follows within promptDelay is too early for a timeout. After maxDelay it is
	// more likely a retransmission, unless that would have another IPv4 ID.
	promptDelay, maxDelay, maxNumberedDelay = time.Millisecond, 50 * time.Millisecond, time.Second
	// fewVotes is how many packets it takes to trust repeats that could also be the sender's.
	// At manyVotes the earlier ones are halved.
	fewVotes, manyVotes = 8, 1024
	// A packet votes after maxDelay or voteAfter more packets, and is judged after holdTime or judgeAfter.
	voteAfter, judgeAfter, holdTime = 4096, 4096 + 256, 250 * time.Millisecond
)

// inlet is where in a host a frame was captured.
type inlet struct {
	source int32  // the interface of a pcapng file
	index  uint32 // the kernel's interface, in a cooked capture
	kind   uint8  // of a cooked capture's packet, such as outgoing
}

func inletOf(f dissect.Frame) inlet {
	at := inlet{source: int32(f.Interface)}
	switch {
	case f.Link == dissect.LinkCooked && len(f.Data) >= 16:
		at.kind = f.Data[1]
	case f.Link == dissect.LinkCooked2 && len(f.Data) >= 20:
		at.index, at.kind = be.Uint32(f.Data[4:]), f.Data[10]
	}
	return at
}

// place is where on its way a packet was seen.
type place struct {
	inlet
	tunnel   uint64 // a hash
	src, dst roce.MAC
	vlan     uint16
	hopLimit uint8
}

// identity is what a packet keeps on its way through a bridge or a router.
type identity struct {
	src, dst    netip.Addr
	id, srcPort uint16
	opcode      roce.Opcode
	syndrome    roce.Syndrome
	qp, srcQP   uint32
	psn         roce.PSN
}

func identityOf(p *dissect.Packet) identity {
	return identity{p.Header.Src, p.Header.Dst, p.Header.ID, p.Header.SrcPort, p.Opcode, p.Syndrome, p.DestQP, p.SrcQP, p.PSN}
}

// hashed is an identity without pointers, which maphash takes much faster.
type hashed struct {
	src, dst [16]byte
	rest     [3]uint64
}

// direction is what is known of the packets on one path.
type direction struct {
	reverse *direction
	// packets, naks and repeats count what the other direction may react to.
	packets, naks, repeats uint32
	lastResponse           roce.PSN
	lastID                 uint16
	// numbered means that the IPv4 ID changes from packet to packet.
	numbered bool
	// seen counts the packets that have voted, and elsewhere those that had just been at another place.
	seen, elsewhere int
	spots           []*spot
}

// spot is a place, with the votes of one direction's packets on how often they show there.
type spot struct {
	place
	// quick has the votes of bursts that come too soon for a sender's, and slow of all without a visible cause.
	quick, slow votes
}

// votes counts bursts: [n] is how many had n sightings or more.
type votes [maxCopies + 1]int32

func (v *votes) add(size int32) {
	if size > maxCopies { // some of them were sent, so it says nothing
		return
	}
	for n := range size {
		v[n+1]++
	}
	if v[1] == manyVotes {
		for n := range v {
			v[n] /= 2
		}
	}
}

// size returns the largest n for which that many twelfths of the bursts had n sightings or more.
func (v *votes) size(twelfths int32) int32 {
	n := int32(maxCopies)
	for n > 1 && (v[n] == 0 || 12*v[n] < twelfths*v[1]) {
		n--
	}
	return n
}

func (d *direction) spot(at place) *spot {
	for _, s := range d.spots {
		if s.place == at {
			return s
		}
	}
	if len(d.spots) == maxPlaces {
		d.spots = slices.Delete(d.spots, 0, 1)
	}
	d.spots = append(d.spots, &spot{place: at})
	return d.spots[len(d.spots)-1]
}

// multiple returns how often the path's packets show at a place.
func (d *direction) multiple(s *spot) int32 {
	const most, many = 9, 4 // twelfths
	answersToo := func() bool {
		return slices.ContainsFunc(d.reverse.spots, func(r *spot) bool { return r.quick.size(most) > 1 || r.slow.size(most) > 1 })
	}
	switch quick := s.quick.size(most); {
	case d.numbered && s.slow[1] >= fewVotes: // its sender makes no copies, so a mirror may lose many
		return s.slow.size(many)
	case d.numbered:
		return s.slow.size(most)
	case quick > 1 && (s.quick[1] > 1 || d.reverse.seen == 0 || answersToo()):
		return quick
	case s.slow[2] > 0 && (s.slow[1] >= manyVotes/4 && d.reverse.seen > 0 || s.slow[1] >= fewVotes && answersToo()):
		return s.slow.size(most)
	}
	return 1
}

// sighting is a packet at one place. Sightings are numbered from 1, and 0 is none.
type sighting struct {
	*spot
	identity, content uint64 // hashes
	path              *direction
	time              time.Duration
	frame             int
	// previous is the same packet's sighting before, and here that at this place.
	previous, here int
	// chain is the sighting before it in its bucket.
	chain int
	// A burst is a packet's repeats at one place. The slow burst has all that lack a visible cause,
	// and the quick one those that come at once. A burst's first sighting has its size, and votes.
	slowFirst, quickFirst int
	slowSize, quickSize   int32
	// answers and causes are the reverse direction's counts at the time.
	answers, causes uint32
	management      bool // to QP1, where timeouts are long
	abstains        bool
	replayed        bool // as in files that were joined end to end

	// sent is how often this place has seen the packet sent, and most how often any has.
	// copies is how many copies have followed the latest time.
	sent, most, copies int32
}

// copies finds the packets that a capture holds more often than they were sent.
type copies struct {
	ring         []sighting
	total, voted int
	// buckets has the latest sighting for each hash of an identity. A chain ends where the ring
	// has forgotten, so unlike a map it needs no deletions.
	buckets  []int
	paths    recent.Map[path, *direction]
	seed     maphash.Seed
	start    time.Time
	furthest time.Duration
}

func newCopies() *copies {
	c := &copies{seed: maphash.MakeSeed()}
	c.grow()
	return c
}

// at returns a sighting, or nil if it is forgotten.
func (c *copies) at(n int) *sighting {
	if n == 0 || n <= c.total-maxRemembered {
		return nil
	}
	return &c.ring[(n-1)%maxRemembered]
}

func (c *copies) direction(h *roce.Header) *direction {
	way := path{h.Src, h.Dst}
	d, known := c.paths.Get(way)
	if !known {
		d = &direction{lastID: h.ID}
		d.reverse = &direction{reverse: d}
		c.paths.Put(way.reversed(), d.reverse)
		c.paths.Put(way, d)
	}
	if d.packets > 0 && d.lastID != h.ID {
		d.numbered = true
	}
	d.lastID = h.ID
	return d
}

// hash includes the packet's fault, since one that was damaged between two places must not pass for a copy.
func (c *copies) hash(p *dissect.Packet) uint64 {
	id := identityOf(p)
	return maphash.Comparable(c.seed, hashed{id.src.As16(), id.dst.As16(), [3]uint64{
		uint64(id.id)<<32 | uint64(id.srcPort)<<16 | uint64(id.opcode)<<8 | uint64(id.syndrome), uint64(id.qp)<<32 | uint64(id.srcQP),
		uint64(p.Reason)<<32 | uint64(id.psn),
	}})
}

// add records a packet that has a BTH, and returns the number by which to judge it.
func (c *copies) add(p *dissect.Packet, in inlet, via tunnel) int {
	if c.total == 0 {
		c.start = p.Time
	}
	now := p.Time.Sub(c.start)
	h, d := &p.Header, c.direction(&p.Header)
	at := place{inlet: in, src: h.SrcMAC, dst: h.DstMAC, vlan: h.VLAN, hopLimit: h.HopLimit}
	if via.name != "" {
		at.tunnel = maphash.Comparable(c.seed, via)
	}
	s := sighting{
		spot: d.spot(at), identity: c.hash(p),
		path: d, time: now, frame: p.Frame,
		slowFirst: c.total + 1, quickFirst: c.total + 1, slowSize: 1, quickSize: 1,
		answers: d.reverse.packets, causes: d.reverse.naks,
		management: p.DestQP == roce.GSIQPN, abstains: p.Opcode == roce.CNP, // all CNPs are alike
	}
	if p.Opcode.Service() == roce.ServiceUD { // nobody checks its PSN, so a sender need not count
		s.content = maphash.Bytes(c.seed, p.Payload)
	}
	response := p.Opcode.Traits().Any(roce.IsResponse)
	if response {
		s.causes = d.reverse.repeats
	}
	s.previous = c.latest(s.identity)
	caused := c.link(&s)
	switch behind := d.reverse.lastResponse.Since(p.PSN); {
	case response:
		if d.lastResponse = p.PSN; p.HasHeaders && !p.Syndrome.IsAck() {
			d.naks++
		}
	case caused || p.Opcode == roce.ReadRequest && d.reverse.packets > 0 && behind < voteAfter:
		d.repeats++
	}
	d.packets++
	c.furthest = max(c.furthest, now)
	c.push(&s)
	return c.total
}

// link joins s to the same packet's last sighting at its place, and reports whether the other
// direction has given cause for a repeat since.
func (c *copies) link(s *sighting) (caused bool) {
	n := s.previous
	for i := 0; c.at(n) != nil && c.at(n).spot != s.spot; i++ {
		if n = c.at(n).previous; i == maxPlaces*maxCopies {
			return false
		}
	}
	here := c.at(n)
	if here == nil {
		return false
	}
	s.here, s.replayed = n, here.time == s.time && s.time < c.furthest
	first := c.at(here.slowFirst)
	if first == nil || here.frame == s.frame || here.content != s.content || (s.time-first.time).Abs() > maxDelay {
		return false
	}
	if first.causes != s.causes {
		return true
	}
	s.slowFirst = here.slowFirst
	first.slowSize++
	if first = c.at(here.quickFirst); s.management || first.answers == s.answers && (s.time-first.time).Abs() < promptDelay {
		s.quickFirst = here.quickFirst
		first.quickSize++
	}
	return false
}

func (c *copies) bucket(identity uint64) *int { return &c.buckets[identity&uint64(len(c.buckets)-1)] }

// latest returns the latest sighting of a packet, or 0.
func (c *copies) latest(identity uint64) int {
	for n := *c.bucket(identity); c.at(n) != nil; n = c.at(n).chain {
		if c.at(n).identity == identity {
			return n
		}
	}
	return 0
}

func (c *copies) push(s *sighting) {
	if c.total == len(c.ring) && c.total < maxRemembered {
		c.grow()
	}
	c.total++
	*c.at(c.total) = *s
	c.index(c.total)
}

func (c *copies) index(n int) {
	s := c.at(n)
	bucket := c.bucket(s.identity)
	s.chain, *bucket = *bucket, n
}

// grow doubles the ring and the buckets, whose sizes are powers of two.
func (c *copies) grow() {
	c.ring = append(c.ring, make([]sighting, max(c.total, 4))...)
	c.buckets = make([]int, 4*len(c.ring))
	for n := range c.total {
		c.index(n + 1)
	}
}

// countVotes lets the packets vote whose copies have had time to come, or all, and in any case
// those up to the one that is to be judged.
func (c *copies) countVotes(all bool, now time.Time, judged int) {
	at := now.Sub(c.start)
	for c.voted < c.total && (all || c.voted < judged || c.total-c.voted > voteAfter || (at-c.at(c.voted+1).time).Abs() > maxDelay) {
		c.voted++
		c.vote(c.voted)
	}
}

func (c *copies) vote(n int) {
	s := c.at(n)
	if s.quickFirst == n && !s.abstains {
		s.quick.add(s.quickSize)
	}
	if s.slowFirst == n && !s.abstains {
		s.slow.add(s.slowSize)
	}
	d := s.path
	if previous := c.at(s.previous); previous != nil && previous.spot != s.spot && (s.time-previous.time).Abs() <= maxDelay {
		d.elsewhere++
	}
	if d.seen++; d.seen == manyVotes {
		d.seen, d.elsewhere = d.seen/2, d.elsewhere/2
	}
}

// judge reports whether a sighting is a copy. Sightings are judged in order.
func (c *copies) judge(n int) bool {
	s := c.at(n)
	d, delay := s.path, maxDelay
	if d.numbered {
		delay = maxNumberedDelay
	}
	s.sent = 1
	if here := c.at(s.here); here != nil {
		s.sent = here.sent + 1
		switch {
		case here.frame == s.frame: // a super-frame is copied as a whole
			if here.copies > 0 {
				s.sent, s.copies = here.sent, here.copies
			}
		case s.replayed || here.copies+1 < d.multiple(s.spot) && here.content == s.content && (s.time-here.time).Abs() <= delay:
			s.sent, s.copies = here.sent, here.copies+1
		}
	}
	if previous := c.at(s.previous); previous != nil {
		s.most = previous.most
		// A retransmission may take another way. Interfaces may have different clocks, so their times prove nothing.
		if s.copies == 0 && previous.inlet == s.inlet && ((s.time-previous.time).Abs() > delay || !d.numbered && 8*d.elsewhere < d.seen) {
			s.sent = max(s.sent, s.most+1)
		}
	}
	isCopy := s.sent <= s.most
	s.most = max(s.most, s.sent)
	return isCopy
}
