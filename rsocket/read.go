package rsocket

import (
	"io"
	"net"
	"os"
	"time"

	"github.com/gorxe/gorxe/rxe"
)

const (
	// credits is how many data messages the peer may send ahead of Read.
	credits = 1 << 15

	// firstSegment is all that a connection offers until half of it has been read.
	firstSegment = 64 << 10
	// New segments double in size if the peer gets through all of them within quickRound.
	quickRound = 250 * time.Millisecond

	bulkBytes = 16 << 10
)

// reader is the receiving half. Offer number n names segment n modulo the segments in
// use, and goes to slot n modulo the peer's slots. No more segments are in use than the
// peer has slots, so it is done with a slot before that is written again.
type reader struct {
	peer     hello
	segments [segments]segment
	// The offers from emptied up to offered are open, and offset is the place in the first.
	emptied, offered uint64
	offset           int
	consumed         uint64 // bytes
	granted          uint16 // state.messages at the last credit
	size             int    // of the next offer
	inBulk           bool   // the last Read found bulkBytes
	roundStart       time.Time
	scratch          [offerLen]byte
}

func (r *reader) inUse() uint64 { return uint64(min(segments, r.peer.table.length)) }

// Read implements [net.Conn]. Data that has arrived comes before the news of any end.
func (c *Conn) Read(p []byte) (int, error) {
	c.reading.enter()
	defer c.reading.leave()
	n, err := c.read(p)
	return n, c.opError("read", err)
}

func (c *Conn) read(p []byte) (int, error) {
	r := &c.reader
	// Polling pays for a reply or within a stream. A Read that is ahead of its request, as
	// those of net/http are, would keep the processor from the goroutine that has to write it.
	for soon := c.wrote.Load() || r.inBulk; ; {
		s := c.snapshot()
		switch {
		case s.closed:
			return 0, net.ErrClosed
		case len(p) == 0:
			return 0, nil
		case passed(s.readDeadline):
			return 0, os.ErrDeadlineExceeded
		case s.received > r.consumed:
			c.wrote.Store(false)
			r.inBulk = s.received-r.consumed >= bulkBytes
			p = p[:min(uint64(len(p)), s.received-r.consumed)]
			for rest := p; len(rest) > 0; {
				rest = rest[r.copyTo(rest):]
				_ = c.replenish(&s) // the Read that would wait tries again, and reports it
			}
			return len(p), nil
		case s.peerWriteClosed:
			return 0, io.EOF
		case s.failed():
			return 0, c.failure(&s)
		}
		if err := c.replenish(&s); err != nil {
			return 0, err
		}
		c.await(&c.reading, s.readDeadline, soon)
	}
}

// copyTo takes bytes that have arrived from one segment.
func (r *reader) copyTo(p []byte) int {
	buf := r.segments[r.emptied%r.inUse()].buf
	n := copy(p, buf[r.offset:])
	r.consumed += uint64(n)
	if r.offset += n; r.offset == len(buf) {
		r.emptied, r.offset = r.emptied+1, 0
	}
	return n
}

// replenish gives the peer the segments and the credit that are due.
func (c *Conn) replenish(s *state) error {
	r := &c.reader
	for !s.peerWriteClosed && !s.failed() {
		free := r.offered-r.emptied < r.inUse() && (r.emptied > 0 || r.offset >= r.size/2)
		if !free && s.messages-r.granted < credits/2 || !c.hasCreditSlot(s) {
			break
		}
		wr := rxe.SendWR{Imm: kindCredit | uint32(s.messages+credits)}
		if free {
			if err := c.addOffer(&wr); err != nil {
				return c.refused(err)
			}
		}
		if _, err := c.post(wr, false); err != nil {
			return err
		}
		r.granted = s.messages
	}
	return nil
}

// hasCreditSlot reports whether a credit can be posted. If not, the next completion wakes the reader.
func (c *Conn) hasCreditSlot(s *state) bool {
	if s.readerStalled || !c.queue.hasRoom(s, creditSlots) {
		c.update(func(now *state) {
			now.readerStalled = !c.queue.hasRoom(now, creditSlots)
			s.readerStalled, s.completed = now.readerStalled, now.completed
		})
	}
	return !s.readerStalled
}

// addOffer makes wr offer the next segment.
func (c *Conn) addOffer(wr *rxe.SendWR) error {
	r := &c.reader
	index := r.offered % r.inUse()
	if index == 0 {
		now := time.Now()
		if now.Sub(r.roundStart) < quickRound {
			r.size = min(2*r.size, c.maxSegment*segments/int(r.inUse()))
		}
		r.roundStart = now
	}
	next := &r.segments[index]
	if len(next.buf) < r.size {
		if err := next.resize(c.conn, r.size, peerWrites); err != nil && next.buf == nil {
			return err
		}
	}
	wr.Inline, wr.Remote = next.offer().append(r.scratch[:0], r.peer.order), r.peer.table.Remote
	wr.Remote.Addr += r.offered % uint64(r.peer.table.length) * offerLen
	r.offered++
	c.update(func(s *state) { s.room += uint64(len(next.buf)) })
	return nil
}
