package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/gorxe/gorxe/roce/mad"
)

// A peer that finds a request stale sends a DREQ for the old connection, and takes
// the QP number again once that is answered. That needs a round trip, or one of the
// peer's intervals of up to 4.6 s if the DREQ was lost or had gone out earlier.
const (
	firstStalePause   = 4 * time.Millisecond
	longestStalePause = 256 * time.Millisecond
	staleTimeout      = 5 * time.Second
)

// minDialShare is the least time for one of a name's addresses, as in package net.
const minDialShare = 2 * time.Second

// Dial connects to a listener at an address such as "192.0.2.2:7174",
// "[fe80::2%eth0]:7174" or "storage1:4420". As [net.Dial] does, it tries a name's
// addresses in turn, each for its share of ctx's time, but a refusal with private data is final.
//
// Every error is a [net.Error]. A refusal is a [*RejectError], and silence a [*TimeoutError],
// which comes after 74 s unless ctx ends sooner. As in Linux, it takes up to 18 minutes if
// the peer asked for more time (MRA) before it fell silent, so give ctx a deadline.
//
// After this side has crashed and restarted, the peer may still have a connection to
// the new QP's number. It then rejects the request as stale and ends that connection,
// so Dial asks again until 5 s have passed. It keeps its QP meanwhile:
// [ConnConfig.Setup] is called once, and what that has posted stays posted.
//
// Of many dials to one address, 512 await their answer at a time.
// ctx has no effect once Dial has returned.
func (m *Manager) Dial(ctx context.Context, address string, cfg ConnConfig) (*Conn, error) {
	c, err := m.dial(ctx, address, &cfg)
	return c, asNetError(err)
}

func (m *Manager) dial(ctx context.Context, address string, cfg *ConnConfig) (*Conn, error) {
	if err := cfg.check(MaxConnectData); err != nil {
		return nil, err
	}
	peers, err := m.lookup(ctx, address)
	if err != nil {
		return nil, err
	}
	if p := peers[0]; p.Addr() == netip.IPv6Unspecified() { // this host, whose listener may have only IPv4
		peers = append(peers, netip.AddrPortFrom(netip.IPv4Unspecified(), p.Port()))
	}
	var unreachable []error
	var firstFailure error // of a handshake, which says more
	for i, peer := range peers {
		c, located, err := m.dialOne(ctx, peer, len(peers)-i, cfg)
		switch {
		case err == nil:
			return c, nil
		case ctx.Err() != nil || located && !worthAnotherAddress(err):
			return nil, err
		case located:
			firstFailure = cmp.Or(firstFailure, err)
		default:
			unreachable = append(unreachable, err)
		}
	}
	return nil, cmp.Or(firstFailure, errors.Join(unreachable...))
}

// dialOne tries the first of the addresses that are left, for its share of the time.
func (m *Manager) dialOne(ctx context.Context, peer netip.AddrPort, left int, cfg *ConnConfig) (c *Conn, located bool, err error) {
	if deadline, ok := ctx.Deadline(); ok && left > 1 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, max(time.Until(deadline)/time.Duration(left), minDialShare))
		defer cancel()
	}
	if c, err = m.locate(ctx, peer, cfg); err != nil {
		return nil, false, err
	}
	return c, true, c.handshake(ctx, cfg)
}

// worthAnotherAddress reports whether a handshake met silence, or a refusal without private data.
// Linux refuses in that way if the port's listener has another address.
func worthAnotherAddress(err error) bool {
	if r, ok := errors.AsType[*RejectError](err); ok {
		return !slices.ContainsFunc(r.PrivateData, func(b byte) bool { return b != 0 })
	}
	_, silence := errors.AsType[*TimeoutError](err)
	return silence
}

// handshake connects to the peer that was located, and closes the connection if that fails.
func (c *Conn) handshake(ctx context.Context, cfg *ConnConfig) error {
	err := c.build(cfg)
	if err == nil {
		err = c.connect(ctx, cfg.param(defaultDepth, defaultDepth))
	}
	if err != nil {
		_ = c.Close()
		return err
	}
	return c.await(ctx)
}

// connect asks the peer until it says something other than that the request is
// stale. Without an error, the handshake is over or ctx has ended.
//
// Every try names the same QP. Another would need Setup again, and its number would
// be just as stale if the process that crashed had many connections.
func (c *Conn) connect(ctx context.Context, p *ConnParam) error {
	stale := make(chan error, 1)
	c.id.m.mu.Lock()
	c.id.stale = stale
	c.id.m.mu.Unlock()

	var firstReject time.Time
	for pause := firstStalePause; ; pause = min(2*pause, longestStalePause) {
		err := c.ask(ctx, p, stale)
		if _, rejected := errors.AsType[*RejectError](err); !rejected {
			return err
		}
		if firstReject.IsZero() {
			firstReject = time.Now()
		} else if time.Since(firstReject) >= staleTimeout {
			return fmt.Errorf("after %v of asking, still %w", staleTimeout, err)
		}
		select {
		case <-time.After(pause):
		case <-c.done:
			return c.Err()
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		}
		c.id.rewind()
	}
}

// ask sends one request in its turn, and waits for the answer.
func (c *Conn) ask(ctx context.Context, p *ConnParam, stale <-chan error) error {
	release, err := c.acquireDial(ctx)
	if err != nil {
		return err
	}
	defer release()
	if err := c.id.Connect(p); err != nil {
		return err
	}
	defer time.AfterFunc(maxDialHold, release).Stop()
	select {
	case err = <-stale:
	case <-c.settled:
	case <-ctx.Done():
	}
	return err
}

// asksAgain reports whether Dial will repeat a request that was rejected for that reason.
func (id *ID) asksAgain(reason mad.RejectReason) bool {
	return id.stale != nil && reason == mad.RejectStaleConnection
}

// rewind lets an ID whose request was rejected call Connect again.
func (id *ID) rewind() {
	id.m.mu.Lock()
	defer id.m.unlock()
	if id.state == idConnecting {
		id.disown()
	}
}

// locate returns a connection whose ID has its address and route resolved.
func (m *Manager) locate(ctx context.Context, peer netip.AddrPort, cfg *ConnConfig) (*Conn, error) {
	m.mu.Lock()
	if err := m.usable(); err != nil {
		m.mu.Unlock()
		return nil, err
	}
	id := m.newID(nil, mad.PortSpaceTCP, cfg.qpType(), m.tracer)
	id.options.tos = cfg.TOS
	cfg.apply(&id.options)
	c := newConn(id)
	s, err := id.startResolving(ctx, cfg.LocalAddr, peer)
	m.mu.Unlock()
	if err == nil {
		if cfg.PD != nil {
			s.restrict(cfg.PD.Device())
		}
		s.run()
		err = c.Err()
	}
	if err == nil {
		err = id.ResolveRoute()
	}
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}
