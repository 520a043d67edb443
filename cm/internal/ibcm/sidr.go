package ibcm

import (
	"fmt"

	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/trace"
)

// SendSIDRREQ asks, on a new connection, which QP offers a datagram service.
func (c *Conn) SendSIDRREQ(service mad.ServiceID, private []byte) error {
	c.timeout, c.retries = wait(responseTimeout), maxRetries
	m := &mad.SIDRREQ{RequestID: c.localID, PKey: roce.DefaultPKey, ServiceID: service}
	copy(m.PrivateData[:], private)
	c.newTID(mad.AttrSIDRREQ)
	if err := c.post(trace.ICMSendSIDRREQ, m, true); err != nil {
		return err
	}
	c.state = SIDRREQSent
	return nil
}

func (e *Engine) receiveSIDRREQ(from gsi.Origin, tid uint64, m *mad.SIDRREQ) {
	key := query{from.Reply.Dest, m.RequestID}
	if e.queries[key] != nil {
		e.Duplicates.Count(mad.AttrSIDRREQ)
		return
	}
	c := e.NewConn(from.Reply)
	c.state, c.tid, c.remoteID = SIDRREQRcvd, tid, m.RequestID
	e.queries[key] = c
	e.cfg.Request(c, from, m)
}

// SendSIDRREP answers the request, whose ID it fills in.
func (c *Conn) SendSIDRREP(m mad.SIDRREP, ece mad.ECE) error {
	if c.state != SIDRREQRcvd {
		return fmt.Errorf("%w: cannot answer a request in %v", ErrState, c.state)
	}
	m.RequestID, c.ece = c.remoteID, ece
	if err := c.post(trace.ICMSendSIDRREP, &m, false); err != nil {
		return err
	}
	c.enterIdle()
	return nil
}

func (e *Engine) receiveSIDRREP(ece mad.ECE, m *mad.SIDRREP) {
	if c := e.find(m.RequestID, 0); c != nil && c.state == SIDRREQSent {
		c.PeerECE = ece
		c.enterIdle()
		c.Owner.Received(m)
	}
}
