package cm

import (
	"cmp"
	"container/list"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Config configures a [Manager]. The zero value is good.
type Config struct {
	// CloseTimeout is how long [ID.Close] waits for the ID's messages to come
	// back from QP1 before it gives up with a [*StuckError]. The default is 10 s.
	CloseTimeout time.Duration
	// MaxHalfOpen bounds the connections that were accepted and that the peer has
	// yet to confirm. Accepting one more ends the oldest with [ErrEvicted], so
	// that peers who never finish cannot keep others out. The default is 4096.
	MaxHalfOpen int
	// Resolver finds the addresses for names in Dial and Listen. The default is
	// [net.DefaultResolver], which a simulated network never asks: in gorxe lab only its
	// hosts and localhost have names, and with every device in memory only localhost.
	Resolver Resolver
}

// Manager is the connection manager of one host: its devices, ports and IDs.
// It comes from [New]; the zero value is not usable. Its methods may be called
// concurrently. Its devices stay the caller's, who closes them after the manager.
//
//	m, err := cm.New(cm.Config{}, dev)
//	...
//	defer m.Close()
type Manager struct {
	managerMethods
	cfg     Config
	workers sync.WaitGroup

	// mu guards all the state of the manager, its queues, IDs, listeners and
	// connections. No call that waits is made under it.
	// Whoever may have sent a message or changed a timer releases it with unlock.
	mu       sync.Mutex
	devices  []*device
	leaving  []*device     // removed, but still sending their last messages
	tracer   *trace.Tracer // for IDs without a device
	ids      list.List     // of *ID, oldest first
	ports    portTable
	halfOpen list.List // of *ID, oldest first
	queues   map[*Queue]struct{}
	dials    map[netip.Addr]*dialLimiter
	closed   bool
	counters Counters // of the manager itself, and of devices that it no longer has
}

// New returns a manager of the devices, to which more can be added later. It
// takes each device's QP1, so a device has one manager at a time.
func New(cfg Config, devices ...*rxe.Device) (*Manager, error) {
	if cfg.CloseTimeout < 0 || cfg.MaxHalfOpen < 0 {
		return nil, invalid("CloseTimeout and MaxHalfOpen must not be negative")
	}
	cfg.CloseTimeout = cmp.Or(cfg.CloseTimeout, 10*time.Second)
	cfg.MaxHalfOpen = cmp.Or(cfg.MaxHalfOpen, 4096)
	m := &Manager{
		cfg:    cfg,
		ports:  portTable{bound: map[mad.ServiceID][]*ID{}, next: ibcm.Random()},
		queues: map[*Queue]struct{}{},
		dials:  map[netip.Addr]*dialLimiter{},
	}
	private.Set(m, (*privateManager)(m))
	for _, dev := range devices {
		if err := m.AddDevice(dev); err != nil {
			_ = m.Close()
			return nil, err
		}
	}
	return m, nil
}

// AddDevice puts another device under the manager. Listeners on a wildcard
// address serve it at once.
func (m *Manager) AddDevice(dev *rxe.Device) error {
	if dev == nil {
		return invalid("the device is nil")
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.usable(); err != nil {
		return err
	}
	d, err := newDevice(m, dev)
	if err != nil {
		return fmt.Errorf("starting the connection manager on %s: %w", dev.Name(), err)
	}
	m.devices = append(m.devices, d)
	d.bindWildcards()
	m.tracer = m.devices[0].Tracer()
	dev.Tracer().Emit(trace.Event{Name: trace.CMAddOne, Device: dev.Name()})
	m.workers.Go(d.run)
	return nil
}

// RemoveDevice takes a device from the manager and leaves it open. Its
// connections end, and its IDs get [EventDeviceRemoval]. The same happens by
// itself when a device is closed or its interface disappears.
func (m *Manager) RemoveDevice(dev *rxe.Device) error {
	if slices.Contains(m.Devices(), dev) {
		private.Of(dev).AwaitLingering()
	}
	m.mu.Lock()
	d := m.find(dev)
	if d == nil {
		m.mu.Unlock()
		return fmt.Errorf("%w: the manager does not have that device", ErrNoDevice)
	}
	d.remove()
	m.unlock()
	<-d.freed
	return nil
}

// Devices returns the manager's devices, in the order that they were added.
func (m *Manager) Devices() []*rxe.Device {
	m.mu.Lock()
	defer m.mu.Unlock()
	var all []*rxe.Device
	for _, d := range m.devices {
		all = append(all, d.Device)
	}
	return all
}

// Close closes every ID, which tells their peers once, and gives up the devices,
// which stay open. The QPs of open IDs go to the error state. It may be called twice.
//
// Close waits for peers only while closed streams of package rsocket are still sending, as
// RemoveDevice does. Among a great many teardown messages it pauses for up to a second
// in all, so that peers can keep up.
func (m *Manager) Close() error {
	for _, dev := range m.Devices() {
		private.Of(dev).AwaitLingering()
	}
	m.mu.Lock()
	m.closed = true
	for _, id := range m.allIDs() {
		if id.state == idClosed || id.listener != nil {
			continue // a request goes with its listener
		}
		if id.queue != nil && id.queue.err != nil {
			id.queue.destroy(id) // the queue's Close is in one of its pauses
			continue
		}
		id.emit(trace.Event{Name: trace.ObjectLeak, Site: id.site})
		id.failQP(m.usable())
		if id.handler != nil {
			id.handler(Event{Type: EventDeviceRemoval, ID: id, Err: m.usable()})
		}
		id.destroy()
	}
	for len(m.devices) > 0 {
		m.devices[0].remove()
	}
	for q := range m.queues {
		q.close(m.usable())
	}
	m.mu.Unlock()
	m.workers.Wait()
	return nil
}

// IDInfo describes an ID at one moment.
type IDInfo struct {
	// Device is empty for an ID that has none.
	Device    string
	PortSpace mad.PortSpace
	// State is "IDLE", "ADDR_BOUND", "ADDR_QUERY", "ADDR_RESOLVED",
	// "ROUTE_RESOLVED", "LISTEN", "DEVICE_REMOVAL" or "CLOSED", or the state of
	// the connection, such as "REQ_SENT", "ESTABLISHED" or "TIMEWAIT".
	State         string
	Local, Remote netip.AddrPort
	// Passive is set if the peer asked for the connection.
	Passive bool
	// Fallback is set if the ID gives way to other binds; see [ID.SetFallback].
	Fallback          bool
	QPN, RemoteQPN    uint32
	LocalID, RemoteID uint32
	// InFlight counts the messages that hold the ID.
	InFlight int
	Created  time.Time
	// Err wraps [ErrQPFailed] if the QP of an established connection cannot carry it,
	// whether that is the ID's or the program's own. As in Linux, an ID stays
	// "ESTABLISHED" then, while a [Conn] disconnects and keeps the error.
	Err error
}

// IDs describes every open ID, those of connections and listeners too, oldest first.
func (m *Manager) IDs() []IDInfo {
	m.mu.Lock()
	defer m.mu.Unlock()
	all := make([]IDInfo, 0, m.ids.Len())
	for _, id := range m.allIDs() {
		all = append(all, id.fullInfo())
	}
	return all
}

func (m *Manager) allIDs() []*ID { return idsOf(&m.ids) }

// idsOf copies a list of IDs, so that it can be changed during a loop over them.
func idsOf(l *list.List) []*ID {
	all := make([]*ID, 0, l.Len())
	for e := l.Front(); e != nil; e = e.Next() {
		all = append(all, e.Value.(*ID))
	}
	return all
}

func (m *Manager) find(dev *rxe.Device) *device {
	if i := slices.IndexFunc(m.devices, func(d *device) bool { return d.Device == dev }); i >= 0 {
		return m.devices[i]
	}
	return nil
}

func (m *Manager) usable() error {
	if m.closed {
		return closedError("the connection manager")
	}
	return nil
}

// unlock sets each device's timer to its next deadline, and releases mu.
func (m *Manager) unlock() {
	for _, d := range m.devices {
		d.arm()
	}
	m.mu.Unlock()
}
