package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

// Conn is a connected queue pair, with its protection domain and completion
// queues. When the connection ends, by either side or with its device, the QP goes
// to the error state, which completes every request, and Done is closed. If the QP
// fails, the connection ends and the peer is told. A Conn must be closed, however it ended.
//
// It comes from [Manager.Dial], [Listener.Accept] or [Request.Accept]; the zero
// value is not usable. Its methods may be called concurrently.
//
//	conn, err := m.Dial(ctx, "192.0.2.2:7174", cm.ConnConfig{})
//	...
//	defer conn.Close()
//	err = conn.QP().PostSend(rxe.SendWR{Op: rxe.OpSend, Inline: []byte("hello")})
type Conn struct {
	id *ID
	// These do not change once Setup is called.
	pd             *rxe.PD
	qp             *rxe.QP
	sendCQ, recvCQ *rxe.CQ
	ownPD          *rxe.PD
	ownCQ          *rxe.CQ
	// defaultKeepAlive is what a KeepAlive of zero stands for.
	defaultKeepAlive time.Duration

	settled chan struct{} // closed when the handshake is over, either way
	done    chan struct{}

	// Guarded by id.m.mu.
	peer        ConnParam
	established bool
	keepAlive   time.Duration // as in ConnConfig
	err         error         // why done is closed
	parted      error         // how the exchange with the peer ended, which is later if the QP failed
	onParted    chans.Broadcast
	mrs         []*rxe.MR
	closing     bool
	onSettled   func()

	once     sync.Once
	closeErr error
}

// newConn makes a connection of an ID, whose events it takes from now on.
func newConn(id *ID) *Conn {
	c := &Conn{id: id, settled: make(chan struct{}), done: make(chan struct{})}
	id.setQueue(nil)
	id.handler = c.handle
	return c
}

// build makes the QP and what it needs, and lets the program prepare it.
func (c *Conn) build(cfg *ConnConfig) (err error) {
	dev, qp := c.id.Device(), cfg.QP
	qp.Type = cfg.qpType()
	qp.SendDepth, qp.RecvDepth = cmp.Or(qp.SendDepth, defaultQueueDepth), cmp.Or(qp.RecvDepth, defaultQueueDepth)
	if c.pd = cfg.PD; c.pd == nil {
		if c.ownPD, err = dev.AllocPD(); err != nil {
			return err
		}
		c.pd = c.ownPD
	}
	if qp.SendCQ == nil || qp.RecvCQ == nil {
		if c.ownCQ, err = dev.CreateCQ(completionDepth(&qp)); err != nil {
			return err
		}
		qp.SendCQ, qp.RecvCQ = cmp.Or(qp.SendCQ, c.ownCQ), cmp.Or(qp.RecvCQ, c.ownCQ)
	}
	c.sendCQ, c.recvCQ = qp.SendCQ, qp.RecvCQ
	if c.qp, err = c.id.CreateQP(c.pd, qp); err != nil {
		return err
	}
	c.watchQP()
	c.defaultKeepAlive = cfg.defaultKeepAlive()
	if err := c.SetKeepAlive(cfg.KeepAlive); err != nil || cfg.Setup == nil {
		return err
	}
	return cfg.Setup(c)
}

// completionDepth leaves a program room to post a few queues' worth of requests
// before it polls. A CQ takes memory only as it fills.
func completionDepth(qp *rxe.QPConfig) int {
	depth := qp.SendDepth + qp.RecvDepth
	if qp.SRQ != nil {
		srq, _ := qp.SRQ.Query() // CreateQP reports a closed one
		depth += srq.Depth
	}
	return min(max(4*depth, 1), rxe.MaxDepth)
}

