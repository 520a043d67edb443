package rsocket

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe"
)

// closeTimeout ends a Close whose peer answers, but does not take the last messages.
const closeTimeout = 30 * time.Second

// Conn is a stream over a connected queue pair. It comes from [Dial] or a listener's
// Accept, and must be closed however it ended. Its methods may be called concurrently,
// and the bytes of one Write stay together.
type Conn struct {
	// These do not change once the connection is handed out.
	mgr           *cm.Manager
	conn          *cm.Conn
	dev           *rxe.Device
	local, remote *net.TCPAddr
	maxSegment    int
	lingers       bool // Close finishes in the background

	reading, writing direction
	reader           reader // guarded by reading.turn
	writer           writer // guarded by writing.turn
	queue            sendQueue
	wrote            atomic.Bool // since a Read last returned data

	// mu is taken under the device's locks, so its holder must not call the device.
	mu    sync.Mutex
	state state
}

// newConn returns a connection, and the terms on which package cm is to make its QP.
func newConn(m *cm.Manager, cfg Config) (*Conn, cm.ConnConfig) {
	c := &Conn{mgr: m, maxSegment: cfg.buffer() / segments}
	c.reading.init()
	c.writing.init()
	greeting := make([]byte, helloLen)
	return c, cm.ConnConfig{
		PrivateData: greeting, KeepAlive: cfg.KeepAlive, ResponderResources: -1, InitiatorDepth: -1,
		QP: rxe.QPConfig{SendDepth: sendDepth, RecvSource: endlessReceives{}, LateAcks: true},
		Setup: func(conn *cm.Conn) error {
			h, err := c.setup(conn)
			h.append(greeting[:0]) // in place, as cm sends it after Setup
			return err
		},
	}
}

// setup registers what the peer may write to at once. Dial calls it for each address that it tries.
func (c *Conn) setup(conn *cm.Conn) (h hello, err error) {
	c.conn, c.dev = conn, conn.Device()
	c.lingers = private.Of(c.dev).InMemory() && chans.InBubble()
	private.Of(c.dev).SetSink(conn.CQ(), (*inbound)(c))
	if c.writer.table, err = conn.RegisterMR(make([]byte, segments*offerLen), peerWrites); err != nil {
		return h, err
	}
	var first segment
	if err := first.resize(conn, min(firstSegment, c.maxSegment), peerWrites); err != nil {
		return h, err
	}
	c.reader = reader{segments: [segments]segment{first}, offered: 1, size: len(first.buf)}
	c.update(func(s *state) { *s = state{room: uint64(len(first.buf))} })
	return hello{binary.LittleEndian, credits, offer{c.writer.table.Remote(0), segments}, first.offer()}, nil
}

// start makes an established connection usable. The peer may have sent already.
func (c *Conn) start(peer hello) {
	c.local, c.remote = net.TCPAddrFromAddrPort(c.conn.LocalAddr()), net.TCPAddrFromAddrPort(c.conn.RemoteAddr())
	c.reader.peer = peer
	c.writer.store(0, peer.first)
	c.update(func(s *state) {
		if !s.credited {
			s.credit = peer.credits
		}
	})
}

// LocalAddr returns this side's address, as a [*net.TCPAddr].
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr returns the peer's address, as a [*net.TCPAddr].
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

func (c *Conn) opError(op string, err error) error {
	if err == nil || err == io.EOF { //nolint:errorlint // never wrapped
		return err
	}
	return &net.OpError{Op: op, Net: network, Source: c.local, Addr: c.remote, Err: err}
}

// CloseWrite ends this side's stream, and any Write that waits. The peer reads what
// was written and then [io.EOF], and may go on writing.
func (c *Conn) CloseWrite() error {
	var before state
	c.update(func(s *state) { before, s.writeClosed = *s, true })
	if before.closed {
		return c.opError("close", net.ErrClosed)
	}
	if before.writeClosed {
		return nil
	}
	c.writing.wake()
	c.writing.enter()
	defer c.writing.leave()
	switch s := c.snapshot(); {
	case s.closed:
		return c.opError("close", net.ErrClosed)
	case s.peerClosed:
		return nil
	case s.failed():
		return c.opError("close", c.failure(&s))
	}
	_, err := c.post(rxe.SendWR{Imm: msgShutdown}, true)
	return c.opError("close", err)
}

// Close ends the connection, and every Read and Write that waits. It returns once the
// peer's device has acknowledged all that was written, which needs no Read by the peer,
// so the program may then exit. If the peer is gone that fails after about 4 s, and Close
// never waits for more than 30 s. It reports an error if data may not have arrived,
// unless the peer has ended the connection itself.
//
// In a [testing/synctest] bubble, which no peer outlives, Close returns at once and
// leaves the waiting to [cm.Manager.Close].
func (c *Conn) Close() error {
	var again bool
	c.update(func(s *state) { again, s.closed = s.closed, true })
	if again {
		return c.opError("close", net.ErrClosed)
	}
	c.reading.interrupt()
	c.writing.interrupt()
	// net/http holds a mutex around Close. In a bubble, a goroutine that then waits
	// for that mutex stops the clock, and the acknowledgement would never come.
	if c.lingers {
		private.Of(c.mgr).Linger(c.conn, func() { _ = c.finish() })
		return nil
	}
	return c.opError("close", errors.Join(c.finish(), c.conn.Close()))
}

// finish tells the peer of the end, and waits for its acknowledgement. It has the place
// of the writer, as every Write now fails at once.
func (c *Conn) finish() (err error) {
	var last uint64
	for giveUp := time.Now().Add(closeTimeout); ; {
		switch s := c.snapshot(); {
		case s.peerClosed, last != 0 && s.completed == last:
			return nil
		case s.failed():
			if err := c.failure(&s); s.completed < c.writer.lastData && !errors.Is(err, cm.ErrDisconnected) {
				return fmt.Errorf("the last data may not have arrived: %w", err)
			}
			return nil
		case last == 0:
			if last, err = c.post(rxe.SendWR{Imm: msgDisconnect}, true); err != nil {
				return err
			}
		case passed(giveUp):
			return &failure{syscall.ETIMEDOUT, fmt.Errorf("the peer has not taken the end of the stream within %v", closeTimeout)}
		default:
			c.await(&c.writing, giveUp, false)
		}
	}
}
