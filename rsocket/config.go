package rsocket

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/cm"
)

const (
	defaultBuffer  = 4 << 20
	minBuffer      = 1 << 10
	maxBuffer      = 256 << 20
	defaultBacklog = 128
)

// Config has the options of [Dial] and [Listen], which use its zero value.
type Config struct {
	// KeepAlive is as in [cm.ConnConfig]: zero means 15 s, and a negative value none.
	KeepAlive time.Duration
	// Buffer is the most memory that a connection uses for each direction, from 1 KiB to
	// 256 MiB. The default is 4 MiB. A connection starts with 64 KiB or less, and takes more
	// only as its traffic needs it.
	Buffer int
	// Backlog is how many connections a listener completes ahead of Accept. The default
	// is 128. Up to [cm.MaxBacklog] more requests wait for their turn, without buffers.
	Backlog int
}

func (cfg Config) check() error {
	switch {
	case cfg.Buffer != 0 && (cfg.Buffer < minBuffer || cfg.Buffer > maxBuffer):
		return fmt.Errorf("%w: Buffer is %d, and must be between %d and %d", cm.ErrInvalid, cfg.Buffer, minBuffer, maxBuffer)
	case cfg.Backlog < 0:
		return fmt.Errorf("%w: Backlog is %d, and must not be negative", cm.ErrInvalid, cfg.Backlog)
	}
	return nil
}

func (cfg Config) buffer() int { return cmp.Or(cfg.Buffer, defaultBuffer) }

// Dial connects to an address such as "192.0.2.2:7471", which it takes as
// [cm.Manager.Dial] does. The result is a [*Conn]. ctx has no effect once Dial has returned.
func Dial(ctx context.Context, m *cm.Manager, addr string) (net.Conn, error) {
	return Config{}.Dial(ctx, m, addr)
}

// Dial is the function [Dial] with options.
func (cfg Config) Dial(ctx context.Context, m *cm.Manager, addr string) (net.Conn, error) {
	c, err := cfg.dial(ctx, m, addr)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Addr: parseAddr(addr), Err: err}
	}
	return c, nil
}

func (cfg Config) dial(ctx context.Context, m *cm.Manager, addr string) (*Conn, error) {
	if err := cfg.check(); err != nil {
		return nil, err
	}
	c, terms := newConn(cfg)
	conn, err := m.Dial(ctx, addr, terms)
	if err != nil {
		return nil, err
	}
	peer, err := parseHello(conn.PrivateData())
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	c.start(peer)
	return c, nil
}

// parseAddr returns the address for an error, or nil if addr has a name.
func parseAddr(addr string) net.Addr {
	if a, err := netip.ParseAddrPort(addr); err == nil {
		return net.TCPAddrFromAddrPort(a)
	}
	return nil
}
