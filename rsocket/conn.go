package rsocket

import (
	"encoding/binary"
	"io"
	"net"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe"
)

// Conn is a stream over a connected queue pair. It comes from [Dial] or a listener's
// Accept, and must be closed however it ended. Its methods may be called concurrently,
// and the bytes of one Write stay together.
type Conn struct {
	// These do not change once the connection is handed out.
	conn          *cm.Conn
	dev           *rxe.Device
	local, remote *net.TCPAddr
	maxSegment    int
	inBubble      bool // of testing/synctest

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
func newConn(cfg Config) (*Conn, cm.ConnConfig) {
	c := &Conn{maxSegment: cfg.buffer() / segments}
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
	c.inBubble = private.Of(c.dev).InMemory() && chans.InBubble()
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
