package rsocket

import (
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/rxe"
)

const (
	// Data may take dataSlots of the send queue, and credits go on up to creditSlots. The
	// rest is for a post of the other direction's at the same moment, and the two last messages.
	dataSlots   = 512
	creditSlots = dataSlots + 2*signalEvery
	sendDepth   = creditSlots + 4

	// Most requests are unsignalled, which lets a reply carry the ACK of its request.
	signalEvery = 64
)

// sendQueue numbers the requests from 1. A completion also stands for all before it.
type sendQueue struct {
	mu        sync.Mutex
	posted    atomic.Uint64 // changed under mu
	signalled uint64
}

// hasRoom reports whether fewer than limit slots are taken. If not, a completion will come.
func (q *sendQueue) hasRoom(s *state, limit uint64) bool { return q.posted.Load()-s.completed < limit }

// post sends a message and returns its number. With signal, it is sure to have a completion.
func (c *Conn) post(wr rxe.SendWR, signal bool) (uint64, error) {
	q := &c.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	wr.Op, wr.ID = rxe.OpWriteImm, q.posted.Add(1)
	if signal || wr.ID-q.signalled >= signalEvery {
		q.signalled = wr.ID
	} else {
		wr.Flags = rxe.SendUnsignaled
	}
	if err := c.conn.QP().PostSend(wr); err != nil {
		return 0, c.refused(err)
	}
	return wr.ID, nil
}

// isAcknowledged reports whether the peer has that request, which may be unsignalled.
func (c *Conn) isAcknowledged(request uint64) bool {
	c.queue.mu.Lock()
	defer c.queue.mu.Unlock()
	qp, err := c.conn.QP().Query()
	return err == nil && qp.State == rxe.StateRTS && c.queue.posted.Load()-uint64(qp.Sends) >= request
}
