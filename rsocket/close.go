package rsocket

import (
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe"
)

const (
	// closeWait is how long after a Write a Close still waits for the peer to acknowledge the
	// end of the stream. It saves the EOF of a program that exits without closing its manager or device.
	closeWait = 200 * time.Millisecond
	// lingerTimeout ends a closed stream whose peer answers, but does not take the last messages.
	lingerTimeout = 30 * time.Second
)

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
// peer's device has acknowledged all that was written, which needs no Read by the peer, so
// an exit then loses no data. If the peer is gone that fails about 4 s after the Write, and
// Close never waits for more than 30 s. It reports an error if data may not have arrived,
// unless the peer has ended the connection itself.
//
// For the end of the stream, which the peer reads as [io.EOF], Close waits only until 200 ms
// after the last Write. In a [testing/synctest] bubble it waits for nothing. The rest happens
// in the background, and [cm.Manager.Close] and [rxe.Device.Close] wait for it.
func (c *Conn) Close() error {
	var again bool
	c.update(func(s *state) { again, s.closed = s.closed, true })
	if again {
		return c.opError("close", net.ErrClosed)
	}
	c.reading.interrupt()
	c.writing.interrupt()
	giveUp := time.Now().Add(lingerTimeout)
	if over, err := c.deliver(giveUp); over {
		return c.opError("close", errors.Join(err, c.conn.Close()))
	}
	private.Of(c.dev).Linger(c.conn, func() { _, _ = c.finish(giveUp) })
	return nil
}

// deliver is the part of finish that Close waits for.
func (c *Conn) deliver(giveUp time.Time) (over bool, err error) {
	if c.inBubble {
		// net/http holds a mutex around Close. A goroutine that then waits for
		// that mutex stops the bubble's clock, and the acknowledgement would never come.
		return c.finish(time.Now())
	}
	if over, err = c.finish(c.writer.lastWrite.Add(closeWait)); over || c.isAcknowledged(c.writer.lastData) {
		return over, err
	}
	if over, err = c.finish(giveUp); !over {
		err = &failure{syscall.ETIMEDOUT, fmt.Errorf("the peer has not taken the last data within %v", lingerTimeout)}
	}
	return true, err
}

// finish tells the peer of the end, and waits until that is acknowledged, the connection fails
// or the deadline passes. It takes the place of the writer, as every Write now fails at once.
func (c *Conn) finish(deadline time.Time) (over bool, err error) {
	w := &c.writer
	for {
		switch s := c.snapshot(); {
		case s.peerClosed, w.disconnect != 0 && s.completed == w.disconnect:
			return true, nil
		case s.failed():
			if err := c.failure(&s); s.completed < w.lastData && !errors.Is(err, cm.ErrDisconnected) {
				return true, fmt.Errorf("the last data may not have arrived: %w", err)
			}
			return true, nil
		case w.disconnect == 0:
			if w.disconnect, err = c.post(rxe.SendWR{Imm: msgDisconnect}, true); err != nil {
				return true, err
			}
		case passed(deadline):
			return false, nil
		default:
			c.await(&c.writing, deadline, false)
		}
	}
}
