// Package tickets is an example of a service on the verbs. It hands out numbers that are
// never repeated. Clients take them from the server's memory with an atomic add, so the
// server's program only accepts connections.
package tickets

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

// Serve accepts l's requests, which must come to dev, until ctx ends or l fails.
func Serve(ctx context.Context, dev *rxe.Device, l *cm.Listener) error {
	pd, err := dev.AllocPD()
	if err != nil {
		return err
	}
	defer pd.Close()
	counter, err := pd.RegisterMR(make([]byte, 8), rxe.AccessLocalWrite|rxe.AccessRemoteAtomic)
	if err != nil {
		return err
	}
	defer counter.Close()
	// The acceptance tells each client where the counter is.
	where, err := binary.Append(nil, binary.BigEndian, counter.Remote(0))
	if err != nil {
		return err
	}

	var clients sync.WaitGroup
	defer clients.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	for {
		request, err := l.Next(ctx)
		if err != nil {
			return err
		}
		clients.Go(func() {
			conn, err := request.Accept(ctx, cm.ConnConfig{PD: pd, PrivateData: where})
			if err != nil {
				return
			}
			defer conn.Close()
			select {
			case <-conn.Done(): // the keep-alive ends it if the client vanishes
			case <-ctx.Done():
			}
		})
	}
}

// Client takes tickets, for one goroutine at a time.
type Client struct {
	conn   *cm.Conn
	add    rxe.SendWR
	result [8]byte
}

// Dial connects to a server.
func Dial(ctx context.Context, m *cm.Manager, addr string) (*Client, error) {
	conn, err := m.Dial(ctx, addr, cm.ConnConfig{})
	if err != nil {
		return nil, err
	}
	c := &Client{conn: conn}
	mr, err := conn.RegisterMR(c.result[:], rxe.AccessLocalWrite)
	if err == nil {
		c.add = rxe.SendWR{Op: rxe.OpFetchAdd, Add: 1, SGL: []rxe.SGE{mr.SGE(0, len(c.result))}}
		_, err = binary.Decode(conn.PrivateData(), binary.BigEndian, &c.add.Remote)
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return c, nil
}

// Next takes a ticket. After an error the client is closed, and a number may have been used up.
func (c *Client) Next(ctx context.Context) (uint64, error) {
	var done [1]rxe.WC
	err := c.conn.QP().PostSend(c.add)
	if err == nil {
		_, err = c.conn.CQ().Wait(ctx, done[:])
	}
	if err = errors.Join(err, done[0].Err); err != nil {
		// If ctx has ended, the request is still out, and would answer the next call.
		return 0, errors.Join(err, c.Close())
	}
	return binary.NativeEndian.Uint64(c.result[:]), nil
}

// Close ends the connection.
func (c *Client) Close() error { return c.conn.Close() }
