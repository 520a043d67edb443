package cm

import (
	"container/list"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// idState is how far an ID has come. From idConnecting on, its connection has
// the finer state.
type idState uint8

const (
	idIdle idState = iota
	idBound
	idResolving
	idAddrResolved
	idRouteResolved
	idListening
	idConnecting
	idDisconnected // EventDisconnected was delivered
	idRemoved
	idClosed
)

func (s idState) String() string {
	return [...]string{
		"IDLE", "ADDR_BOUND", "ADDR_QUERY", "ADDR_RESOLVED", "ROUTE_RESOLVED", "LISTEN",
		"CONNECT", "DISCONNECT", "DEVICE_REMOVAL", "CLOSED",
	}[s]
}

// ID is one end of a connection, a listener or a datagram endpoint: librdmacm's
// rdma_cm_id. Its pointer is stable, and is in each of its events, so it can key
// a map. Only Close blocks.
//
// The active side calls ResolveAddr, ResolveRoute, CreateQP and Connect, and
// waits for an event after each but CreateQP. The passive side calls Bind and
// Listen, and then CreateQP and Accept on the new ID of each [EventConnectRequest].
// An ID serves one connection.
//
// An ID comes from [Manager.NewID] or from such an event; the zero value is not
// usable. Its methods may be called concurrently.
type ID struct {
	idMethods
	m       *Manager
	space   mad.PortSpace
	qpType  rxe.QPType
	created time.Time

	// Guarded by m.mu.
	state   idState
	entry   *list.Element // in m.ids
	queue   *Queue
	member  *list.Element   // in queue.ids
	queued  []*list.Element // its events in queue
	handler func(Event)     // takes the events of a Conn's ID in place of queue
	stale   chan<- error    // takes stale-connection rejects, until Dial's handshake is over

	local, remote netip.AddrPort
	options       options
	holdsPort     bool
	shared        *sharedPort // nil unless a daemon holds the port too
	ephemeral     bool        // the port was chosen for an outgoing connection
	stopResolving context.CancelFunc

	dev      *device
	path     gsi.Path // its GIDRef is set with dev, and the rest once the peer is known
	mtu      roce.MTU
	lifetime roce.Timeout // of packets, as it was when the route was resolved
	qp       *rxe.QP
	conn     *ibcm.Conn

	offered *ibcm.Offer // in a REQ that the peer has yet to answer

	watched *rxe.QP // a Conn's QP, until it stops
	qpErr   error   // why it stopped, unless the manager stopped it

	passive  bool
	taken    bool                // Accept has been called with sound parameters
	backlog  *backlog            // of a listener
	listener *ID                 // of a request that is still in its backlog
	waiting  *list.Element       // in listener.backlog, or in m.halfOpen
	groups   map[netip.Addr]bool // whether the QP was attached
	released chans.Broadcast

	tracer *trace.Tracer
	object trace.Object
	site   string
}

// NewID returns an ID for an RC connection in the TCP port space, whose events go to q.
func (m *Manager) NewID(q *Queue) (*ID, error) { return m.NewIDIn(q, mad.PortSpaceTCP, rxe.RC) }

// NewIDIn returns an ID in another port space or for another type of QP. The
// TCP space takes RC and UC, the UDP and IPoIB spaces UD, and the IB space all three.
func (m *Manager) NewIDIn(q *Queue, space mad.PortSpace, qpType rxe.QPType) (*ID, error) {
	if err := checkType(space, qpType); err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.checkQueue(q); err != nil {
		return nil, err
	}
	return m.newID(q, space, qpType, m.tracer), nil
}

func checkType(space mad.PortSpace, t rxe.QPType) error {
	datagram := space == mad.PortSpaceUDP || space == mad.PortSpaceIPoIB
	switch {
	case !space.Valid():
		return invalid("there is no port space %v", space)
	case t != rxe.RC && t != rxe.UC && t != rxe.UD:
		return invalid("an ID's QP type is RC, UC or UD, not %v", t)
	case space != mad.PortSpaceIB && datagram != (t == rxe.UD):
		return invalid("port space %v does not take a QP of type %v", space, t)
	}
	return nil
}

func (m *Manager) checkQueue(q *Queue) error {
	if q == nil || q.m != m {
		return invalid("the queue must come from this manager's NewQueue")
	}
	return q.err
}

func (m *Manager) newID(q *Queue, space mad.PortSpace, qpType rxe.QPType, tracer *trace.Tracer) *ID {
	id := &ID{m: m, space: space, qpType: qpType, created: time.Now()}
	private.Set(id, (*privateID)(id))
	id.entry = m.ids.PushBack(id)
	id.setQueue(q)
	if tracer.On() {
		id.site = trace.Site()
	}
	id.traceWith(tracer)
	return id
}

// traceWith makes the ID an object of a tracer.
func (id *ID) traceWith(t *trace.Tracer) {
	id.tracer, id.object = t, t.NewObject(trace.KindID)
	id.emit(trace.Event{Name: trace.ObjectCreate, Site: id.site})
}

// Info describes the ID.
func (id *ID) Info() IDInfo {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	return id.fullInfo()
}

func (id *ID) fullInfo() IDInfo {
	info := id.info()
	info.Err = id.qpFailure()
	return info
}

func (id *ID) info() IDInfo {
	info := IDInfo{
		PortSpace: id.space, State: id.stateName(), Local: id.local, Remote: id.remote,
		Passive: id.passive, Fallback: id.options.fallback, Device: id.deviceName(), Created: id.created,
	}
	if c := id.conn; c != nil {
		info.QPN, info.RemoteQPN, info.InFlight = c.Terms.QPN, c.Terms.RemoteQPN, len(c.InFlight())
		info.LocalID, info.RemoteID = c.IDs()
	}
	if id.qp != nil && info.QPN == 0 {
		info.QPN = id.qp.Num()
	}
	return info
}

// deviceName returns the name of the device that the ID is tied to, or "".
func (id *ID) deviceName() string {
	if id.dev != nil {
		return id.dev.Name()
	}
	return id.options.device
}

func (id *ID) stateName() string {
	if id.connected() {
		return id.conn.State().String()
	}
	return id.state.String()
}

// connected reports whether the ID has a live connection object, in any state.
func (id *ID) connected() bool { return id.state == idConnecting || id.state == idDisconnected }

// LocalAddr returns the ID's own address and port, or zero before it is bound.
func (id *ID) LocalAddr() netip.AddrPort {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	return id.local
}

// RemoteAddr returns the peer's address and port, or zero while there is no peer.
func (id *ID) RemoteAddr() netip.AddrPort {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	return id.remote
}

// Device returns the ID's device. It is nil until the ID is resolved or bound to
// an address of a device; the wildcard and loopback addresses belong to none.
func (id *ID) Device() *rxe.Device {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if id.dev == nil {
		return nil
	}
	return id.dev.Device
}

// Migrate sends the ID's events to q from now on, those that wait included. A
// listener takes along the requests that nobody has taken.
func (id *ID) Migrate(q *Queue) error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if id.state == idClosed {
		return id.usable()
	}
	if err := id.m.checkQueue(q); err != nil || q == id.queue {
		return err
	}
	for _, id := range append(id.requests(), id) {
		events := id.withdraw()
		id.setQueue(q)
		for _, e := range events {
			q.push(e)
		}
	}
	return nil
}

