package nvmeof

import (
	"context"
	"fmt"

	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
)

// queueSize is the one size that every admin queue supports.
const queueSize = 32

// queue is a connection with one command at a time on it.
type queue struct {
	id      uint16
	size    int
	channel *ulp.Channel
	window  *ulp.Window
	lastID  uint16
}

func dialQueue(ctx context.Context, a *ulp.Attempt, id uint16, size int, controller uint16) (q *queue, err error) {
	q = &queue{id: id, size: size}
	request := make([]byte, 32)
	le.PutUint16(request[2:], id)
	le.PutUint16(request[4:], uint16(size))
	le.PutUint16(request[6:], uint16(size-1))
	le.PutUint16(request[8:], controller)
	q.channel, err = a.Dial(ctx, ulp.Terms{PrivateData: request, Receives: size, MessageSize: completionSize, Refusal: queueRefusal})
	if err != nil {
		return nil, err
	}
	q.window, err = q.channel.NewWindow(maxTransfer)
	return q, err
}

// exchange returns a command's completion, whatever its status.
func (q *queue) exchange(ctx context.Context, c *command) (completion, error) {
	q.lastID = (q.lastID + 1) & 0x7fff // 0xffff is reserved
	le.PutUint16(c[2:], q.lastID)
	if err := q.channel.Send(c[:]); err != nil {
		return completion{}, err
	}
	m, err := q.channel.Receive(ctx)
	if err != nil {
		return completion{}, err
	}
	done, err := parseCompletion(m.Data)
	if err == nil && done.id != q.lastID {
		err = ulp.Malformed("the NVMe completion is for command %d, not %d", done.id, q.lastID)
	}
	return done, err
}

// run returns the result of a command that must succeed.
func (q *queue) run(ctx context.Context, name string, c *command) (uint64, error) {
	done, err := q.exchange(ctx, c)
	if err == nil && done.status != 0 {
		err = fmt.Errorf("NVMe %s failed: %v", name, done.status)
	}
	return done.result, err
}

// read runs a command that returns exactly length bytes.
func (q *queue) read(ctx context.Context, name string, c *command, length int) ([]byte, error) {
	c.setData(q.window.Remote(), length)
	if _, err := q.run(ctx, name, c); err != nil {
		return nil, err
	}
	data := q.window.Take(length)
	if len(data) < length {
		return nil, ulp.Malformed("NVMe %s succeeded, but only %d of its %d bytes came", name, len(data), length)
	}
	return data, nil
}
