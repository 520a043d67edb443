package ulp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

// ErrHungUp means that the peer disconnected while an answer was due.
var ErrHungUp = errors.New("the target closed the connection; its log may say why")

// Terms describe a [Channel].
type Terms struct {
	PrivateData []byte
	// Receives is how many messages of at most MessageSize may wait to be read.
	Receives, MessageSize int
	// Refusal puts the private data of a refusal into the protocol's words.
	Refusal func(privateData []byte) error
}

// Channel is a connection that always has its receives posted.
type Channel struct {
	conn  *cm.Conn
	terms Terms

	inbox   []byte
	inboxMR *rxe.MR
	windows []*Window
	sending int
}

// Message is what a peer's SEND, or its WRITE with immediate data, delivered.
type Message struct {
	Data   []byte
	Imm    uint32
	HasImm bool
}

// Dial connects to the target.
func (a *Attempt) Dial(ctx context.Context, t Terms) (*Channel, error) {
	for {
		c := &Channel{terms: t}
		_, err := a.Manager.Dial(ctx, a.Host.String(), c.config(a))
		if err == nil {
			a.channels = append(a.channels, c)
			return c, nil
		}
		// A probe that was killed in mid-handshake leaves the target holding our QP
		// number for longer than the manager keeps asking. The next try has another.
		var rejected *cm.RejectError
		if !errors.As(err, &rejected) || rejected.Reason != mad.RejectStaleConnection || chans.Sleep(ctx, 100*time.Millisecond) != nil {
			return nil, t.explain(err)
		}
	}
}

// Accept takes a connection that the peer asks for.
func (a *Attempt) Accept(ctx context.Context, req *cm.Request, t Terms) (*Channel, error) {
	c := &Channel{terms: t}
	if _, err := req.Accept(ctx, c.config(a)); err != nil {
		return nil, err
	}
	a.channels = append(a.channels, c)
	return c, nil
}

func (t Terms) explain(err error) error {
	var rejected *cm.RejectError
	switch {
	case !errors.As(err, &rejected):
		return err
	case rejected.Reason == mad.RejectInvalidServiceID:
		return fmt.Errorf("nothing listens on RDMA port %d of %v; check the port, and that the target has RDMA enabled on it",
			rejected.Peer.Port(), rejected.Peer.Addr())
	case rejected.Reason == mad.RejectConsumer:
		return t.Refusal(rejected.PrivateData)
	}
	return err
}

func (c *Channel) config(a *Attempt) cm.ConnConfig {
	return cm.ConnConfig{
		PD: a.PD, TOS: a.TOS, PrivateData: c.terms.PrivateData,
		// Targets read from us. Nothing here reads from them.
		ResponderResources: 1, InitiatorDepth: -1,
		// The target takes this count too. With 7, Linux's rxe sends for ever to a probe that has gone.
		RetryCount: 6,
		Setup: func(conn *cm.Conn) (err error) {
			c.conn, c.inbox = conn, make([]byte, c.terms.Receives*c.terms.MessageSize)
			c.inboxMR, err = conn.RegisterMR(c.inbox, rxe.AccessLocalWrite)
			for slot := 0; slot < c.terms.Receives && err == nil; slot++ {
				err = c.postReceive(slot)
			}
			return err
		},
	}
}

func (c *Channel) postReceive(slot int) error {
	size := c.terms.MessageSize
	return c.conn.QP().PostRecv(rxe.RecvWR{ID: uint64(slot), SGL: []rxe.SGE{c.inboxMR.SGE(slot*size, size)}})
}

// PrivateData returns what the peer sent in the handshake, padded with zeros.
func (c *Channel) PrivateData() []byte { return c.conn.PrivateData() }

// String describes the path.
func (c *Channel) String() string {
	path := fmt.Sprintf("%v to %v on %s", c.conn.LocalAddr().Addr(), c.conn.RemoteAddr(), c.conn.Device().Name())
	if info, err := c.conn.QP().Query(); err == nil {
		path += fmt.Sprintf(", MTU %d", int(info.PathMTU))
	}
	return path
}