// setQueue moves the ID to q, or to no queue if that is nil.
func (id *ID) setQueue(q *Queue) {
	if id.queue != nil {
		id.queue.ids.Remove(id.member)
	}
	if id.queue = q; q != nil {
		id.member = q.ids.PushBack(id)
	}
}

// withdraw takes the ID's events out of its queue.
func (id *ID) withdraw() []*Event {
	var events []*Event
	for len(id.queued) > 0 {
		events = append(events, id.queue.remove(id.queued[0]))
	}
	return events
}

// Close releases the ID, and no event follows. A peer is told once, by a reject
// or a disconnection request that is not repeated. The ID's QP is left as it is:
// call [ID.DestroyQP] first.
//
// Close waits until the ID's messages have left, which takes no time on a sound
// device, and gives up with a [*StuckError] after [Config.CloseTimeout]. It may
// be called twice.
func (id *ID) Close() error {
	m := id.m
	m.mu.Lock()
	first := id.state != idClosed
	id.destroy()
	if !first || id.conn == nil || len(id.conn.InFlight()) == 0 {
		m.unlock()
		return nil
	}
	released := id.released.Next()
	m.unlock()

	if chans.Within(released, m.cfg.CloseTimeout) {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	stuck := &StuckError{Local: id.local, Peer: id.remote, Waited: m.cfg.CloseTimeout}
	for _, s := range id.conn.InFlight() {
		stuck.Holders = append(stuck.Holders, id.dev.agent.Describe(s))
	}
	if stuck.Holders == nil {
		return nil
	}
	return stuck
}

// destroy is Close without the wait.
func (id *ID) destroy() { id.release(id.stateName(), (*ibcm.Conn).Destroy) }

// release closes the ID, and ends its connection with end.
func (id *ID) release(state string, end func(*ibcm.Conn)) {
	if id.state == idClosed {
		return
	}
	if id.tracer.On() {
		id.trace(trace.CMIDDestroy)
		id.emit(trace.Event{Name: trace.ObjectDestroy, State: state, QPN: id.info().QPN, Site: trace.Site()})
	}
	id.withdraw()
	id.detach(end)
	id.m.ports.release(id)
	id.m.ids.Remove(id.entry)
	if id.queue != nil {
		id.queue.ids.Remove(id.member)
	}
	id.state, id.handler = idClosed, nil
}

// detach lets go of all that the ID holds on its device.
func (id *ID) detach(end func(*ibcm.Conn)) {
	if id.stopResolving != nil {
		id.stopResolving()
	}
	for _, request := range id.requests() {
		request.destroy()
	}
	id.leaveBacklog()
	id.leaveHalfOpen()
	for group := range id.groups {
		_ = id.leave(group) // the QP may be gone already
	}
	if id.connected() {
		end(id.conn)
	}
	id.path.GIDRef.Release()
}

// usable fails if the ID is closed or has lost its device.
func (id *ID) usable() error {
	switch id.state {
	case idClosed:
		return closedError("the ID")
	case idRemoved:
		return id.dev.removedError()
	}
	return nil
}

// expect fails unless the ID is in one of the states. rule says what the call needs.
func (id *ID) expect(rule string, states ...idState) error {
	if slices.Contains(states, id.state) {
		return nil
	}
	if err := id.usable(); err != nil {
		return err
	}
	return fmt.Errorf("%w: %s, and the ID is in %s", ErrState, rule, id.stateName())
}

// deliver hands an event to the ID's queue or handler.
func (id *ID) deliver(e Event) {
	e.ID = id
	on := id.tracer.On()
	if on {
		detail := fmt.Sprintf("(%d/%d)", int(e.Type), e.Status)
		id.emit(trace.Event{Name: trace.CMEventHandler, Status: e.Type.String(), Code: e.Status, Detail: detail})
	}
	if id.handler != nil {
		id.handler(e)
	} else if !id.queue.isChannel() || !id.passive || id.taken || e.Type == EventConnectRequest {
		id.queue.push(&e)
	}
	if on {
		id.emit(trace.Event{Name: trace.CMEventDone, Status: e.Type.String()})
	}
}

func (id *ID) trace(name trace.Name) { id.emit(trace.Event{Name: name}) }

func (id *ID) emit(e trace.Event) {
	if !id.tracer.On() {
		return
	}
	e.Object, e.Src, e.Dst, e.TOS = id.object, id.local, id.remote, id.options.tos
	if id.dev != nil {
		e.Device = id.dev.Name()
	}
	id.tracer.Emit(e)
}

// has reports whether an event of the ID waits in its queue.
func (id *ID) has(t EventType) bool {
	return slices.ContainsFunc(id.queued, func(e *list.Element) bool { return e.Value.(*Event).Type == t })
}

// checkUnread keeps a call that may be repeated after it has failed from filling the queue.
func (id *ID) checkUnread(call string) error {
	const limit = 16
	failures := 0
	for _, e := range id.queued {
		if e.Value.(*Event).Err != nil {
			failures++
		}
	}
	if failures >= limit {
		return fmt.Errorf("%w: %d failures of the ID wait in its queue; take them before calling %s again", ErrState, failures, call)
	}
	return nil
}
