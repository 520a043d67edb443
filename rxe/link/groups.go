package link

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
)

type membership struct {
	group netip.Addr
	iface int
}

type joined struct {
	count  int
	ticket io.Closer // ends the membership outside the link; may be nil
}

// groups counts a link's multicast joins.
type groups struct {
	mu      sync.RWMutex
	members map[membership]joined
	closed  bool
}

func (v *view) membership(group netip.Addr, iface int) (membership, error) {
	if n := v.find(iface); n != nil {
		iface = n.Index
	}
	m := membership{group.Unmap().WithZone(""), iface}
	if !m.group.IsMulticast() {
		return m, fmt.Errorf("%v is not a multicast address; use one in 224.0.0.0/4 or ff00::/8", group)
	}
	return m, nil
}

func (g *groups) has(group netip.Addr, iface int) bool {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return g.members[membership{group, iface}].count > 0
}

// join counts a join. For the first of a membership it calls announce, if there is one.
func (g *groups) join(m membership, announce func(membership) (io.Closer, error)) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return net.ErrClosed
	}
	j := g.members[m]
	if j.count == 0 && announce != nil {
		var err error
		if j.ticket, err = announce(m); err != nil {
			return err
		}
	}
	if g.members == nil {
		g.members = map[membership]joined{}
	}
	j.count++
	g.members[m] = j
	return nil
}

// renew announces each membership again, and then ends its earlier announcement.
func (g *groups) renew(announce func(membership) (io.Closer, error)) (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for m, j := range g.members {
		ticket, failed := announce(m)
		if failed == nil {
			g.members[m], failed = joined{j.count, ticket}, j.end()
		}
		err = errors.Join(err, failed)
	}
	return err
}

func (g *groups) leave(m membership) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	j := g.members[m]
	switch {
	case g.closed:
		return net.ErrClosed
	case j.count == 0:
		return fmt.Errorf("cannot leave %v: it was not joined on interface %d", m.group, m.iface)
	case j.count > 1:
		j.count--
		g.members[m] = j
		return nil
	}
	delete(g.members, m)
	return j.end()
}

func (g *groups) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, j := range g.members {
		_ = j.end() // the descriptor is released either way
	}
	g.members, g.closed = nil, true
}

func (j joined) end() error {
	if j.ticket == nil {
		return nil
	}
	return j.ticket.Close()
}
