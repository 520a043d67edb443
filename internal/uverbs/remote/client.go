package remote

import (
	"encoding/gob"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/uverbs"
)

const greetingTimeout = 10 * time.Second

// client is the supervisor's end. It keeps a record of the programs' objects,
// from which it plays a failed device if the daemon goes away.
type client struct {
	conn    *net.UnixConn
	notify  func(uverbs.Notice)
	remains *remains
	lost    chan struct{} // closed once the daemon is gone and remains has taken over

	writing sync.Mutex
	buffer  []byte

	mu      sync.Mutex
	serial  uint32
	pending map[uint32]pending
	closing bool
}

type pending struct {
	file  uverbs.File
	reply chan uverbs.Reply
}

// Connect returns the connector for a daemon that runs [Serve] at the other end
// of conn. It can be called once, and takes over conn.
func Connect(conn *net.UnixConn) uverbs.Connector {
	return func(notify func(uverbs.Notice)) (uverbs.Backend, error) {
		c := &client{conn: conn, notify: notify, remains: newRemains(notify), lost: make(chan struct{}), pending: map[uint32]pending{}}
		in := gob.NewDecoder(conn)
		if err := c.awaitGreeting(in); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		go c.receive(in)
		return c, nil
	}
}

func (c *client) awaitGreeting(in *gob.Decoder) error {
	_ = c.conn.SetReadDeadline(time.Now().Add(greetingTimeout))
	for {
		var m message
		switch err := in.Decode(&m); {
		case err != nil:
			return fmt.Errorf("the daemon does not answer: %w", err)
		case m.Notice != nil:
			c.notify(*m.Notice)
		case m.Refusal != "":
			return fmt.Errorf("the daemon refuses the program: %s", m.Refusal)
		case m.Version != version:
			return fmt.Errorf("the daemon speaks version %d and this gorxe version %d: use the daemon's own binary", m.Version, version)
		default:
			return c.conn.SetReadDeadline(time.Time{})
		}
	}
}

func (c *client) receive(in *gob.Decoder) {
	defer close(c.lost)
	for {
		var m message
		if in.Decode(&m) != nil {
			break
		}
		if m.Notice != nil {
			c.notify(*m.Notice)
			continue
		}
		c.mu.Lock()
		p, ok := c.pending[m.Serial]
		delete(c.pending, m.Serial)
		c.mu.Unlock()
		if ok && m.Reply != nil {
			c.remains.record(p.file, m.Reply)
			p.reply <- *m.Reply
		}
	}
	c.mu.Lock()
	closing := c.closing
	c.mu.Unlock()
	if !closing {
		c.remains.takeOver()
	}
}

func (c *client) Do(r uverbs.Request) uverbs.Reply {
	reply := c.roundTrip(&r)
	switch {
	case reply.Errno == 0 && (r.Action == uverbs.OpenVerbs || r.Action == uverbs.OpenCM):
		c.remains.open(r.File, r.Descriptor)
		return reply
	case r.Action == uverbs.CloseFile:
		c.remains.closeFile(r.File)
	}
	if r.Descriptor != nil {
		_ = r.Descriptor.Close()
	}
	return reply
}

func (c *client) roundTrip(r *uverbs.Request) uverbs.Reply {
	answer := make(chan uverbs.Reply, 1)
	c.mu.Lock()
	c.serial++
	serial := c.serial
	c.pending[serial] = pending{r.File, answer}
	c.mu.Unlock()
	if c.send(serial, r) != nil {
		_ = c.conn.CloseWrite() // the daemon answers by closing, if it has not yet
	}
	select {
	case reply := <-answer:
		return reply
	case <-c.lost:
	}
	c.mu.Lock()
	delete(c.pending, serial)
	c.mu.Unlock()
	if len(answer) > 0 {
		return <-answer
	}
	return c.remains.do(r)
}

func (c *client) send(serial uint32, r *uverbs.Request) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	c.buffer = appendRequest(c.buffer[:0], serial, r)
	var control []byte
	if r.Descriptor != nil {
		control = rights(r.Descriptor)
	}
	n, _, err := c.conn.WriteMsgUnix(c.buffer, control, nil)
	if err == nil && n < len(c.buffer) {
		_, err = c.conn.Write(c.buffer[n:])
	}
	return err
}

// Close waits briefly for the daemon to free everything, so that a port can be
// bound again as soon as it returns. It may be called twice.
func (c *client) Close() {
	c.mu.Lock()
	again := c.closing
	c.closing = true
	c.mu.Unlock()
	if again {
		return
	}
	_ = c.conn.SetReadDeadline(time.Now().Add(greetingTimeout))
	_ = c.conn.CloseWrite()
	<-c.lost
	_ = c.conn.Close()
	c.remains.close()
}
