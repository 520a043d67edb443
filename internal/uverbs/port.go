package uverbs

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/rxe"
)

const (
	// The GID table that programs see grows in steps, since each slot is three
	// files in sysfs, up to what an address vector can index.
	gidStep = 16
	maxGIDs = 256

	// replacementCheck is how often a device that was closed is looked for under its name.
	replacementCheck = 100 * time.Millisecond
)

// Device is what sysfs and netlink show of a device.
type Device struct {
	Name string
	// Index names the device in netlink. One that returns after its removal has another.
	Index     uint32
	Removed   bool
	GUID      uint64
	Interface string
	Active    bool
	Physical  gidtable.PhysicalState
	// GIDs has every slot of the table.
	GIDs []GID
	Live Inspector
}

// GID is a slot of the GID table. It is zero if the slot is empty.
type GID struct {
	Value     [16]byte
	Interface string
}

// Inspector reads what changes too often to be reported. A [Notice]'s handler must not call it.
type Inspector interface {
	Counters() []Counter
	Resources() []Resource
}

// port follows a device for a session: it keeps sysfs current, and passes async
// events to the contexts that they concern.
type port struct {
	s      *session
	dev    atomic.Pointer[rxe.Device]
	shown  atomic.Pointer[Device]
	events *rxe.EventQueue

	index   atomic.Uint32
	removed atomic.Bool
	// The counters that the engine does not have.
	downed, sends, receives atomic.Uint64

	counting sync.Mutex // keeps Counted notices in order
	counted  []Counter
}

func newPort(s *session, dev *rxe.Device) *port {
	p := &port{s: s, events: dev.NewEventQueue()}
	p.dev.Store(dev)
	p.index.Store(uint32(len(s.ports)))
	p.shown.Store(new(Device))
	return p
}

func (p *port) describe() Device {
	dev := p.dev.Load()
	state := dev.Port()
	d := Device{
		Name: dev.Name(), Index: p.index.Load(), Removed: p.removed.Load(), GUID: dev.GUID(),
		Interface: state.Interface.Name, Active: state.Active, Physical: state.Physical, Live: p,
	}
	d.GIDs = make([]GID, max(gidStep, len(p.shown.Load().GIDs)))
	for _, e := range dev.GIDs() {
		if e.State != gidtable.StateValid || e.Index >= maxGIDs {
			continue
		}
		for e.Index >= len(d.GIDs) {
			d.GIDs = append(d.GIDs, make([]GID, gidStep)...)
		}
		d.GIDs[e.Index] = GID{e.GID.As16(), e.Interface.Name}
	}
	return d
}

// publish tells the supervisor how the devices are now.
func (s *session) publish() {
	s.publishing.Lock()
	defer s.publishing.Unlock()
	devices := make([]Device, len(s.ports))
	for i, p := range s.ports {
		devices[i] = p.describe()
	}
	s.notify(Notice{Kind: DevicesChanged, Devices: devices})
	for i, p := range s.ports {
		p.shown.Store(&devices[i])
		p.publishCounters()
	}
}

func (p *port) watch() {
	for {
		stop := make(chan struct{})
		p.s.work.Go(func() { p.followCounters(stop) })
		p.forwardEvents()
		close(stop)
		_ = p.events.Close()
		if p.s.ctx.Err() != nil {
			return
		}
		p.removed.Store(true)
		p.dispatch(rxe.Event{Type: rxe.EventDeviceFatal})
		if !p.awaitReplacement() {
			return
		}
	}
}

// forwardEvents returns when the device or the session is closed.
func (p *port) forwardEvents() {
	for {
		e, err := p.events.Get(p.s.ctx)
		if err != nil {
			return
		}
		p.dispatch(e)
	}
}

func (p *port) dispatch(e rxe.Event) {
	if e.QP == nil && e.CQ == nil && e.SRQ == nil {
		if e.Type == rxe.EventPortError {
			p.downed.Add(1)
		}
		p.s.publish()
	}
	for _, c := range p.s.contexts() {
		if c.dev == p.dev.Load() {
			c.raise(e)
		}
	}
}

// awaitReplacement waits for the host to make the device anew, as it does when
// the interface returns. Contexts that are opened from then on get the new one.
func (p *port) awaitReplacement() bool {
	tick := time.Tick(replacementCheck)
	old := p.dev.Load()
	for {
		select {
		case <-p.s.ctx.Done():
			return false
		case <-tick:
		}
		all := p.s.server.manager.Devices()
		if i := slices.IndexFunc(all, func(d *rxe.Device) bool { return d != old && d.Name() == old.Name() }); i >= 0 {
			p.events = all[i].NewEventQueue()
			p.dev.Store(all[i])
			p.index.Add(uint32(len(p.s.ports)))
			p.removed.Store(false)
			for _, count := range []*atomic.Uint64{&p.downed, &p.sends, &p.receives} {
				count.Store(0)
			}
			p.s.publish()
			return true
		}
	}
}
