package cm

import (
	"cmp"
	"fmt"

	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

const (
	maxRetryCount = 7
	// defaultDepth is the number of outstanding reads that NICs commonly allow.
	defaultDepth = 16
	smallestMTU  = 256
)

// Connect asks the resolved peer for a connection or, on a UD ID, for its QP.
// A nil p means no private data, depths of 16 and retry counts of 7.
//
// What follows is [EventEstablished], or [EventConnectResponse] if the ID has no
// QP of its own; or else [EventRejected], [EventUnreachable] or [EventConnectError].
// If the peer rejects the path MTU, the ID asks again with a smaller one, without an event.
func (id *ID) Connect(p *ConnParam) error {
	id.m.mu.Lock()
	defer id.m.unlock()
	if err := id.expect("Connect needs ResolveAddr and ResolveRoute first", idRouteResolved); err != nil {
		return err
	}
	if p == nil {
		p = &ConnParam{
			ResponderResources: defaultDepth, InitiatorDepth: defaultDepth,
			FlowControl: true, RetryCount: maxRetryCount, RNRRetryCount: maxRetryCount,
		}
	}
	offer, err := id.offer("Connect", p, MaxConnectData, MaxDatagramConnectData)
	if err != nil {
		return err
	}
	header := mad.IPHeader{Src: id.local, Dst: id.remote.Addr()}
	offer.PrivateData = append(header.Append(nil), p.PrivateData...)
	return id.sendRequest(&offer)
}

func (id *ID) sendRequest(offer *ibcm.Offer) (err error) {
	service := mad.NewServiceID(id.space, id.remote.Port())
	c := id.dev.engine.NewConn(id.path)
	id.adopt(c)
	if id.qpType == rxe.UD {
		id.trace(trace.CMSendSIDRREQ)
		err = c.SendSIDRREQ(service, offer.PrivateData)
	} else {
		id.emit(trace.Event{Name: trace.CMSendREQ, QPN: offer.QPN})
		id.offered, err = offer, c.SendREQ(id.proposal(service), *offer)
	}
	if err != nil {
		id.disown()
		return fmt.Errorf("cannot send the request to %v: %w", id.remote, err)
	}
	return nil
}

// askWithSmallerMTU follows a reject of the path MTU. The QP is still in INIT, and
// learns the MTU only once the peer has accepted.
func (id *ID) askWithSmallerMTU(offer *ibcm.Offer) {
	id.disown()
	id.mtu /= 2
	if err := id.sendRequest(offer); err != nil {
		id.deliver(Event{Type: EventUnreachable, Status: statusUnreachable, Err: err})
	}
}

func (id *ID) proposal(service mad.ServiceID) ibcm.Proposal {
	p := ibcm.Proposal{Service: service, LocalGID: id.path.GIDRef.GID(), MTU: id.mtu, Lifetime: id.options.packetLifetime()}
	if id.options.linux {
		p.Lifetime = id.lifetime
	}
	if id.qpType == rxe.UC {
		p.Transport = mad.TransportUC
	}
	return p
}

// adopt makes the ID the owner of a connection.
func (id *ID) adopt(c *ibcm.Conn) {
	c.Owner, c.Object, c.Path = (*owner)(id), id.object, id.path
	id.conn, id.state = c, idConnecting
}

// disown undoes adopt on the active side, without a word to the peer.
func (id *ID) disown() {
	id.conn.Forget()
	id.conn, id.offered, id.state = nil, nil, idRouteResolved
}

func (id *ID) checkData(call string, data []byte, limit, datagramLimit int) error {
	if id.qpType == rxe.UD {
		limit = datagramLimit
	}
	if len(data) > limit {
		return invalid("%s takes at most %d bytes of private data, not %d", call, limit, len(data))
	}
	return nil
}

// offer checks p, and completes it from the ID's QP.
func (id *ID) offer(call string, p *ConnParam, limit, datagramLimit int) (ibcm.Offer, error) {
	o := ibcm.Offer{
		QPN: p.QPN, SRQ: p.SRQ, FlowControl: p.FlowControl, PrivateData: p.PrivateData, ECE: p.ECE,
		ResponderResources: p.ResponderResources, InitiatorDepth: p.InitiatorDepth,
		RetryCount: min(p.RetryCount, maxRetryCount), RNRRetryCount: min(p.RNRRetryCount, maxRetryCount),
	}
	if id.liveQP() != nil {
		o.QPN, o.SRQ = id.qp.Num(), id.qp.Config().SRQ != nil
	}
	switch lookup := id.qpType == rxe.UD && !id.passive; {
	case !lookup && (o.QPN == 0 || o.QPN >= 1<<24):
		return o, invalid("%s needs CreateQP first, or the 24-bit number of the caller's own QP in ConnParam.QPN", call)
	case max(o.ResponderResources, o.InitiatorDepth) > rxe.MaxRdAtomic:
		return o, invalid("ResponderResources and InitiatorDepth are at most %d", rxe.MaxRdAtomic)
	}
	return o, cmp.Or(checkECE(p.ECE), id.checkData(call, p.PrivateData, limit, datagramLimit))
}

func checkECE(e mad.ECE) error {
	if e.VendorID > mad.MaxVendorID {
		return invalid("ECE.VendorID is %#x, and has only 24 bits", e.VendorID)
	}
	return nil
}

// Accept agrees to the request that brought the ID. A nil p means no private
// data, the depths that the peer asked for and an RNR retry count of 7.
//
// The ID's QP is ready when Accept returns, so data may arrive before
// [EventEstablished] does. [EventRejected] or [EventUnreachable] may come in its
// place. A UD ID gets no event. If the QP cannot be made ready or the answer
// cannot be sent, the request is rejected.
func (id *ID) Accept(p *ConnParam) error {
	id.m.mu.Lock()
	defer id.m.unlock()
	if err := id.expectRequest("Accept"); err != nil {
		return err
	}
	c := id.conn
	if p == nil {
		p = &ConnParam{
			ResponderResources: min(c.Terms.ResponderResources, rxe.MaxRdAtomic),
			InitiatorDepth:     min(c.Terms.InitiatorDepth, rxe.MaxRdAtomic),
			FlowControl:        true, RNRRetryCount: maxRetryCount,
		}
	}
	offer, err := id.offer("Accept", p, MaxAcceptData, MaxDatagramAnswerData)
	if err != nil {
		return err
	}
	id.taken = true
	if id.qpType == rxe.UD {
		return id.answerLookup(mad.SIDRREP{QPN: offer.QPN, QKey: DatagramQKey}, p.ECE, p.PrivateData)
	}
	if err = c.Propose(offer); err == nil {
		err = id.readyQP()
	}
	if err == nil {
		id.emit(trace.Event{Name: trace.CMSendREP, QPN: offer.QPN})
		err = c.SendREP(offer)
	}
	if err != nil {
		id.abort(mad.RejectConsumer)
		return fmt.Errorf("cannot accept the request from %v: %w", id.remote, err)
	}
	id.enterHalfOpen()
	return nil
}

func (id *ID) expectRequest(call string) error {
	if id.connected() && id.conn.Unanswered() {
		return nil
	}
	return id.expect(call + " needs a request that is neither answered nor withdrawn")
}

func (id *ID) answerLookup(m mad.SIDRREP, ece mad.ECE, private []byte) error {
	m.ServiceID = id.service()
	copy(m.PrivateData[:], private)
	id.trace(trace.CMSendSIDRREP)
	return id.conn.SendSIDRREP(m, ece)
}

func (id *ID) enterHalfOpen() {
	all := &id.m.halfOpen
	id.waiting = all.PushBack(id)
	if all.Len() <= id.m.cfg.MaxHalfOpen {
		return
	}
	old := all.Front().Value.(*ID)
	id.m.counters.Evicted++
	old.leaveHalfOpen()
	old.abort(mad.RejectNoResources)
	err := fmt.Errorf("%w: %v did not confirm before %d newer ones were accepted", ErrEvicted, old.remote, id.m.cfg.MaxHalfOpen)
	old.deliver(Event{Type: EventUnreachable, Status: statusNoBuffers, Err: err})
}

func (id *ID) leaveHalfOpen() {
	if id.waiting != nil && id.listener == nil {
		id.m.halfOpen.Remove(id.waiting)
		id.waiting = nil
	}
}

// abort ends a handshake that cannot go on.
func (id *ID) abort(reason mad.RejectReason) {
	id.failQP(fmt.Errorf("the handshake with %v was given up: %v", id.remote, reason))
	id.trace(trace.CMSendREJ)
	_ = id.conn.SendREJ(reason, nil) // if it cannot leave, the peer times out
}

// Reject refuses the request that brought the ID, or gives up a handshake that
// is under way. privateData is copied. The ID must still be closed.
func (id *ID) Reject(privateData []byte) error {
	return id.RejectWithReason(mad.RejectConsumer, privateData)
}

// RejectWithReason is Reject with another reason than [mad.RejectConsumer].
// A UD ID's refusal carries none.
func (id *ID) RejectWithReason(reason mad.RejectReason, privateData []byte) error {
	id.m.mu.Lock()
	defer id.m.unlock()
	if err := id.expect("Reject needs a handshake", idConnecting); err != nil {
		return err
	}
	if err := id.checkData("Reject", privateData, MaxRejectData, MaxDatagramAnswerData); err != nil {
		return err
	}
	if id.qpType == rxe.UD {
		return id.answerLookup(mad.SIDRREP{Status: mad.SIDRRejected}, mad.ECE{}, privateData)
	}
	id.leaveHalfOpen()
	id.trace(trace.CMSendREJ)
	return id.conn.SendREJ(reason, privateData)
}

// Establish confirms the connection after [EventConnectResponse], once the
// caller's own QP is ready. No event follows on this side.
func (id *ID) Establish() error {
	id.m.mu.Lock()
	defer id.m.unlock()
	if id.state != idConnecting || id.conn.State() != ibcm.MRAREPSent {
		return id.expect("Establish follows a CONNECT_RESPONSE event")
	}
	return id.confirm()
}

// confirm is the active side's last step.
func (id *ID) confirm() error {
	err := id.readyQP()
	if err == nil {
		id.trace(trace.CMSendRTU)
		err = id.conn.SendRTU()
	}
	if err != nil {
		id.abort(mad.RejectConsumer)
		return fmt.Errorf("cannot confirm the connection to %v: %w", id.remote, err)
	}
	return nil
}

// Notify says that data has arrived on the accepted QP, as its COMM_EST event
// shows. [EventEstablished] then comes without waiting for the peer's
// confirmation, which may be lost. Notify does nothing if that event has come already.
func (id *ID) Notify() error {
	id.m.mu.Lock()
	defer id.m.unlock()
	if err := id.expect("Notify follows Accept", idConnecting); err != nil || id.conn.State() == ibcm.Established {
		return err
	}
	if err := id.conn.Establish(); err != nil {
		return err
	}
	id.leaveHalfOpen()
	id.deliver(Event{Type: EventEstablished})
	return nil
}

// Disconnect moves the ID's QP to the error state, and asks the peer to end the
// connection, or confirms that the peer has. [EventDisconnected] follows unless it
// has come already, with status -110 if the peer cannot be reached.
//
// If the request cannot even be built, because the local address is gone,
// Disconnect says so and no event follows. Before the connection is established
// and after it has ended, Disconnect touches only the QP.
func (id *ID) Disconnect() error {
	id.m.mu.Lock()
	defer id.m.unlock()
	if err := id.expect("Disconnect needs a connection", idConnecting, idDisconnected); err != nil {
		return err
	}
	return id.disconnect()
}

func (id *ID) disconnected() error { return fmt.Errorf("%w from %v", ErrDisconnected, id.remote) }

func (id *ID) disconnect() error {
	c := id.conn
	before := c.State()
	id.failQP(id.disconnected())
	id.trace(trace.CMDisconnect)
	requestErr := c.SendDREQ()
	if requestErr == nil {
		id.trace(trace.CMSentDREQ)
		return nil
	}
	switch replyErr := c.SendDREP(); {
	case replyErr == nil:
		id.trace(trace.CMSentDREP)
	case before == ibcm.Established:
		return fmt.Errorf("cannot tell %v of the disconnection: %w", id.remote, requestErr)
	case before == ibcm.DREQRcvd:
		return fmt.Errorf("cannot confirm the disconnection to %v: %w", id.remote, replyErr)
	}
	return nil
}
