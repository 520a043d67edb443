package cm

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

// ListenConfig configures a [Listener]. The zero value is good.
type ListenConfig struct {
	// Conn configures the connections of [Listener.Accept]. Its QP.Type is also
	// the type that requests must ask for.
	Conn ConnConfig
	// Backlog is as for [ID.Listen].
	Backlog int
	// Fallback is as for [ID.SetFallback].
	Fallback bool
	// Device, if set, is the name of the only device to listen on. The port stays free
	// on the others. The device may come later, or go and come back.
	Device string
	// TOS, if it is not 0, is the traffic class of this side's packets, in place of
	// the one that each request asks for.
	TOS uint8
}

// Listener takes requests for a port. Accept agrees to all of them on the same
// terms, and Next lets the program decide about each.
//
// It comes from [Manager.Listen]; the zero value is not usable. Its methods may be
// called concurrently, and each request goes to one caller. Setup runs in each
// Accept, so several of those may call it at once.
//
//	for {
//		conn, err := listener.Accept(ctx)
//		...
//		go handle(conn)
//	}
type Listener struct {
	id    *ID
	queue *Queue
	cfg   ConnConfig

	// Guarded by id.m.mu.
	accepting map[*Conn]struct{} // what Accept has begun and not returned
	settled   []*Conn            // those of them whose handshake is over
	progress  chans.Broadcast
}

// Listen listens at an address such as "192.0.2.2:7174". With ":7174" it listens
// on every address of every device, present and future. Port 0 picks a free one.
// Of a name's addresses it takes one, IPv4 first, as [net.Listen] does.
func (m *Manager) Listen(address string, cfg ListenConfig) (*Listener, error) {
	if err := cfg.Conn.check(MaxAcceptData); err != nil {
		return nil, err
	}
	addrs, err := m.lookup(context.Background(), address)
	if err != nil {
		return nil, err
	}
	addr := addrs[max(slices.IndexFunc(addrs, func(a netip.AddrPort) bool { return a.Addr().Is4() }), 0)]
	cfg.Conn.PrivateData = bytes.Clone(cfg.Conn.PrivateData)
	l := &Listener{queue: m.NewQueue(), cfg: cfg.Conn, accepting: map[*Conn]struct{}{}}
	if l.id, err = m.NewIDIn(l.queue, mad.PortSpaceTCP, cfg.Conn.qpType()); err != nil {
		return nil, err
	}
	err = l.id.set(true, func(o *options) {
		o.fallback, o.device, o.tos, o.hasTOS = cfg.Fallback, cfg.Device, cfg.TOS, cfg.TOS != 0
	})
	if err == nil {
		err = l.id.Bind(addr)
	}
	if dev := l.id.Device(); dev != nil && cfg.Device != "" && dev.Name() != cfg.Device {
		err = fmt.Errorf("%w: %v is on %s, not on %s", ErrAddrNotAvailable, addr.Addr(), dev.Name(), cfg.Device)
	}
	if err == nil {
		err = l.id.Listen(cfg.Backlog)
	}
	if err != nil {
		_ = l.Close()
		return nil, err
	}
	return l, nil
}

// Addr returns the address and port that the listener is bound to.
func (l *Listener) Addr() netip.AddrPort { return l.id.LocalAddr() }

// Next waits for a request, which the caller must accept or reject.
//
// It fails with [ErrClosed], which is [net.ErrClosed], after Close, and with [ErrNoDevice]
// once the listener's device is gone. A listener on a wildcard address reports once that the
// manager has lost its last device, and can then wait for new ones.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	r, _, err := l.next(ctx, false)
	return r, err
}

// next returns a request or, if wanted, a connection whose handshake is over.
func (l *Listener) next(ctx context.Context, orSettled bool) (*Request, *Conn, error) {
	m := l.id.m
	for {
		m.mu.Lock()
		if orSettled && len(l.settled) > 0 {
			c := l.settled[0]
			l.settled[0], l.settled = nil, l.settled[1:]
			delete(l.accepting, c)
			l.queue.signal() // for other callers, in case this one took the token
			m.mu.Unlock()
			return nil, c, nil
		}
		r, err := l.takeRequest()
		if r != nil || err != nil {
			m.mu.Unlock()
			return r, nil, err
		}
		progress := l.progress.Next()
		m.mu.Unlock()
		select {
		case <-l.queue.ready:
		case <-progress:
		case <-ctx.Done():
			return nil, nil, ctx.Err()
		}
	}
}

func (l *Listener) takeRequest() (*Request, error) {
	if err := cmp.Or(l.queue.err, l.id.usable()); err != nil {
		l.progress.Raise() // other callers must learn of it too
		return nil, err
	}
	for e, ok := l.queue.take(); ok; e, ok = l.queue.take() {
		switch e.Type {
		case EventConnectRequest:
			e.ID.withdraw()
			c := newConn(e.ID)
			c.peer = e.Param
			return &Request{conn: c}, nil
		case EventDeviceRemoval:
			return nil, e.Err
		}
	}
	return nil, nil
}

// Accept returns the next connection that is established. It runs any number of
// handshakes at once, so a peer that never finishes holds nobody up, and it
// cleans up after those that fail. It calls Setup itself.
//
// It fails as Next does, and also if a connection cannot be prepared, such as
// when Setup fails. That request is then rejected, and Accept may be called again.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	for {
		r, c, err := l.next(ctx, true)
		switch {
		case err != nil:
			return nil, err
		case c != nil:
			if c.await(ctx) == nil {
				return c, nil
			}
		default:
			// Requests may keep coming, and next would then never look at ctx.
			if err := cmp.Or(l.begin(r), ctx.Err()); err != nil {
				return nil, err
			}
		}
	}
}

// begin starts a handshake. What is the fault of the peer, or of one device's going,
// is no error of the listener's.
func (l *Listener) begin(r *Request) error {
	c, m := r.conn, l.id.m
	if err := r.prepare(&l.cfg); err != nil {
		if errors.Is(err, ErrNoDevice) || isClosing(r.Device()) {
			return nil
		}
		return fmt.Errorf("preparing the connection from %v: %w", r.RemoteAddr(), err)
	}
	if r.reply(&l.cfg) != nil {
		return nil
	}
	m.mu.Lock()
	closed := l.accepting == nil
	if !closed {
		l.accepting[c] = struct{}{}
		c.onSettled = func() {
			l.settled = append(l.settled, c)
			l.progress.Raise()
		}
		if c.established || c.err != nil {
			c.onSettled()
		}
	}
	m.mu.Unlock()
	if closed {
		_ = c.Close()
	}
	return nil
}

// isClosing asks the device itself, since the manager hears of a Close only at its end.
func isClosing(dev *rxe.Device) bool {
	pd, err := dev.AllocPD()
	if err == nil {
		_ = pd.Close() // nothing uses it
	}
	return errors.Is(err, ErrClosed)
}

// Close stops listening, and ends every Accept and Next. Requests and connections
// that those have not returned are rejected or closed. It may be called twice.
func (l *Listener) Close() error {
	m := l.id.m
	m.mu.Lock()
	l.id.destroy()
	l.queue.close(closedError("the listener"))
	accepting := l.accepting
	l.accepting, l.settled = nil, nil
	for c := range accepting {
		c.onSettled = nil
	}
	m.unlock()
	var errs []error
	for c := range accepting {
		errs = append(errs, c.Close())
	}
	return errors.Join(errs...)
}
