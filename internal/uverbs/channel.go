package uverbs

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

// maxHandle is the largest number of an ID that librdmacm's table takes.
const maxHandle = 65535

// channel is an open rdma_cm: a queue of events, and the IDs that feed it.
type channel struct {
	fileOwner
	s         *session
	file      File
	queue     *cm.Queue
	endpoints map[*endpoint]bool // guarded by cmTables.mu
	asked     bool               // for an event, in vain; guarded likewise
	// used says that it has had an ID, and probing that the first, in the IB port space, is still there.
	used, probing atomic.Bool
}

// cmTables are a session's IDs and multicast memberships. They span its
// channels, because an ID can migrate.
type cmTables struct {
	mu          sync.Mutex
	ids         table[*endpoint]
	byID        map[*cm.ID]*endpoint
	memberships table[*membership]
	caller      uint32 // the thread whose command runs
}

// endpoint is an ID as the program knows it. Its fields are guarded by cmTables.mu.
type endpoint struct {
	id       *cm.ID
	handle   uint32
	user     uint64 // 0 for a request that the program has not accepted
	creator  uint32 // the thread
	datagram bool
	channel  *channel
	reported uint32       // events that the program has read
	told     cm.EventType // the last of them
	groups   map[netip.Addr]*membership
}

type membership struct {
	endpoint *endpoint
	group    netip.Addr
	handle   uint32
	user     uint64
	reported uint32
}

func newChannel(s *session, file File) *channel {
	c := &channel{s: s, file: file, queue: s.server.manager.NewQueue(), endpoints: map[*endpoint]bool{}}
	private.Of(c.queue).ActAsChannel(func(waiting int, gained bool) {
		kind := EventLeft
		if gained {
			kind = EventQueued
		}
		s.notify(Notice{Kind: kind, File: file, Waiting: waiting})
	})
	return c
}

func (c *channel) close() {
	private.Of(c.queue).Abandon() // It may pause among many teardown messages, which must not hold other channels up.
	t := &c.s.cm
	t.mu.Lock()
	defer t.mu.Unlock()
	for e := range c.endpoints {
		c.forgetLocked(e)
	}
}

func (c *channel) adoptLocked(id *cm.ID, user uint64, datagram bool) (*endpoint, error) {
	t := &c.s.cm
	if t.ids.len() >= maxHandle {
		return nil, failf(syscall.ENOMEM, "the programs already have %d IDs", maxHandle)
	}
	e := &endpoint{id: id, user: user, creator: t.caller, datagram: datagram, channel: c, groups: map[netip.Addr]*membership{}}
	e.handle, t.byID[id] = t.ids.add(e), e
	c.endpoints[e] = true
	return e, nil
}

func (c *channel) forgetLocked(e *endpoint) {
	t := &c.s.cm
	for _, m := range e.groups {
		c.leaveLocked(m)
	}
	t.ids.remove(e.handle)
	delete(t.byID, e.id)
	delete(c.endpoints, e)
}

func (c *channel) leaveLocked(m *membership) {
	c.s.cm.memberships.remove(m.handle)
	delete(m.endpoint.groups, m.group)
}

func (c *channel) endpointLocked(handle uint32) (*endpoint, error) {
	e, ok := c.s.cm.ids.get(handle)
	switch {
	case !ok:
		return nil, failf(syscall.ENOENT, "there is no ID %d", handle)
	case e.channel != c:
		return nil, failf(syscall.EINVAL, "ID %d belongs to another event channel", handle)
	}
	return e, nil
}

func (c *channel) getEvent(r abi.GetEventRequest) (Reply, error) {
	for {
		e, ok, err := c.queue.Poll()
		if err != nil {
			return Reply{}, err
		}
		if c.asked = !ok; !ok {
			return Reply{Errno: syscall.EAGAIN}, nil
		}
		if reply, ok := c.reportLocked(e); ok {
			reply.Addr = r.Response
			return reply, nil
		}
	}
}

