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
	// maxDialHold is how long an unanswered dial counts among them.
	maxDialHold = time.Second
)

// dialLimiter keeps a burst of dials from overrunning their peer, where each lost
// request would cost seconds.
type dialLimiter struct {
	slots chan struct{}
	users int // dials that have a slot or wait for one; guarded by the manager's lock
}

// acquireDial waits until the connection may send its request. release may be called twice.
func (c *Conn) acquireDial(ctx context.Context) (release func(), err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	m, peer := c.id.m, c.RemoteAddr().Addr()
	t := m.joinLimiter(peer)
	select {
	case t.slots <- struct{}{}:
		return sync.OnceFunc(func() {
			<-t.slots
			m.leaveLimiter(peer, t)
		}), nil
	case <-c.done:
		err = c.Err()
	case <-ctx.Done():
		err = fmt.Errorf("the request to %v was not sent, as earlier ones had no answer yet: %w", peer, ctx.Err())
	}
	m.leaveLimiter(peer, t)
	return nil, err
}

func (m *Manager) joinLimiter(peer netip.Addr) *dialLimiter {
	m.mu.Lock()
	defer m.mu.Unlock()
	t := m.dials[peer]
	if t == nil {
		t = &dialLimiter{slots: make(chan struct{}, dialsPerPeer)}
		m.dials[peer] = t
	}
	t.users++
	return t
}

func (m *Manager) leaveLimiter(peer netip.Addr, t *dialLimiter) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if t.users--; t.users == 0 {
		delete(m.dials, peer)
	}
}
