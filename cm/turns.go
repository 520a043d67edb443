package cm

import (
	"context"
	"fmt"
	"net/netip"
	"time"
)

const (
	// dialsPerPeer is how many dials to one address may await their answer. It is half
	// of a listener's backlog, and what Linux's QP1 can receive at once.
	dialsPerPeer = 512
	// longestTurn is how long an unanswered dial counts among them.
	longestTurn = time.Second
)

// turns keeps a burst of dials from overrunning their peer, where each lost
// request would cost seconds.
type turns struct {
	taken chan struct{}
	users int // dials that have a turn or wait for one; guarded by the manager's lock
}

// connect sends the request in its turn, which lasts until the answer comes.
func (c *Conn) connect(ctx context.Context, p *ConnParam) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	m, peer := c.id.m, c.RemoteAddr().Addr()
	t := m.joinTurns(peer)
	defer m.leaveTurns(peer, t)
	select {
	case t.taken <- struct{}{}:
		defer func() { <-t.taken }()
	case <-c.done:
		return c.Err()
	case <-ctx.Done():
		return fmt.Errorf("the request to %v was not sent, as earlier ones had no answer yet: %w", peer, ctx.Err())
	}
	if err := c.id.Connect(p); err != nil {
		return err
	}
	over := time.NewTimer(longestTurn)
	defer over.Stop()
	select {
	case <-c.settled:
	case <-ctx.Done():
	case <-over.C:
	}
	return nil
}

func (m *Manager) joinTurns(peer netip.Addr) *turns {
	m.mu.Lock()
	defer m.mu.Unlock()
	t := m.turns[peer]
	if t == nil {
		t = &turns{taken: make(chan struct{}, dialsPerPeer)}
		m.turns[peer] = t
	}
	t.users++
	return t
}

func (m *Manager) leaveTurns(peer netip.Addr, t *turns) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if t.users--; t.users == 0 {
		delete(m.turns, peer)
	}
}
