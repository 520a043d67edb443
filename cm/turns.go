package cm

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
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

// takeTurn waits until the connection may send its request. end may be called twice.
func (c *Conn) takeTurn(ctx context.Context) (end func(), err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	m, peer := c.id.m, c.RemoteAddr().Addr()
	t := m.joinTurns(peer)
	select {
	case t.taken <- struct{}{}:
		return sync.OnceFunc(func() {
			<-t.taken
			m.leaveTurns(peer, t)
		}), nil
	case <-c.done:
		err = c.Err()
	case <-ctx.Done():
		err = fmt.Errorf("the request to %v was not sent, as earlier ones had no answer yet: %w", peer, ctx.Err())
	}
	m.leaveTurns(peer, t)
	return nil, err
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
