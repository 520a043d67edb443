package ibcm

import (
	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/trace"
)

func (e *Engine) receiveREQ(from gsi.Origin, tid uint64, ece mad.ECE, m *mad.REQ) {
	if c := e.byID[remote{m.GUID, m.LocalID}]; c != nil {
		e.Duplicates.Count(mad.AttrREQ)
		if c.state == MRAREQSent {
			c.trace(trace.ICMSendDupREQ)
			e.answer(from, c.tid, c.mra(mad.SubjectREQ))
		}
		return
	}
	if old := e.byQPN[remote{m.GUID, m.QPN}]; old != nil {
		e.issueREJ(from, tid, &mad.REJ{RemoteID: m.LocalID, Reason: mad.RejectStaleConnection})
		_ = old.SendDREQ() // it has an owner, who ends it if this cannot
		return
	}
	if reason := checkREQ(from, m); reason != 0 {
		e.issueREJ(from, tid, &mad.REJ{RemoteID: m.LocalID, Reason: reason})
		return
	}
	path := from.Reply
	path.FlowLabel, path.TrafficClass = m.Primary.FlowLabel, m.Primary.TrafficClass
	c := e.NewConn(path)
	c.state, c.tid, c.PeerECE = REQRcvd, tid, ece
	c.timeout, c.retries = wait(m.LocalResponseTimeout), int(m.MaxCMRetries)
	c.Terms = Terms{
		SendPSN: m.StartingPSN, RecvPSN: randomPSN(), MTU: m.PathMTU, ACKTimeout: m.Primary.ACKTimeout,
		ResponderResources: m.InitiatorDepth, InitiatorDepth: m.ResponderResources,
		RetryCount: m.RetryCount, RNRRetryCount: m.RNRRetryCount,
	}
	c.register(m.GUID, m.LocalID, m.QPN)
	e.cfg.Request(c, from, m)
}

// checkREQ returns why no connection could come of m, or 0. The path must be
// the one that m came by, since the answer goes to that frame's sender.
func checkREQ(from gsi.Origin, m *mad.REQ) mad.RejectReason {
	switch {
	case m.Transport > mad.TransportUC || m.ExtendedTransport != 0:
		return mad.RejectInvalidTransport
	case m.Primary.LocalGID != from.Reply.Dest || m.Primary.RemoteGID != from.Local:
		return mad.RejectInvalidGID
	case !m.PathMTU.Valid():
		return mad.RejectInvalidMTU
	}
	return 0
}

// Refuse answers a request that nobody owns, and forgets it.
func (c *Conn) Refuse(reason mad.RejectReason) {
	var m mad.Message = &mad.REJ{RemoteID: c.remoteID, Reason: reason}
	name, status := trace.ICMSendREJ, mad.SIDRRejected
	if reason == mad.RejectInvalidServiceID {
		c.trace(trace.ICMNoListenerErr)
		status = mad.SIDRUnsupported
	}
	if c.state == SIDRREQRcvd {
		name, m = trace.ICMSendSIDRREP, &mad.SIDRREP{RequestID: c.remoteID, Status: status}
	}
	c.emit(trace.Event{Name: name, Status: reason.Name(), Code: int(reason)})
	c.engine.answer(gsi.Origin{Reply: c.Path}, c.tid, m)
	c.Forget()
}

// Unanswered reports whether the peer's request is still to be accepted or rejected.
func (c *Conn) Unanswered() bool { return c.state.owesREP() || c.state == SIDRREQRcvd }

// Propose fixes the passive side's terms, so that its QP can be made ready
// before [Conn.SendREP].
func (c *Conn) Propose(o Offer) error {
	if !c.state.owesREP() {
		return c.wrongState(trace.ICMSendREPErr, "accept")
	}
	t := &c.Terms
	t.QPN, t.ResponderResources, t.InitiatorDepth = o.QPN, o.ResponderResources, o.InitiatorDepth
	return nil
}

// SendREP accepts the request, after [Conn.Propose] with the same offer.
func (c *Conn) SendREP(o Offer) error {
	m := &mad.REP{
		LocalID: c.localID, RemoteID: c.remoteID, GUID: c.engine.cfg.GUID,
		QPN: o.QPN, StartingPSN: c.Terms.RecvPSN,
		ResponderResources: o.ResponderResources, InitiatorDepth: o.InitiatorDepth,
		TargetACKDelay: ackDelay, FlowControl: o.FlowControl, SRQ: o.SRQ, RNRRetryCount: o.RNRRetryCount,
	}
	copy(m.PrivateData[:], o.PrivateData)
	c.ece = o.ECE
	if err := c.post(trace.ICMSendREP, m, true); err != nil {
		return err
	}
	c.state = REPSent
	return nil
}

func (e *Engine) receiveRTU(m *mad.RTU) {
	switch c := e.find(m.RemoteID, m.LocalID); {
	case c == nil:
	case !c.state.awaitsRTU():
		e.Duplicates.Count(mad.AttrRTU)
	default:
		c.cancel()
		c.state = Established
		c.Owner.Received(m)
	}
}

// AwaitsRTU reports whether the request was accepted, and the peer has yet to confirm.
func (c *Conn) AwaitsRTU() bool { return c.state.awaitsRTU() }

// Establish stands in for an RTU, when data shows that the peer is ready.
// The owner is not told.
func (c *Conn) Establish() error {
	if !c.state.awaitsRTU() {
		return c.wrongState(trace.ICMEstablishErr, "establish")
	}
	c.cancel()
	c.state = Established
	return nil
}
