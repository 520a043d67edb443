package cm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

// Request is a peer's wish to connect. Call either Accept or Reject, once, from any
// goroutine. It comes from [Listener.Next]; the zero value is not usable.
type Request struct {
	conn     *Conn
	answered bool // guarded by the manager's lock
}

// LocalAddr returns the address and port that the peer asked for.
func (r *Request) LocalAddr() netip.AddrPort { return r.conn.LocalAddr() }

// RemoteAddr returns the peer's address and port.
func (r *Request) RemoteAddr() netip.AddrPort { return r.conn.RemoteAddr() }

// Device returns the device that the request came in on.
func (r *Request) Device() *rxe.Device { return r.conn.Device() }

// PrivateData returns a copy of the [MaxConnectData] bytes that came with the request.
func (r *Request) PrivateData() []byte { return r.conn.PrivateData() }

// RemoteECE returns the vendor options that the request offers.
func (r *Request) RemoteECE() mad.ECE { return r.conn.RemoteECE() }

// Accept agrees, and waits until the peer confirms. That takes 66 s to fail if
// the peer is gone, so a server calls it in a goroutine of its own. If Accept
// fails, the request is rejected and nothing is left to close.
func (r *Request) Accept(ctx context.Context, cfg ConnConfig) (*Conn, error) {
	err := r.prepare(&cfg)
	if err == nil {
		err = r.reply(&cfg)
	}
	if err == nil {
		err = r.conn.await(ctx)
	}
	if err != nil {
		return nil, err
	}
	return r.conn, nil
}

// claim fails unless this is the first answer.
func (r *Request) claim() error {
	m := r.conn.id.m
	m.mu.Lock()
	defer m.mu.Unlock()
	if r.answered {
		return fmt.Errorf("%w: the request has been answered already", ErrState)
	}
	r.answered = true
	return nil
}

// prepare builds the connection, and closes it on failure.
func (r *Request) prepare(cfg *ConnConfig) error {
	if err := r.claim(); err != nil {
		return err
	}
	c := r.conn
	err := cfg.check(MaxAcceptData)
	if err == nil {
		_ = c.id.set(false, cfg.apply) // build reports a closed ID
		own := *cfg
		own.QP.Type = c.id.qpType
		err = c.build(&own)
	}
	if err != nil {
		_ = c.Close()
	}
	return err
}

// reply sends the acceptance, and closes the connection on failure.
func (r *Request) reply(cfg *ConnConfig) error {
	c := r.conn
	p := cfg.param(c.peer.ResponderResources, c.peer.InitiatorDepth)
	if p.ECE.VendorID != c.peer.ECE.VendorID {
		p.ECE = mad.ECE{} // librdmacm fails a connection whose answer names another vendor
	}
	err := c.id.Accept(p)
	if err != nil {
		if withdrawn := c.Err(); withdrawn != nil {
			err = withdrawn
		}
		_ = c.Close()
	}
	return err
}

// Reject refuses, with at most [MaxRejectData] bytes of private data for the
// peer's [RejectError]. If there are more, it refuses without them and says so.
func (r *Request) Reject(privateData []byte) error {
	return r.RejectWithReason(mad.RejectConsumer, privateData)
}

// RejectWithReason is Reject with another reason than [mad.RejectConsumer], such as
// [mad.RejectVendorOption].
func (r *Request) RejectWithReason(reason mad.RejectReason, privateData []byte) error {
	if err := r.claim(); err != nil {
		return err
	}
	err := r.conn.id.RejectWithReason(reason, privateData)
	if r.conn.Err() != nil {
		err = nil // there is nobody left to refuse
	}
	return errors.Join(err, r.conn.Close())
}
