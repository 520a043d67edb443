package cm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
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

// Dial connects to a listener at an address such as "192.0.2.2:7174",
// "[fe80::2%eth0]:7174" or "storage1:4420". Of a name's addresses, it takes the
// first that can be reached.
//
// A refusal is a [*RejectError], and silence a [*TimeoutError], which comes after
// 74 s unless ctx ends sooner. As in Linux, it takes up to 18 minutes if the peer
// asked for more time (MRA) before it fell silent, so give ctx a deadline.
//
// After this side has crashed and restarted, the peer may still have a connection to
// the new QP's number. It then rejects the request as stale and ends that connection,
// so Dial asks again until 5 s have passed. It keeps its QP meanwhile:
// [ConnConfig.Setup] is called once, and what that has posted stays posted.
//
// Of many dials to one address, 512 await their answer at a time.
// ctx has no effect once Dial has returned.
func (m *Manager) Dial(ctx context.Context, address string, cfg ConnConfig) (*Conn, error) {
	if err := cfg.check(MaxConnectData); err != nil {
		return nil, err
	}
	peers, err := lookup(ctx, address)
	if err != nil {
		return nil, err
	}
	var c *Conn
	var errs []error
	for _, peer := range peers {
		if c, err = m.locate(ctx, peer, &cfg); err == nil {
			break
		}
		errs = append(errs, err)
	}
	if c == nil {
		return nil, errors.Join(errs...)
	}
	if err = c.build(&cfg); err == nil {
		err = c.connect(ctx, cfg.param(defaultDepth, defaultDepth))
	}
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	if err := c.await(ctx); err != nil {
		return nil, err
	}
	return c, nil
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
	q, err := id.startResolving(ctx, cfg.LocalAddr, peer)
	m.mu.Unlock()
	if err == nil {
		if cfg.PD != nil {
			q.restrict(cfg.PD.Device())
		}
		q.run()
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

// lookup returns what host:port stands for. An empty host is the IPv6 wildcard.
func lookup(ctx context.Context, address string) ([]netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(address)
	port, portErr := strconv.ParseUint(service, 10, 16)
	if err != nil || portErr != nil {
		return nil, invalid("%q is not a host and a port from 0 to 65535, such as 192.0.2.2:7174 or [2001:db8::2]:7174", address)
	}
	addrs := []netip.Addr{netip.IPv6Unspecified()}
	if addr, err := netip.ParseAddr(host); err == nil {
		addrs[0] = addr
	} else if host != "" {
		if addrs, err = net.DefaultResolver.LookupNetIP(ctx, "ip", host); err != nil {
			return nil, fmt.Errorf("cannot find the address of %s: %w", host, err)
		}
	}
	all := make([]netip.AddrPort, len(addrs))
	for i, addr := range addrs {
		all[i] = netip.AddrPortFrom(addr.Unmap(), uint16(port))
	}
	return all, nil
}
