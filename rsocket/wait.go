package rsocket

import (
	"net"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/private"
)

// direction lets one caller at a time read, or write, and wakes that one.
type direction struct {
	// turn is a lock. A goroutine that waits for a mutex would stop the clock of a synctest bubble.
	turn  chan struct{}
	ready chan struct{}
	alarm chans.Alarm // guarded by turn
}

func (d *direction) init() {
	d.turn, d.ready, d.alarm.Ring = make(chan struct{}, 1), make(chan struct{}, 1), d.wake
}

func (d *direction) enter() { d.turn <- struct{}{} }
func (d *direction) leave() { <-d.turn }
func (d *direction) wake()  { chans.Signal(d.ready) }

// interrupt has the caller look at the state again, and waits until it has left.
func (d *direction) interrupt() {
	d.wake()
	d.enter()
	d.leave()
}

// await returns when the state may have changed, or at the deadline if that is not zero.
// If that is likely to be soon, it does the device's work itself for a moment before it sleeps.
func (c *Conn) await(d *direction, deadline time.Time, soon bool) {
	if !deadline.IsZero() {
		d.alarm.Set(time.Until(deadline))
		defer d.alarm.Stop()
	}
	if soon {
		private.Of(c.dev).Await(d.ready, c.conn.Done())
		return
	}
	select {
	case <-d.ready:
	case <-c.conn.Done():
	}
}

func passed(deadline time.Time) bool { return !deadline.IsZero() && time.Until(deadline) <= 0 }

// SetDeadline sets both deadlines, as [net.Conn] describes.
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadline(t, true, true) }

// SetReadDeadline sets the time after which Read fails, or with zero clears it.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadline(t, true, false) }

// SetWriteDeadline sets the time after which Write fails, or with zero clears it. The
// peer gets exactly the bytes that such a Write has counted.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(t, false, true) }

func (c *Conn) setDeadline(t time.Time, read, write bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state.closed {
		return c.opError("set", net.ErrClosed)
	}
	if read {
		c.state.readDeadline = t
		c.reading.wake()
	}
	if write {
		c.state.writeDeadline = t
		c.writing.wake()
	}
	return nil
}
