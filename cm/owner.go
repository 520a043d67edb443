package cm

import (
	"bytes"
	"fmt"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// owner is an ID as its connection sees it. It turns messages into events.
type owner ID

var _ ibcm.Owner = (*owner)(nil)

func (o *owner) Received(m mad.Message) {
	id := (*ID)(o)
	if id.listener != nil && !id.queue.isChannel() {
		id.destroy() // the peer withdrew a request that nobody has seen
		return
	}
	id.leaveHalfOpen()
	if id.state != idConnecting {
		return // after DISCONNECTED only the end of timewait is an event
	}
	unanswered := id.offered
	id.offered = nil
	switch m := m.(type) {
	case *mad.REP:
		id.accepted(m)
	case *mad.RTU:
		id.deliver(Event{Type: EventEstablished})
	case *mad.REJ:
		if unanswered != nil && m.Reason == mad.RejectInvalidMTU && id.mtu > smallestMTU {
			id.askWithSmallerMTU(unanswered)
			return
		}
		if !id.asksAgain(m.Reason) {
			id.failQP(&RejectError{Peer: id.remote, Reason: m.Reason})
		}
		id.refused(EventRejected, int(m.Reason), m.Reason, m.PrivateData[:])
	case *mad.DREQ, *mad.DREP:
		id.state = idDisconnected
		id.deliver(Event{Type: EventDisconnected})
	case *mad.SIDRREP:
		id.lookedUp(m)
	}
}

func (id *ID) accepted(m *mad.REP) {
	e := Event{Type: EventConnectResponse, Param: ConnParam{
		PrivateData:        bytes.Clone(m.PrivateData[:]),
		ResponderResources: m.InitiatorDepth, InitiatorDepth: m.ResponderResources,
		FlowControl: m.FlowControl, RNRRetryCount: m.RNRRetryCount, SRQ: m.SRQ, QPN: m.QPN, ECE: id.conn.PeerECE,
	}}
	id.trace(trace.CMSendMRA)
	id.conn.Delay()
	if id.liveQP() != nil {
		e.Type = EventEstablished
		if e.Err = id.confirm(); e.Err != nil {
			e.Type, e.Status = EventConnectError, statusInvalid
		}
	}
	id.deliver(e)
}

func (id *ID) refused(t EventType, status int, reason mad.RejectReason, private []byte) {
	err := &RejectError{Peer: id.remote, Reason: reason, PrivateData: bytes.Clone(private)}
	id.deliver(Event{Type: t, Status: status, Err: err, Param: ConnParam{PrivateData: bytes.Clone(private)}})
}

func (id *ID) lookedUp(m *mad.SIDRREP) {
	reason := mad.RejectUnsupported
	switch m.Status {
	case mad.SIDRSuccess:
		id.deliver(Event{
			Type:  EventEstablished,
			Param: ConnParam{PrivateData: bytes.Clone(m.PrivateData[:]), ECE: id.conn.PeerECE},
			UD:    Destination{AH: exported(id.path), QPN: m.QPN, QKey: m.QKey},
		})
		return
	case mad.SIDRUnsupported:
		reason = mad.RejectInvalidServiceID
	case mad.SIDRRejected:
		reason = mad.RejectConsumer
	case mad.SIDRNoQP:
		reason = mad.RejectNoQP
	}
	id.refused(EventUnreachable, int(m.Status), reason, m.PrivateData[:])
}

func (o *owner) Failed(s *gsi.Send, r gsi.Result) {
	id := (*ID)(o)
	id.leaveHalfOpen()
	e := Event{Type: EventUnreachable, Status: statusTimedOut}
	if r.Err != nil {
		e.Err = fmt.Errorf("cannot send the %s to %v: %w", messageInWords(s.Attribute()), id.remote, r.Err)
	} else {
		e.Err = id.silence(s, nil)
	}
	if s.Attribute() == mad.AttrDREQ {
		e.Type, id.state = EventDisconnected, idDisconnected
	}
	id.deliver(e)
}

// silence says all that is known about a message without an answer.
func (id *ID) silence(s *gsi.Send, cause error) *TimeoutError {
	e := &TimeoutError{Peer: id.remote, Message: s.Attribute(), Tries: s.Tries(), Elapsed: time.Since(s.Posted()), Err: cause}
	switch own := id.path.GIDRef.Interface(); {
	case id.dev.trouble() != "":
		e.Detail = id.dev.trouble()
	case !id.path.GIDRef.Valid():
		e.Detail = fmt.Sprintf("%s no longer has the address %v", own.Name, id.path.GIDRef.GID())
	case s.Extended():
		e.Detail = "the peer has it, but its program has not decided"
	case !id.passive && e.Message != mad.AttrDREQ:
		e.Detail = fmt.Sprintf("the next hop on %s is %v, so check that the peer runs RoCEv2 and that nothing blocks UDP port 4791 or applies NAT to it",
			own.Name, id.path.DestMAC) + refusedByHost(id.dev.Device, id.path.Dest)
	}
	return e
}

// refusedByHost returns a clause to append, if the latest packet that this host kept from the device was the peer's.
func refusedByHost(dev *rxe.Device, peer netip.Addr) string {
	for _, d := range dev.Counters().Drops {
		if (d.Reason == "firewall" || d.Reason == "no_route_back") && d.Count > 0 && d.LastSrc == peer {
			return fmt.Sprintf("; a packet from %v was dropped here because %s", peer, d.Meaning)
		}
	}
	return ""
}

func (o *owner) TimewaitOver() {
	if id := (*ID)(o); id.state == idDisconnected {
		id.deliver(Event{Type: EventTimewaitExit})
	} else if id.handler != nil {
		id.handler(Event{Type: EventTimewaitExit})
	}
}

func (o *owner) Released() { o.released.Raise() }
