package attach

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"
)

// ErrSilent means that the other end has not answered in time, and has said nothing since.
var ErrSilent = errors.New("no answer")

// Channel is either end of the control connection. Sending never waits, and a call
// waits only until its timeout. It is safe for concurrent use.
type Channel struct {
	conn  net.Conn
	ready chan struct{}
	done  chan struct{} // closed when Run returns

	mu      sync.Mutex
	queue   []Message
	writing int // messages that have left the queue, and not yet the process
	lastSeq uint64
	calls   map[uint64]*call
	silent  bool
}

type call struct {
	part  func(*Message)
	reply chan *Message
}

// NewChannel returns a channel on conn, which Run closes.
func NewChannel(conn net.Conn) *Channel {
	return &Channel{conn: conn, ready: make(chan struct{}, 1), done: make(chan struct{}), calls: map[uint64]*call{}}
}

// Run passes messages of up to limit bytes to handle, one at a time, until either
// fails or the connection ends. It returns nil if the other end hung up.
func (c *Channel) Run(limit int, handle func(*Message) error) error {
	var writer sync.WaitGroup
	defer writer.Wait()
	defer close(c.done)
	defer c.conn.Close()
	writer.Go(c.write)
	lines := bufio.NewScanner(c.conn)
	lines.Buffer(nil, limit)
	for lines.Scan() {
		m := new(Message)
		if err := json.Unmarshal(lines.Bytes(), m); err != nil {
			return fmt.Errorf("a control message makes no sense: %w", err)
		}
		if !c.answers(m) {
			if err := handle(m); err != nil {
				return err
			}
		}
	}
	if err := lines.Err(); errors.Is(err, bufio.ErrTooLong) {
		return fmt.Errorf("a control message is longer than %d bytes", limit)
	}
	return nil
}

// answers passes a reply to its call, if that still waits, and reports whether m is one.
func (c *Channel) answers(m *Message) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if m.Op != "" {
		return false
	}
	c.silent = false
	switch waiting := c.calls[m.Seq]; {
	case waiting == nil:
	case !m.More:
		delete(c.calls, m.Seq)
		waiting.reply <- m
	case waiting.part != nil:
		waiting.part(m)
	}
	return true
}

func (c *Channel) write() {
	out := bufio.NewWriter(c.conn)
	for lines := json.NewEncoder(out); ; {
		select {
		case <-c.ready:
		case <-c.done:
			return
		}
		c.mu.Lock()
		batch := c.queue
		c.queue, c.writing = nil, len(batch)
		c.mu.Unlock()
		for i := range batch {
			_ = lines.Encode(&batch[i]) // Flush repeats the connection's error
		}
		if out.Flush() != nil {
			return // Run goes on with what the other end sent before it hung up
		}
		c.mu.Lock()
		c.writing = 0
		c.mu.Unlock()
	}
}

// Send queues a message, and returns how many are then waiting to be written.
func (c *Channel) Send(m Message) (waiting int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	select {
	case <-c.done:
		return 0
	case c.ready <- struct{}{}:
	default:
	}
	c.queue = append(c.queue, m)
	return len(c.queue) + c.writing
}

// Waiting returns how many messages are waiting to be written.
func (c *Channel) Waiting() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.queue) + c.writing
}

// Call sends a request and returns its reply, after passing each part of that to
// part, which may be nil. After one call has timed out, the next fail at once
// with [ErrSilent], until its reply comes. The error is [io.EOF] once Run has ended.
func (c *Channel) Call(ctx context.Context, timeout time.Duration, m Message, part func(*Message)) (*Message, error) {
	waiting := &call{part, make(chan *Message, 1)}
	c.mu.Lock()
	if c.silent {
		c.mu.Unlock()
		return nil, ErrSilent
	}
	c.lastSeq++
	m.Seq, c.calls[c.lastSeq] = c.lastSeq, waiting
	c.mu.Unlock()
	c.Send(m)
	var err error
	select {
	case reply := <-waiting.reply:
		return reply, reply.err()
	case <-time.After(timeout):
		err = ErrSilent
	case <-ctx.Done():
		err = ctx.Err()
	case <-c.done:
		err = io.EOF
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.calls[m.Seq] == nil { // it came just now
		reply := <-waiting.reply
		return reply, reply.err()
	}
	delete(c.calls, m.Seq)
	c.silent = c.silent || errors.Is(err, ErrSilent)
	return nil, err
}

func (m *Message) err() error {
	if m.Error == nil {
		return nil
	}
	return m.Error
}

// Close makes Run return.
func (c *Channel) Close() { _ = c.conn.Close() }

// Done returns a channel that is closed when Run returns.
func (c *Channel) Done() <-chan struct{} { return c.done }