// handle takes the ID's events, under the manager's lock.
func (c *Conn) handle(e Event) {
	switch e.Type {
	case EventEstablished:
		if !c.id.passive {
			c.peer = e.Param
		}
		c.established = true
		c.applyKeepAlive()
		c.settle()
	case EventDisconnected:
		// Only a peer that was connected disconnects, even if its RTU was lost,
		// and its data may be waiting.
		c.established = true
		if c.id.conn.State() == ibcm.DREQRcvd {
			_ = c.id.disconnect() // if the reply cannot leave, the peer times out
		}
		c.end(cmp.Or(e.Err, c.id.disconnected()))
	case EventRejected:
		if c.id.asksAgain(mad.RejectReason(e.Status)) {
			c.id.stale <- e.Err // it has room, since a request is rejected once
		} else {
			c.end(e.Err)
		}
	case EventTimewaitExit:
		if c.established { // it was found stale when no DREQ could be built, which raises no other event
			c.end(c.id.disconnected())
		}
	case EventAddrError, EventUnreachable, EventConnectError, EventDeviceRemoval:
		c.end(e.Err)
	}
}

func (c *Conn) settle() {
	if !chans.Poll(c.settled) {
		close(c.settled)
		c.id.stale = nil
		if c.onSettled != nil {
			c.onSettled()
		}
	}
}

// end is called once there is nothing more to hear from the peer.
func (c *Conn) end(err error) {
	c.stop(err)
	c.parted = cmp.Or(c.parted, err)
	c.onParted.Raise()
}

// stop ends the connection as the program sees it. If the QP has failed, that is the reason.
func (c *Conn) stop(err error) {
	if c.err == nil {
		c.id.failQP(err)
		c.err = cmp.Or(c.id.qpErr, err)
		close(c.done)
		c.settle()
	}
}

// await waits for the end of the handshake, and closes the connection if it failed.
func (c *Conn) await(ctx context.Context) error {
	chans.Wait(ctx, c.settled)
	c.id.m.mu.Lock()
	var err error
	if !c.established {
		err = cmp.Or(c.err, c.timeout(ctx))
	}
	c.id.m.mu.Unlock()
	if err != nil {
		_ = c.Close()
	}
	return err
}

// timeout explains a wait for the peer that ctx cut short.
func (c *Conn) timeout(ctx context.Context) error {
	if c.id.conn == nil {
		return ctx.Err()
	}
	if s := c.id.conn.Pending(); s != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return c.id.silence(s, ctx.Err())
	}
	return ctx.Err()
}

// QP returns the queue pair. Do not modify or close it.
func (c *Conn) QP() *rxe.QP { return c.qp }

// PD returns the QP's protection domain.
func (c *Conn) PD() *rxe.PD { return c.pd }

// CQ returns the completion queue of receives, which is that of sends too unless
// [ConnConfig.QP] set them apart.
func (c *Conn) CQ() *rxe.CQ { return c.recvCQ }

// SendCQ returns the completion queue of sends.
func (c *Conn) SendCQ() *rxe.CQ { return c.sendCQ }

// Device returns the device that the connection runs on.
func (c *Conn) Device() *rxe.Device { return c.id.Device() }

// LocalAddr returns this side's address and port.
func (c *Conn) LocalAddr() netip.AddrPort { return c.id.LocalAddr() }

// RemoteAddr returns the peer's address and port.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.id.RemoteAddr() }

// Info describes the connection's ID.
func (c *Conn) Info() IDInfo { return c.id.Info() }

// PrivateData returns a copy of what the peer sent with its request or acceptance:
// the whole field, padded with zeros. During Dial's Setup there is none yet.
func (c *Conn) PrivateData() []byte {
	c.id.m.mu.Lock()
	defer c.id.m.mu.Unlock()
	return slices.Clone(c.peer.PrivateData)
}

// RemoteECE returns the vendor options of the peer's request or acceptance.
func (c *Conn) RemoteECE() mad.ECE {
	c.id.m.mu.Lock()
	defer c.id.m.mu.Unlock()
	return c.peer.ECE
}

// RegisterMR registers buf in the connection's PD, until the connection is closed.
// The device uses buf itself, as with [rxe.PD.RegisterMR].
func (c *Conn) RegisterMR(buf []byte, access rxe.Access) (*rxe.MR, error) {
	c.id.m.mu.Lock()
	defer c.id.m.mu.Unlock()
	if c.closing {
		return nil, closedError("the connection")
	}
	mr, err := c.pd.RegisterMR(buf, access)
	if err == nil {
		c.mrs = append(c.mrs, mr)
	}
	return mr, err
}

