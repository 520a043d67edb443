package cm

import (
	"bytes"
	"container/list"
	"net/netip"

	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// MaxBacklog is the default and the largest backlog of a listener.
const MaxBacklog = 1024

// backlog holds the requests that wait in a listener's queue.
type backlog struct {
	limit    int
	requests list.List // of *ID, oldest first
	bySource map[netip.Addr]int
}

// Listen takes requests for the ID's address and port. An ID that is not bound
// gets an ephemeral port on the IPv4 wildcard.
//
// At most backlog requests wait in the queue, or [MaxBacklog] if it is not
// between 1 and that. Others go unanswered, and their senders try again. When the
// backlog is full, a peer that has many requests in it makes room for one that has few.
func (id *ID) Listen(backlog int) error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if id.state == idIdle {
		if err := id.bind(netip.AddrPortFrom(netip.IPv4Unspecified(), 0)); err != nil {
			return err
		}
	}
	if err := id.expect("Listen needs an ID that is only bound", idBound); err != nil {
		return err
	}
	if err := id.m.ports.conflict(id, true); err != nil {
		return err
	}
	id.state, id.ephemeral, id.backlog = idListening, false, newBacklog(backlog)
	return nil
}

func newBacklog(limit int) *backlog {
	if limit <= 0 || limit > MaxBacklog {
		limit = MaxBacklog
	}
	return &backlog{limit: limit, bySource: map[netip.Addr]int{}}
}

// requests returns the IDs in the backlog, if the ID is a listener.
func (id *ID) requests() []*ID {
	if id.backlog == nil {
		return nil
	}
	return idsOf(&id.backlog.requests)
}

// makeRoom drops an old request for one from source, if that is fair.
func (b *backlog) makeRoom(source netip.Addr) bool {
	// A source that fills most of the backlog is sure to be among the first few.
	for e, tries := b.requests.Front(), 0; e != nil && tries < 16; e, tries = e.Next(), tries+1 {
		if old := e.Value.(*ID); b.bySource[old.path.Dest] > b.bySource[source]+1 {
			old.release(old.stateName(), (*ibcm.Conn).Forget)
			return true
		}
	}
	return false
}

func (id *ID) leaveBacklog() {
	if id.listener == nil {
		return
	}
	b, source := id.listener.backlog, id.path.Dest
	b.requests.Remove(id.waiting)
	if b.bySource[source]--; b.bySource[source] == 0 {
		delete(b.bySource, source)
	}
	id.listener, id.waiting = nil, nil
}

// request is a REQ or a SIDR_REQ, reduced to what both have.
type request struct {
	name    string
	service mad.ServiceID
	qpType  rxe.QPType
	private []byte
	param   ConnParam
}

func newRequest(m mad.Message) request {
	req, ok := m.(*mad.REQ)
	if !ok {
		sidr := m.(*mad.SIDRREQ)
		return request{name: "SIDR_REQ_RECEIVED", service: sidr.ServiceID, qpType: rxe.UD, private: sidr.PrivateData[:]}
	}
	r := request{name: "REQ_RECEIVED", service: req.ServiceID, qpType: rxe.RC, private: req.PrivateData[:], param: ConnParam{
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
	r := newRequest(m)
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
	if listener != nil && (err != nil || listener.qpType != r.qpType || !d.truthful(header, from)) {
		listener, reason = nil, mad.RejectConsumer
	}
	if listener != nil && c.Terms.MTU > source.Interface().PathMTU() {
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
	if id.options.hasTOS {
		id.path.TrafficClass = id.options.tos
	}
	id.attach(d, source.Clone())
	id.adopt(c)
	id.listener, id.waiting = listener, listener.backlog.requests.PushBack(id)
	listener.backlog.bySource[c.Path.Dest]++

	r.param.PrivateData = bytes.Clone(private)
	id.deliver(Event{Type: EventConnectRequest, Listener: listener, Param: r.param})
	if r.qpType != rxe.UD {
		id.trace(trace.CMSendMRA)
		c.Delay()
	}
}

// truthful reports whether a request's header names the addresses of the packet
// that brought it. Only the device itself may speak of loopback.
func (d *device) truthful(h mad.IPHeader, from gsi.Origin) bool {
	fits := func(claimed, seen netip.Addr) bool {
		claimed = claimed.Unmap()
		return claimed == seen || claimed.IsLoopback() && d.owns(from.Reply.Dest)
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
