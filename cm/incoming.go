package cm

import (
	"bytes"
	"net/netip"

	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/internal/loopback"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// incoming is a REQ or a SIDR_REQ, reduced to what both have.
type incoming struct {
	name    string
	service mad.ServiceID
	qpType  rxe.QPType
	private []byte
	param   ConnParam
}

func newIncoming(m mad.Message) incoming {
	req, ok := m.(*mad.REQ)
	if !ok {
		sidr := m.(*mad.SIDRREQ)
		return incoming{name: "SIDR_REQ_RECEIVED", service: sidr.ServiceID, qpType: rxe.UD, private: sidr.PrivateData[:]}
	}
	r := incoming{name: "REQ_RECEIVED", service: req.ServiceID, qpType: rxe.RC, private: req.PrivateData[:], param: ConnParam{
		ResponderResources: req.InitiatorDepth, InitiatorDepth: req.ResponderResources,
		FlowControl: req.FlowControl, RetryCount: req.RetryCount, RNRRetryCount: req.RNRRetryCount,
		SRQ: req.SRQ, QPN: req.QPN,
	}}
	if req.Transport == mad.TransportUC {
		r.qpType = rxe.UC
	}
	return r
}

// request finds the listener for a peer's request, and queues it there on a new ID.
func (d *device) request(c *ibcm.Conn, from gsi.Origin, m mad.Message) {
	r := newIncoming(m)
	source, err := d.HoldGID(from.Reply.GIDIndex)
	if err != nil {
		c.Forget() // the address has just gone
		return
	}
	defer source.Release()
	header, private, err := mad.ParseIPHeader(r.private)
	zone := source.Interface().Name
	local, remote := withZone(header.Dst, zone), withZone(header.Src.Addr(), zone)

	listener, reason := d.m.ports.listener(r.service, local, d)
	if listener != nil && (err != nil || listener.qpType != r.qpType || !d.matchesOrigin(header, from)) {
		listener, reason = nil, mad.RejectConsumer
	}
	if listener != nil && listener.checkSource(source) != nil {
		listener, reason = nil, mad.RejectInvalidGID
	}
	// Nothing can listen on port 0, so a request for it only asks whether its MTU fits.
	if (listener != nil || r.service == mad.NewServiceID(mad.PortSpaceTCP, 0)) && c.Terms.MTU > source.Interface().PathMTU() {
		listener, reason = nil, mad.RejectInvalidMTU
	}
	if listener == nil {
		c.Refuse(reason)
		return
	}
	listener.emit(trace.Event{Name: trace.CMReqHandler, Status: r.name})
	if b := listener.backlog; b.requests.Len() >= b.limit {
		d.m.counters.BacklogFull++
		if !b.makeRoom(c.Path.Dest) {
			c.Forget()
			return
		}
	}

	id := d.m.newID(listener.queue, listener.space, r.qpType, d.Tracer())
	id.local = netip.AddrPortFrom(local, listener.local.Port())
	id.remote = netip.AddrPortFrom(remote, header.Src.Port())
	id.passive, id.options, id.path, id.mtu = true, listener.options, c.Path, c.Terms.MTU
	id.options.fallback = false
	if id.options.linux { // there a request does not inherit it
		id.options.ackTimeout, id.options.hasACKTimeout = 0, false
	}
	if id.options.hasTOS {
		id.path.TrafficClass = id.options.tos
	}
	id.attach(d, source.Clone())
	id.adopt(c)
	id.listener, id.waiting = listener, listener.backlog.requests.PushBack(id)
	listener.backlog.bySource[c.Path.Dest]++

	r.param.PrivateData, r.param.ECE = bytes.Clone(private), c.PeerECE
	id.deliver(Event{Type: EventConnectRequest, Listener: listener, Param: r.param})
	if r.qpType != rxe.UD {
		id.trace(trace.CMSendMRA)
		c.Delay()
	}
}

// matchesOrigin reports whether a request's header names the addresses of the packet
// that brought it. Only the device itself may name a loopback address.
func (d *device) matchesOrigin(h mad.IPHeader, from gsi.Origin) bool {
	fits := func(claimed, seen netip.Addr) bool {
		claimed = claimed.Unmap()
		return claimed == seen || loopback.Is(claimed) && d.owns(from.Reply.Dest)
	}
	return fits(h.Dst, from.Local) && fits(h.Src.Addr(), from.Reply.Dest)
}

// withZone returns addr as an ID shows it: not mapped, and with a zone only if it is link-local.
func withZone(addr netip.Addr, zone string) netip.Addr {
	if addr = addr.Unmap(); addr.IsLinkLocalUnicast() {
		return addr.WithZone(zone)
	}
	return addr
}