// MRs returns the regions that RegisterMR has made, in order. It lets the caller
// of [Listener.Accept] find the buffers that Setup prepared.
func (c *Conn) MRs() []*rxe.MR {
	c.id.m.mu.Lock()
	defer c.id.m.mu.Unlock()
	return slices.Clone(c.mrs)
}

// Done returns a channel that is closed when the connection has ended. A peer
// that falls silent ends it once a send has failed, or after [ConnConfig.KeepAlive].
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err returns nil until Done is closed, and then the reason: [ErrDisconnected]
// after an orderly end, [ErrClosed] after Close, [ErrQPFailed] with the cause,
// [ErrNoDevice], a [*RejectError], or why Disconnect could not reach the peer.
// It is not nil once a failed completion has been seen.
func (c *Conn) Err() error {
	c.id.m.mu.Lock()
	defer c.id.m.unlock()
	c.checkQP()
	return c.err
}

// Disconnect ends the connection, and waits until the peer has confirmed that.
// Requests that are outstanding are flushed, and their completions stay in the CQ.
// It returns nil if the two sides have agreed on the end, now or earlier, even if
// that followed a failure of the QP, which Err reports.
func (c *Conn) Disconnect(ctx context.Context) error {
	m := c.id.m
	m.mu.Lock()
	defer m.unlock()
	c.checkQP()
	if !c.established {
		return cmp.Or(c.err, fmt.Errorf("%w: Disconnect needs an established connection", ErrState))
	}
	if c.disconnect(); c.parted == nil {
		parted := c.onParted.Next()
		m.unlock()
		chans.Wait(ctx, parted)
		m.mu.Lock()
	}
	if errors.Is(c.parted, ErrDisconnected) {
		return nil
	}
	return cmp.Or(c.parted, c.timeout(ctx))
}

func (c *Conn) disconnect() {
	if !c.established || c.parted != nil {
		return
	}
	switch c.id.conn.State() {
	case ibcm.Established:
		if err := c.id.disconnect(); err != nil {
			c.end(err)
		}
	case ibcm.DREQSent:
	default: // it was found stale when no DREQ could be built, which raises no event
		c.end(c.id.disconnected())
	}
}

// Close tears the connection down in the safe order. It disconnects, drains the
// QP and destroys it, and then closes the regions, the CQ and the PD that it made.
//
// Completions that nobody took go with the connection's own CQ. To see them, or to
// empty a CQ of the caller's that is polled, call Disconnect and poll first. For a
// CQ with a Handler, Close waits until that has had them all, so the Handler must
// not call it.
//
// Close does not wait for the peer: the manager goes on repeating the disconnection
// request until that is answered. It may be called twice.
func (c *Conn) Close() error {
	c.once.Do(func() { c.closeErr = c.teardown() })
	return c.closeErr
}

func (c *Conn) teardown() error {
	m := c.id.m
	m.mu.Lock()
	c.closing, c.onSettled = true, nil
	c.disconnect()
	c.end(closedError("the connection"))
	m.unlock()

	var errs []error
	if c.qp != nil {
		errs = append(errs, c.drain())
	}
	m.mu.Lock()
	errs = append(errs, c.id.destroyQP())
	c.id.release("LINGER", (*ibcm.Conn).Linger)
	m.unlock()

	for _, mr := range c.mrs {
		errs = append(errs, mr.Close())
	}
	if c.ownCQ != nil {
		errs = append(errs, c.ownCQ.Close())
	}
	if c.ownPD != nil {
		errs = append(errs, c.ownPD.Close())
	}
	return errors.Join(errs...)
}

// drain leaves no completion behind that it can reach. What the device has
// closed needs no draining, and an overflow has been reported through the CQ.
func (c *Conn) drain() error {
	ctx, cancel := context.WithTimeout(context.Background(), c.id.m.cfg.CloseTimeout)
	defer cancel()
	if err := c.qp.Drain(ctx); errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	if c.ownCQ != nil {
		var wcs [8]rxe.WC
		for n := 1; n > 0; {
			n, _ = c.ownCQ.Poll(wcs[:])
		}
	}
	return nil
}
