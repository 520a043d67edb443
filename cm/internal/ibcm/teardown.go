package ibcm

import (
	"encoding/binary"

	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/trace"
)

// maxLingering bounds the connections that repeat a DREQ after their owner left.
const maxLingering = 4096

// SendREJ ends a handshake. The state changes even if the REJ cannot be sent.
func (c *Conn) SendREJ(reason mad.RejectReason, private []byte) error {
	m := &mad.REJ{LocalID: c.localID, RemoteID: c.remoteID, Subject: mad.SubjectOther, Reason: reason}
	leave := c.enterIdle
	switch {
	case c.state == REQRcvd:
		m.LocalID, m.Subject = 0, mad.SubjectREQ
	case c.state == MRAREQSent:
		m.Subject = mad.SubjectREQ
	case c.state.owesRTU():
		m.Subject = mad.SubjectREP
	case c.state.awaitsRTU():
		leave = c.enterTimewait
	case !c.state.awaitsREP():
		return c.wrongState(trace.ICMSendUnknownREJErr, "reject")
	}
	if reason == mad.RejectTimeout {
		binary.BigEndian.PutUint64(m.Info[:], c.engine.cfg.GUID)
		m.InfoLen = 8
	}
	copy(m.PrivateData[:], private)
	defer leave()
	return c.post(trace.ICMSendREJ, m, false)
}

func (e *Engine) rejected(m *mad.REJ) *Conn {
	switch {
	case m.Reason == mad.RejectTimeout:
		// Its sender may never have learnt our ID.
		return e.byID[remote{binary.BigEndian.Uint64(m.Info[:]), m.LocalID}]
	case m.Subject == mad.SubjectREQ:
		return e.find(m.RemoteID, 0)
	}
	return e.find(m.RemoteID, m.LocalID)
}

func (e *Engine) receiveREJ(m *mad.REJ) {
	c := e.rejected(m)
	if c == nil {
		return
	}
	early := c.state.awaitsREP() || c.state.owesREP() || c.state.awaitsRTU()
	switch {
	case c.linger != nil:
		c.Forget()
		return
	case early && m.Reason != mad.RejectStaleConnection:
		c.enterIdle()
	case early || c.state.owesRTU() || c.state == Established || c.state == DREQSent:
		c.enterTimewait()
	default:
		c.trace(trace.ICMREJUnknownErr)
		return
	}
	c.Owner.Received(m)
}

// SendDREQ starts to end an established connection. If the DREQ cannot be
// built, the connection goes straight to timewait.
func (c *Conn) SendDREQ() error {
	if c.state != Established {
		return c.wrongState(trace.ICMDREQSkipped, "disconnect")
	}
	c.newTID(mad.AttrDREQ)
	m := &mad.DREQ{LocalID: c.localID, RemoteID: c.remoteID, RemoteQPN: c.Terms.RemoteQPN}
	if err := c.post(trace.ICMSendDREQ, m, true); err != nil {
		c.enterTimewait()
		return err
	}
	c.state = DREQSent
	return nil
}

func (e *Engine) receiveDREQ(from gsi.Origin, tid uint64, m *mad.DREQ) {
	c, reply := e.find(m.RemoteID, m.LocalID), &mad.DREP{LocalID: m.RemoteID, RemoteID: m.LocalID}
	if c == nil || c.state == Timewait || c.state == DREQRcvd {
		e.Duplicates.Count(mad.AttrDREQ)
	}
	switch {
	case c == nil:
		e.trace(trace.ICMIssueDREP, m.LocalID, m.RemoteID)
		e.answer(from, tid, reply)
		e.trace(trace.ICMNoPrivErr, m.LocalID, m.RemoteID)
	case m.RemoteQPN != c.Terms.QPN || c.state == DREQRcvd:
	case c.linger != nil:
		e.answer(from, tid, reply)
		c.Forget()
	case c.state == Established || c.state == DREQSent || c.state.awaitsRTU():
		c.cancel()
		c.state, c.tid = DREQRcvd, tid
		c.Owner.Received(m)
	case c.state == Timewait || c.state == Idle:
		// Linux is silent once timewait is over, which is long before a DREQ is
		// repeated, so its peer waits 74 s if the first DREP is lost.
		e.answer(from, tid, reply)
	default:
		c.trace(trace.ICMDREQUnknownErr)
	}
}

// SendDREP confirms the peer's DREQ. The state changes even if the DREP cannot be sent.
func (c *Conn) SendDREP() error {
	if c.state != DREQRcvd {
		return c.wrongState(trace.ICMSendDREPErr, "confirm a disconnection")
	}
	defer c.enterTimewait()
	return c.post(trace.ICMSendDREP, &mad.DREP{LocalID: c.localID, RemoteID: c.remoteID}, false)
}

func (e *Engine) receiveDREP(m *mad.DREP) {
	switch c := e.find(m.RemoteID, m.LocalID); {
	case c == nil:
	case c.linger != nil:
		c.Forget()
	case c.state == DREQSent || c.state == DREQRcvd:
		c.enterTimewait()
		c.Owner.Received(m)
	}
}

// Destroy tells the peer, once and without waiting, and forgets the connection.
// Messages may still be in flight; see [Owner.Released].
func (c *Conn) Destroy() {
	// A teardown message that cannot leave changes nothing: the peer's timers take over.
	switch {
	case c.state.awaitsREP():
		_ = c.SendREJ(mad.RejectTimeout, nil)
	case c.state.owesREP() || c.state.awaitsRTU() || c.state.owesRTU():
		_ = c.SendREJ(mad.RejectConsumer, nil)
	case c.state == Established:
		_ = c.SendDREQ()
	case c.state == DREQRcvd:
		_ = c.SendDREP()
	case c.state == SIDRREQRcvd:
		_ = c.SendSIDRREP(mad.SIDRREP{Status: mad.SIDRRejected}, mad.ECE{})
	}
	c.Forget()
}

// Linger is Destroy for an owner that does not wait, but wants the peer to
// learn of the end: a DREQ goes on being repeated until it is answered.
func (c *Conn) Linger() {
	c.Owner = nil
	if c.state != DREQSent || c.pending == nil {
		c.Destroy()
		return
	}
	c.unregister()
	all := &c.engine.lingering
	c.linger = all.PushBack(c)
	if all.Len() > maxLingering {
		all.Front().Value.(*Conn).Forget()
	}
}

// Forget removes the connection without a word to the peer.
func (c *Conn) Forget() {
	if c.destroyed() {
		return
	}
	e := c.engine
	c.enterIdle()
	e.cfg.Timers.Stop(&c.timewait)
	if c.linger != nil {
		e.lingering.Remove(c.linger)
		c.linger = nil
	}
	delete(e.conns, c.localID)
}
