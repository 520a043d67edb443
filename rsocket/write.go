package rsocket

import (
	"encoding/binary"
	"net"
	"os"
	"time"

	"github.com/gorxe/gorxe/rxe"
)

const (
	// minSendSegment is the size that segments for sending start with. They double whenever
	// all are in flight.
	minSendSegment = 16 << 10
	// maxMessage lets the peer read the start of a long Write while the rest is on its way.
	// Shorter ones are slower, as the first and last packet of each take frames of their own.
	maxMessage = 1 << 20
)

// writer is the sending half.
type writer struct {
	// table has the peer's offers. The one that is being filled has moved from there to target.
	table    *rxe.MR
	nextSlot int
	target   offer
	messages uint16 // of data, to compare with state.credit

	// lastData and disconnect are the numbers of the latest such request and of Close's, or 0.
	lastData, disconnect uint64
	lastWrite            time.Time // when a Write last succeeded

	// Segment number current is filled from offset on. lastUse has the signalled request
	// that ends the use of each of the others.
	segments        [segments]segment
	lastUse         [segments]uint64
	current, offset int
	size            int // of the next segment
	starved         bool

	slot [offerLen]byte
	sgl  [1]rxe.SGE
}

// Write implements [net.Conn]. It returns once all of p is on its way, and waits while
// the peer has no room.
func (c *Conn) Write(p []byte) (int, error) {
	c.writing.enter()
	defer c.writing.leave()
	c.wrote.Store(true)
	n, err := c.write(p)
	if n > 0 && err == nil {
		c.writer.lastWrite = time.Now()
	}
	return n, c.opError("write", err)
}

func (c *Conn) write(p []byte) (total int, err error) {
	for {
		s := c.snapshot()
		switch {
		case s.closed:
			return total, net.ErrClosed
		case passed(s.writeDeadline):
			return total, os.ErrDeadlineExceeded
		case s.writeClosed:
			return total, errWriteClosed
		case s.peerClosed:
			return total, errPeerClosed
		case s.failed():
			return total, c.failure(&s)
		case len(p) == 0:
			return 0, nil
		}
		n, err := c.send(p[total:], &s)
		if total += n; total == len(p) || err != nil {
			return total, err
		}
		if n == 0 {
			c.await(&c.writing, s.writeDeadline, true)
		}
	}
}

// send posts the start of p as one message, or returns 0 if that has to wait.
func (c *Conn) send(p []byte, s *state) (int, error) {
	w := &c.writer
	if w.messages == s.credit || !c.queue.hasRoom(s, dataSlots) || !w.findTarget() {
		return 0, nil
	}
	wr := rxe.SendWR{Remote: w.target.Remote}
	n, filled := int(min(uint32(min(len(p), maxMessage)), w.target.length)), false
	if n <= rxe.MaxInline {
		wr.Inline = p[:n]
	} else {
		seg, err := c.sendSegment(len(p), s)
		if seg == nil {
			return 0, err
		}
		n = copy(seg.buf[w.offset:], p[:n])
		w.sgl[0] = seg.mr.SGE(w.offset, n)
		w.offset += n
		wr.SGL, filled = w.sgl[:], w.offset == len(seg.buf)
	}
	wr.Imm = kindData | uint32(n)
	id, err := c.post(wr, filled)
	if err != nil {
		return 0, err
	}
	w.target.Addr += uint64(n)
	w.target.length -= uint32(n)
	w.messages++
	if w.lastData = id; filled {
		w.lastUse[w.current] = id
		w.current, w.offset = (w.current+1)%segments, 0
	}
	return n, nil
}

// findTarget reports whether the peer has room, and takes its next offer if the last is full.
func (w *writer) findTarget() bool {
	if w.target.length > 0 {
		return true
	}
	if _, err := w.table.ReadAt(w.slot[:], int64(w.nextSlot*offerLen)); err != nil {
		return false // the device is closed, which ends the connection
	}
	if w.target = parseOffer(w.slot[:], binary.LittleEndian); w.target.length == 0 {
		return false
	}
	w.store(w.nextSlot, offer{})
	w.nextSlot = (w.nextSlot + 1) % segments
	return true
}

func (w *writer) store(slot int, o offer) {
	_, _ = w.table.WriteAt(o.append(w.slot[:0], binary.LittleEndian), int64(slot*offerLen)) // fails as ReadAt does
}

// sendSegment returns the segment to copy to, or nil if all are in flight. wanted is what the Write has left.
func (c *Conn) sendSegment(wanted int, s *state) (*segment, error) {
	w := &c.writer
	seg := &w.segments[w.current]
	if w.offset > 0 {
		return seg, nil
	}
	if s.completed < w.lastUse[w.current] {
		w.starved = true
		return nil, nil
	}
	if w.starved {
		w.size, w.starved = 2*w.size, false
	}
	if w.size = min(max(w.size, wanted, minSendSegment), c.maxSegment); len(seg.buf) < w.size {
		if err := seg.resize(c.conn, w.size, 0); err != nil && seg.buf == nil {
			return nil, c.refused(err)
		}
	}
	return seg, nil
}
