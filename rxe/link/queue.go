package link

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// queueLimit bounds a queue's bytes, with packetOverhead counted for each packet.
	queueLimit     = 16 << 20
	packetOverhead = 160

	chunkBytes   = 128 << 10
	chunkPackets = 128
	minChunk     = 512
)

// queue is a bounded first-in, first-out queue of packets and runs with many writers and one
// reader. The zero value is empty and holds no memory; what it allocates, it reuses.
type queue struct {
	size atomic.Int64 // changed under mu

	mu         sync.Mutex
	head, tail *chunk
	lent       *chunk // emptied by the last take, and still in the reader's hands
	free       *chunk
}

// chunk stores consecutive packets.
type chunk struct {
	entries []entry
	taken   int
	data    []byte
	next    *chunk
}

type entry struct {
	packet Packet
	due    time.Time // zero for at once
}

func queuedSize(p *Packet) int { return len(p.Data) + p.Run().Len()*packetOverhead }

func (q *queue) hasRoom(p *Packet) bool {
	return q.size.Load()+int64(queuedSize(p)) <= queueLimit
}

// putLocked copies in a packet that there is room for, and returns the copy for
// the caller to adjust.
func (q *queue) putLocked(p *Packet, due time.Time) *Packet {
	n := len(p.Data)
	c := q.roomLocked(n)
	start := len(c.data)
	c.data = append(c.data, p.Data...)
	data := c.data[start : start+n : start+n]
	c.entries = append(c.entries, entry{Packet{Header: p.Header, mark: p.mark, Data: data, Segment: p.Segment, Unsealed: p.Unsealed}, due})
	q.size.Add(int64(queuedSize(p)))
	return &c.entries[len(c.entries)-1].packet
}

// roomLocked returns the tail chunk, with room for a packet of n bytes.
func (q *queue) roomLocked(n int) *chunk {
	c := q.tail
	if c == nil || len(c.entries) == chunkPackets || len(c.data)+n > chunkBytes {
		if c = q.free; c != nil {
			q.free, c.next = c.next, nil
		} else {
			c = new(chunk)
		}
		if q.tail == nil {
			q.head = c
		} else {
			q.tail.next = c
		}
		q.tail = c
	}
	if len(c.data)+n > cap(c.data) {
		// Earlier packets keep the old buffer, which the reader may be using.
		c.data = make([]byte, 0, max(min(2*cap(c.data), chunkBytes), n, minChunk))
	}
	return c
}

// take appends to batch some of the packets that are due. They are valid until the next take.
func (q *queue) take(batch []Packet) []Packet {
	if q.size.Load() == 0 {
		return batch
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if c := q.lent; c != nil {
		*c = chunk{entries: c.entries[:0], data: c.data[:0], next: q.free}
		q.free, q.lent = c, nil
	}
	c := q.head
	var now time.Time
	size := 0
	for ; c.taken < len(c.entries); c.taken++ {
		e := &c.entries[c.taken]
		if e.due.After(now) {
			if now = time.Now(); e.due.After(now) {
				break
			}
		}
		batch = append(batch, e.packet)
		size += queuedSize(&e.packet)
	}
	if c.taken == len(c.entries) {
		if q.lent, q.head = c, c.next; q.head == nil {
			q.tail = nil
		}
	}
	q.size.Add(int64(-size))
	return batch
}

// nextDue returns when the first packet is due, if there is one.
func (q *queue) nextDue() (due time.Time, ok bool) {
	if q.size.Load() == 0 {
		return due, false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.head == nil { // the reader was quicker
		return due, false
	}
	return q.head.entries[q.head.taken].due, true
}