// writeEvent queues an event that the program or its library has made up.
func (c *channel) writeEvent(r abi.WriteEventRequest) (Reply, error) {
	if r.Type != abi.UserEvent && r.Type != abi.InternalEvent {
		return Reply{}, failf(syscall.EINVAL, "a program writes event %d or %d, not %d", abi.UserEvent, abi.InternalEvent, r.Type)
	}
	e, err := c.endpointLocked(r.ID)
	if err != nil {
		return Reply{}, err
	}
	if e.user == 0 {
		return Reply{}, failf(syscall.EINVAL, "a request has no events until it is accepted")
	}
	event := cm.Event{Type: cm.EventType(r.Type), ID: e.id, Status: int(r.Status), Param: cm.ConnParam{PrivateData: r.Arg[:]}}
	if !private.Of(c.queue).Post(event) {
		return Reply{}, failf(syscall.ENOMEM, "the ID has too many events waiting; take some with rdma_get_cm_event")
	}
	return Reply{}, nil
}

// reportLocked turns an event into the answer to GetEvent, unless the program
// has no name for its subject.
func (c *channel) reportLocked(event cm.Event) (reply Reply, ok bool) {
	subject := event.ID
	if event.Type == cm.EventConnectRequest {
		subject = event.Listener
	}
	e := c.s.cm.byID[subject]
	if e == nil || e.user == 0 {
		if event.Type == cm.EventConnectRequest {
			_ = event.ID.Close()
		}
		return reply, false
	}
	out := abi.CMEvent{User: e.user, ID: e.handle, Type: uint32(event.Type), Status: int32(event.Status), ECE: abi.ECE(event.Param.ECE)}
	switch event.Type {
	case cm.EventConnectRequest:
		request, err := c.adoptLocked(event.ID, 0, e.datagram)
		if err != nil {
			c.s.explain("a connection request from %v is rejected: %v", event.ID.RemoteAddr(), err)
			_ = event.ID.Close()
			return reply, false
		}
		out.ID = request.handle
	case cm.EventMulticastJoin, cm.EventMulticastError:
		m := e.groups[event.Group]
		if m == nil {
			return reply, false
		}
		out.User, out.ID = m.user, m.handle
		m.reported++
	}
	e.reported, e.told = e.reported+1, event.Type
	c.s.server.ledger.tell(e.id, event.Type)
	if event.Err != nil {
		c.s.explain("%v", event)
	}
	copy(out.Param[:], eventParam(event, e.datagram))
	return Reply{Data: abi.Encode(out)}, true
}

func eventParam(e cm.Event, datagram bool) []byte {
	if e.Type == abi.UserEvent || e.Type == abi.InternalEvent {
		return e.Param.PrivateData
	}
	if datagram {
		ud := abi.UDParam{QPN: e.UD.QPN, QKey: e.UD.QKey, AH: encodeAH(e.UD.AH)}
		ud.PrivateLen = uint8(copy(ud.Private[:], e.Param.PrivateData))
		return abi.Encode(ud)
	}
	p := e.Param
	conn := abi.ConnParam{
		QPN: p.QPN, SRQ: flag(p.SRQ), ResponderResources: p.ResponderResources, InitiatorDepth: p.InitiatorDepth,
		FlowControl: flag(p.FlowControl), RetryCount: p.RetryCount, RNRRetry: p.RNRRetryCount,
	}
	conn.PrivateLen = uint8(copy(conn.Private[:], p.PrivateData))
	return abi.Encode(conn)
}

func flag(on bool) uint8 {
	if on {
		return 1
	}
	return 0
}

func encodeAH(a rxe.AHAttr) abi.AHAttr {
	if !a.Dest.IsValid() {
		return abi.AHAttr{}
	}
	return abi.AHAttr{IsGlobal: 1, Port: 1, GlobalRoute: abi.GlobalRoute{
		DGID: a.Dest.As16(), FlowLabel: a.FlowLabel,
		SGIDIndex: uint8(a.GIDIndex), HopLimit: a.HopLimit, TrafficClass: a.TrafficClass,
	}}
}
