package rsocket

import (
	"cmp"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
)

// state is what the device, the reader, the writer and Close share.
type state struct {
	// room and received count the bytes that were offered and that have arrived, and
	// messages the data messages that brought them.
	room, received uint64
	messages       uint16
	// credit is how many data messages this side may have sent. credited says that it
	// comes from a message, which is newer than the hello.
	credit   uint16
	credited bool
	// completed is the number of the latest request that is known to be acknowledged.
	completed uint64
	// readerStalled says that the reader waits for a slot of the send queue.
	readerStalled bool

	closed, writeClosed         bool
	peerClosed, peerWriteClosed bool
	violation                   error
	ended                       bool // the QP has stopped; set only in a snapshot

	readDeadline, writeDeadline time.Time
}

func (s *state) failed() bool { return s.ended || s.violation != nil }

func (c *Conn) update(change func(*state)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.state)
}

// snapshot returns the state. If the connection has ended, it has all that came before.
func (c *Conn) snapshot() state {
	ended := chans.Poll(c.conn.Done())
	c.mu.Lock()
	s := c.state
	c.mu.Unlock()
	s.ended = ended
	return s
}

// failure says why a connection has failed.
func (c *Conn) failure(s *state) error {
	if s.violation != nil {
		return s.violation
	}
	return ended(c.conn.Err())
}

// refused explains why the device has refused a call.
func (c *Conn) refused(err error) error { return ended(cmp.Or(c.conn.Err(), err)) }