// Send sends a message. If it does not arrive, the next Receive says so. One that
// is longer than [rxe.MaxInline] stays registered until the channel closes.
func (c *Channel) Send(data []byte) error {
	if len(data) <= rxe.MaxInline {
		return c.post(rxe.SendWR{Op: rxe.OpSend, Inline: data})
	}
	mr, err := c.conn.RegisterMR(bytes.Clone(data), 0)
	if err != nil {
		return err
	}
	return c.post(rxe.SendWR{Op: rxe.OpSend, SGL: []rxe.SGE{mr.SGE(0, len(data))}})
}

// WriteImm writes at most [rxe.MaxInline] bytes to the peer, with immediate data.
func (c *Channel) WriteImm(to rxe.Remote, data []byte, imm uint32) error {
	return c.post(rxe.SendWR{Op: rxe.OpWriteImm, Remote: to, Inline: data, Imm: imm})
}

func (c *Channel) post(wr rxe.SendWR) error {
	wr.Flags = rxe.SendSolicited // Linux's RDS sleeps through any other message
	err := c.conn.QP().PostSend(wr)
	if err == nil {
		c.sending++
	}
	return err
}

// Receive waits for the next message.
func (c *Channel) Receive(ctx context.Context) (Message, error) {
	// Wait alone would let a peer that never stops talking outlast ctx.
	for ctx.Err() == nil {
		if m, ok, err := c.wait(ctx); ok || err != nil {
			return m, err
		}
	}
	return Message{}, ctx.Err()
}

// Flush waits until the peer has all that was sent, and drops what it sends meanwhile.
func (c *Channel) Flush(ctx context.Context) error {
	for c.sending > 0 && ctx.Err() == nil {
		if _, _, err := c.wait(ctx); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// Poll returns the next message, if one has come.
func (c *Channel) Poll() (m Message, ok bool, err error) {
	var wc [1]rxe.WC
	for !ok && err == nil {
		if n, err := c.conn.CQ().Poll(wc[:]); n == 0 {
			return m, false, err
		}
		m, ok, err = c.complete(wc[0])
	}
	return m, ok, err
}

func (c *Channel) wait(ctx context.Context) (Message, bool, error) {
	var wc [1]rxe.WC
	if _, err := c.conn.CQ().Wait(ctx, wc[:]); err != nil {
		return Message{}, false, err
	}
	return c.complete(wc[0])
}

func (c *Channel) complete(wc rxe.WC) (m Message, ok bool, err error) {
	switch {
	case wc.Status == rxe.StatusLocalLength:
		return m, false, Malformed("a message is longer than %d bytes", c.terms.MessageSize)
	case wc.Status == rxe.StatusFlushed && errors.Is(c.conn.Err(), cm.ErrDisconnected):
		return m, false, ErrHungUp
	case wc.Err != nil:
		return m, false, wc.Err
	case !wc.Op.IsRecv():
		c.sending--
		return m, false, nil
	case wc.Op == rxe.WCRecv:
		m.Data = bytes.Clone(c.inbox[int(wc.ID)*c.terms.MessageSize:][:wc.ByteLen])
	}
	m.Imm, m.HasImm = wc.Imm, wc.Flags&rxe.WCWithImm != 0
	return m, true, c.postReceive(int(wc.ID))
}

// Offer lets the peer read data, until the channel closes.
func (c *Channel) Offer(data []byte) (rxe.Remote, error) {
	mr, err := c.conn.RegisterMR(data, rxe.AccessRemoteRead)
	if err != nil {
		return rxe.Remote{}, err
	}
	return mr.Remote(0), nil
}

// Disconnect ends this connection ahead of the attempt's others.
func (c *Channel) Disconnect(ctx context.Context) error { return c.conn.Disconnect(ctx) }

func (c *Channel) failed() bool {
	info, err := c.conn.QP().Query()
	return err != nil || info.State != rxe.StateRTS
}

func (c *Channel) close() error {
	errs := []error{c.conn.Close()}
	for _, w := range c.windows {
		errs = append(errs, w.mr.Close())
	}
	return errors.Join(errs...)
}
