package cm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"github.com/gorxe/gorxe/roce/mad"
)

// Dial connects to a listener at an address such as "192.0.2.2:7174",
// "[fe80::2%eth0]:7174" or "storage1:4420". Of a name's addresses, it takes the
// first that can be reached.
//
// A refusal is a [*RejectError], and silence a [*TimeoutError], which comes after
// 74 s unless ctx ends sooner. As in Linux, it takes up to 18 minutes if the peer
// asked for more time (MRA) before it fell silent, so give ctx a deadline.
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
