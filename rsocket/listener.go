package rsocket

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/rxe"
)

// A handshake that has taken slowHandshake gives way when the backlog is full, so that
// peers who never finish cannot keep others out.
const slowHandshake = time.Second

// Listen listens at an address such as ":7471", which it takes as [cm.Manager.Listen]
// does. The listener's connections are of type [*Conn]. Closing it resets those that
// Accept has not returned.
func Listen(m *cm.Manager, addr string) (net.Listener, error) { return Config{}.Listen(m, addr) }

// Listen is the function [Listen] with options.
func (cfg Config) Listen(m *cm.Manager, addr string) (net.Listener, error) {
	l := &listener{cfg: cfg, changed: make(chan struct{}, 1)}
	err := cfg.check()
	if err == nil {
		l.requests, err = m.Listen(addr, cm.ListenConfig{})
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Addr: parseAddr(addr), Err: err}
	}
	l.addr = net.TCPAddrFromAddrPort(l.requests.Addr())
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.running.Go(l.serve)
	return l, nil
}

// listener completes handshakes ahead of Accept, as TCP does.
type listener struct {
	cfg      Config
	requests *cm.Listener
	addr     *net.TCPAddr
	ctx      context.Context // ends with Close
	cancel   context.CancelFunc
	running  sync.WaitGroup
	changed  chan struct{} // tells serve that the backlog has

	mu         sync.Mutex
	handshakes list.List // of handshake, oldest first
	ready      []*Conn
	once       error // for the next Accept
	err        error // for every Accept
	closed     bool
	news       chans.Broadcast
}

type handshake struct {
	begun  time.Time
	cancel context.CancelFunc
}

func (l *listener) serve() {
	for {
		r, err := l.requests.Next(l.ctx)
		switch {
		case err == nil:
			l.admit(r)
		case errors.Is(err, cm.ErrNoDevice) && l.addr.IP.IsUnspecified(): // another may come
			l.change(func() { l.once = err })
		default:
			l.change(func() { l.err = err })
			return
		}
	}
}

func (l *listener) change(f func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f()
	l.news.Raise()
	chans.Signal(l.changed)
}

// admit starts a request's handshake once the backlog has room.
func (l *listener) admit(r *cm.Request) {
	peer, err := parseHello(r.PrivateData())
	if err != nil || !l.awaitRoom() {
		_ = r.Reject(nil) // if that fails, the peer times out
		return
	}
	ctx, cancel := context.WithCancel(l.ctx)
	l.mu.Lock()
	entry := l.handshakes.PushBack(handshake{time.Now(), cancel})
	l.mu.Unlock()
	l.running.Go(func() {
		defer cancel()
		c, terms := newConn(l.cfg)
		_, err := r.Accept(ctx, terms)
		if err == nil {
			c.start(peer)
		}
		l.change(func() {
			if l.handshakes.Remove(entry); err == nil {
				l.ready = append(l.ready, c)
			} else if errors.Is(err, rxe.ErrLimit) { // the other failures are the peer's, or Next reports them
				l.once = &failure{syscall.ENOBUFS, err}
			}
		})
	})
}

// awaitRoom reports false if the listener was closed first.
func (l *listener) awaitRoom() bool {
	for l.ctx.Err() == nil {
		l.mu.Lock()
		full := l.handshakes.Len()+len(l.ready) >= cmp.Or(l.cfg.Backlog, defaultBacklog)
		var oldest handshake
		if e := l.handshakes.Front(); e != nil {
			oldest = e.Value.(handshake)
		}
		l.mu.Unlock()
		if !full {
			return true
		}
		var slow <-chan time.Time
		if left := slowHandshake - time.Since(oldest.begun); left > 0 {
			slow = time.After(left)
		} else if oldest.cancel != nil {
			oldest.cancel()
		}
		select {
		case <-l.changed:
		case <-slow:
		case <-l.ctx.Done():
		}
	}
	return false
}

func (l *listener) Accept() (net.Conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for {
		switch {
		case l.closed:
			return nil, l.opError("accept", net.ErrClosed)
		case len(l.ready) > 0:
			c := l.ready[0]
			l.ready[0], l.ready = nil, l.ready[1:]
			chans.Signal(l.changed)
			return c, nil
		case l.once != nil || l.err != nil:
			err := cmp.Or(l.err, l.once)
			l.once = nil
			return nil, l.opError("accept", err)
		}
		news := l.news.Next()
		l.mu.Unlock()
		<-news
		l.mu.Lock()
	}
}

func (l *listener) Close() error {
	var again bool
	if l.change(func() { again, l.closed = l.closed, true }); again {
		return l.opError("close", net.ErrClosed)
	}
	l.cancel()
	errs := []error{l.requests.Close()}
	l.running.Wait()
	for _, c := range l.ready {
		errs = append(errs, c.conn.Close())
	}
	l.ready = nil
	return l.opError("close", errors.Join(errs...))
}

func (l *listener) Addr() net.Addr { return l.addr }

func (l *listener) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: network, Addr: l.addr, Err: err}
}
