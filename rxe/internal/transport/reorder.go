package transport

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

// An RC responder keeps the SEND and WRITE packets that arrive after a gap, and executes
// them once that is filled. It then acknowledges them all, or reports the next gap. To a
// requester that goes back and sends everything again, that looks as if its earlier
// acknowledgements had been lost. repair.go is the requester that gains from it.

const (
	chunkBytes = 128 << 10
	chunkRuns  = 256
	// A QP keeps up to 2 MiB, which is a window on a local path, and a device 16 MiB.
	chunksPerQP     = 16
	chunksPerDevice = 128
	// maxGap is the longest gap, two super-frames. A stray or forged packet has that many
	// chances, not one, to hit a PSN that is executed.
	maxGap = 2 * framePackets
	// A gap that stays open for keepTime frees the memory for other QPs.
	keepTime = 250 * time.Millisecond
)

// ReorderBudget bounds the memory in which the QPs of a device keep packets. The zero
// value is ready, a nil one allows none, and both are safe for concurrent use.
type ReorderBudget struct{ chunks atomic.Int32 }

// chunk holds stretches of packets in the order of their PSNs.
type chunk struct {
	runs        [chunkRuns]roce.Run
	first, last int // the runs that are left
	used        int
	next        *chunk
	buf         [chunkBytes]byte
}

var chunks = sync.Pool{New: func() any { return new(chunk) }}

func (b *ReorderBudget) take() *chunk {
	if b.chunks.Add(1) > chunksPerDevice {
		b.chunks.Add(-1)
		return nil
	}
	c, _ := chunks.Get().(*chunk)
	c.first, c.last, c.used, c.next = 0, 0, 0, nil
	return c
}

func (b *ReorderBudget) give(c *chunk) {
	c.next = nil
	chunks.Put(c)
	b.chunks.Add(-1)
}

// kept is the packets that wait for a gap to be filled.
type kept struct {
	head, tail *chunk
	chunks     int
	end        roce.PSN // follows the last
	until      Time     // 0 if there are none
}

// keep stores p, which is ahead of the expected packet, and any that continue it. It
// reports whether it did.
func (q *QP) keep(now Time, p *arrival, out *Batch) bool {
	k, gapFrom := &q.resp.kept, q.resp.psn
	if k.head != nil {
		gapFrom = k.end
	}
	if q.Reorder == nil || p.PSN.Since(gapFrom) > maxGap || !p.Opcode.Traits().Any(roce.IsSend|roce.IsWrite) || len(p.Payload) > q.MTU {
		return false
	}
	size, c := len(p.run.First()), k.tail
	if c == nil || c.last == chunkRuns || c.used+size > chunkBytes {
		if k.chunks == chunksPerQP {
			return false
		}
		if c = q.Reorder.take(); c == nil {
			return false
		}
		if k.chunks++; k.head == nil {
			k.head, k.until = c, now+keepTime
		} else {
			k.tail.next = c
		}
		k.tail = c
	}
	p.extend((chunkBytes-c.used)/size, out)
	data := c.buf[c.used:][:p.taken*size]
	c.used += copy(data, p.run.Data)
	c.runs[c.last] = roce.Run{Data: data, Segment: size}
	c.last, k.end = c.last+1, p.PSN.Add(p.taken)
	return true
}

// executeKept executes the packets that no longer follow a gap.
func (q *QP) executeKept(now Time, out *Batch) {
	r, k, p := &q.resp, &q.resp.kept, &out.unkept
	for k.until = now + keepTime; k.head != nil; {
		c := k.head
		run := &c.runs[c.first]
		_ = p.Parse(run.First()) // it did before
		behind := r.psn.Sub(p.PSN)
		if behind < 0 {
			return
		}
		if q.copying() == loadAnswer && !q.commit() && q.state == Error {
			return
		}
		// The packets leave the list first, since a failure discards what is in that.
		a, reason := arrival{p, *run, min(max(behind, 1), run.Len())}, drop.DuplicateRequest
		run.Data = nil
		if behind == 0 {
			p.AckReq = true
			reason = q.execute(&a, out)
		}
		if reason != drop.None {
			q.Host.Dropped(reason, a.taken)
		}
		if _, rest := a.run.Cut(a.taken); k.head == nil && len(rest.Data) > 0 {
			q.Host.Dropped(drop.OutOfSequence, rest.Len())
		} else if k.head != nil {
			q.replaceFirstKept(rest)
		}
	}
}

// replaceFirstKept puts what is left of the first run in its place.
func (q *QP) replaceFirstKept(rest roce.Run) {
	k := &q.resp.kept
	c := k.head
	if c.runs[c.first] = rest; len(rest.Data) > 0 {
		return
	}
	if c.first++; c.first < c.last {
		return
	}
	if k.head, k.chunks = c.next, k.chunks-1; k.head == nil {
		*k = kept{}
	}
	q.commit() // a queued copy may point into the chunk
	q.Reorder.give(c)
}

// discardKept gives up the kept packets. No copy may be queued.
func (q *QP) discardKept() {
	k, n := &q.resp.kept, 0
	for c := k.head; c != nil; c = k.head {
		for _, run := range c.runs[c.first:c.last] {
			if len(run.Data) > 0 {
				n += run.Len()
			}
		}
		k.head = c.next
		q.Reorder.give(c)
	}
	if *k = (kept{}); n > 0 {
		q.Host.Dropped(drop.OutOfSequence, n)
	}
}
