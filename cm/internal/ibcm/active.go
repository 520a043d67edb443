package ibcm

import (
	"net/netip"

	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Proposal is what only the active side chooses.
type Proposal struct {
	Service   mad.ServiceID
	Transport mad.Transport
	LocalGID  netip.Addr
	MTU       roce.MTU
	Lifetime  roce.Timeout
}

// SendREQ starts the handshake of a new connection.
func (c *Conn) SendREQ(p Proposal, o Offer) error {
	c.Terms = Terms{
		QPN: o.QPN, RecvPSN: randomPSN(), MTU: p.MTU, ACKTimeout: min(p.Lifetime+1, 31),
		ResponderResources: o.ResponderResources, InitiatorDepth: o.InitiatorDepth, RetryCount: o.RetryCount,
	}
	c.timeout, c.retries = 2*wait(p.Lifetime)+wait(responseTimeout), maxRetries
	m := &mad.REQ{
		LocalID: c.localID, ServiceID: p.Service, GUID: c.engine.cfg.GUID,
		QPN: o.QPN, StartingPSN: c.Terms.RecvPSN, Transport: p.Transport,
		InitiatorDepth: o.InitiatorDepth, FlowControl: o.FlowControl,
		PKey: roce.DefaultPKey, PathMTU: p.MTU,
		RemoteResponseTimeout: responseTimeout, LocalResponseTimeout: responseTimeout, MaxCMRetries: maxRetries,
		Primary: mad.Path{
			LocalLID: mad.PermissiveLID, RemoteLID: mad.PermissiveLID,
			LocalGID: p.LocalGID, RemoteGID: c.Path.Dest,
			FlowLabel: c.Path.FlowLabel, TrafficClass: c.Path.TrafficClass, HopLimit: c.Path.HopLimit,
			ACKTimeout: ackTimeout(ackDelay, p.Lifetime),
		},
	}
	if p.Transport == mad.TransportRC {
		m.ResponderResources, m.SRQ = o.ResponderResources, o.SRQ
		m.RetryCount, m.RNRRetryCount = o.RetryCount, o.RNRRetryCount
	}
	copy(m.PrivateData[:], o.PrivateData)
	c.ece = o.ECE
	c.newTID(mad.AttrREQ)
	if err := c.post(trace.ICMSendREQ, m, true); err != nil {
		return err
	}
	c.state = REQSent
	return nil
}

func randomPSN() roce.PSN { return roce.PSN(Random()) & roce.MaxPSN }

func (e *Engine) receiveREP(from gsi.Origin, tid uint64, ece mad.ECE, m *mad.REP) {
	c := e.find(m.RemoteID, 0)
	if c == nil {
		e.repeatedREP(from, m)
		return
	}
	if !c.state.awaitsREP() {
		c.trace(trace.ICMREPUnknownErr)
		return
	}
	if e.byID[remote{m.GUID, m.LocalID}] != nil {
		e.trace(trace.ICMInsertFailedErr, 0, m.RemoteID)
		return
	}
	if old := e.byQPN[remote{m.GUID, m.QPN}]; old != nil {
		e.issueREJ(from, tid, &mad.REJ{
			LocalID: c.localID, RemoteID: m.LocalID, Subject: mad.SubjectREP, Reason: mad.RejectStaleConnection,
		})
		e.trace(trace.ICMStaleConnErr, m.LocalID, m.RemoteID)
		_ = old.SendDREQ() // it has an owner, who ends it if this cannot
		return
	}
	c.cancel()
	c.register(m.GUID, m.LocalID, m.QPN)
	t := &c.Terms
	t.SendPSN, t.RNRRetryCount = m.StartingPSN, m.RNRRetryCount
	t.InitiatorDepth, t.ResponderResources = m.ResponderResources, m.InitiatorDepth
	t.ACKTimeout = ackTimeout(m.TargetACKDelay, t.ACKTimeout-1)
	c.state, c.PeerECE = REPRcvd, ece
	c.Owner.Received(m)
}

func (e *Engine) repeatedREP(from gsi.Origin, m *mad.REP) {
	c := e.find(m.RemoteID, m.LocalID)
	if c != nil {
		e.Duplicates.Count(mad.AttrREP)
	}
	switch {
	case c == nil:
	case c.state == Established:
		c.trace(trace.ICMSendDupREP)
		e.answer(from, c.tid, &mad.RTU{LocalID: c.localID, RemoteID: c.remoteID})
	case c.state == MRAREPSent:
		c.trace(trace.ICMSendDupREP)
		e.answer(from, c.tid, c.mra(mad.SubjectREP))
	}
	e.trace(trace.ICMRemoteNoPrivErr, 0, m.RemoteID)
}

// SendRTU finishes the active side's handshake.
func (c *Conn) SendRTU() error {
	if !c.state.owesRTU() {
		return c.wrongState(trace.ICMSendRTUErr, "confirm a connection")
	}
	if err := c.post(trace.ICMSendRTU, &mad.RTU{LocalID: c.localID, RemoteID: c.remoteID}, false); err != nil {
		return err
	}
	c.state = Established
	return nil
}

// Delay arms an MRA for the REQ or REP that the connection has yet to answer.
func (c *Conn) Delay() {
	switch c.state {
	case REQRcvd:
		c.state = MRAREQSent
	case REPRcvd:
		c.state = MRAREPSent
	}
}

func (c *Conn) mra(of mad.Subject) *mad.MRA {
	return &mad.MRA{LocalID: c.localID, RemoteID: c.remoteID, Subject: of, ServiceTimeout: serviceTimeout}
}

func (e *Engine) receiveMRA(m *mad.MRA) {
	c, want, next := e.find(m.RemoteID, m.LocalID), REPSent, MRAREPRcvd
	if m.Subject == mad.SubjectREQ {
		c, want, next = e.find(m.RemoteID, 0), REQSent, MRAREQRcvd
	}
	switch {
	case c == nil || m.Subject > mad.SubjectREP:
	case c.state != want || c.pending == nil:
		if c.state == next {
			e.Duplicates.Count(mad.AttrMRA)
		}
		c.trace(trace.ICMMRAUnknownErr)
	default:
		c.state = next
		e.cfg.Wire.Extend(c.pending, wait(m.ServiceTimeout)+wait(c.Terms.ACKTimeout))
	}
}
