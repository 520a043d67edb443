package cm

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/cm/internal/ibcm"
	"github.com/gorxe/gorxe/cm/internal/timer"
	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/ifstate"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/trace"
)

// timersPerRound keeps a burst of timeouts from holding the manager's lock for long.
const timersPerRound = 64

// The last messages of a removed device or a closed queue are never repeated, so they
// leave at a pace that a peer can read, unless that would take longer than maxTeardown.
const (
	teardownGap = 40 * time.Microsecond
	maxTeardown = time.Second
	// teardownBurst is how many a queue sends between two pauses.
	teardownBurst = 128
)

// teardownPace returns the time for each of n teardown messages.
func teardownPace(n int) time.Duration { return min(teardownGap, maxTeardown/time.Duration(n)) }

// device drives the MAD layer and the InfiniBand CM of one rxe device.
type device struct {
	*rxe.Device
	m      *Manager
	events *rxe.EventQueue
	alarm  chans.Alarm
	rang   chan struct{} // has a token once the alarm has rung
	freed  chan struct{} // closed, under m.mu, once QP1 is given up

	stopped stoppedConns
	member  attach.Member // nil unless the interface is shared through a daemon
	stale   chan uint32   // connections that another engine has found stale

	// Guarded by m.mu.
	agent    *gsi.Agent
	engine   *ibcm.Engine
	timers   timer.Set
	armedFor time.Time
	mac      roce.MAC
	removed  bool
}

func newDevice(m *Manager, dev *rxe.Device) (*device, error) {
	d := &device{Device: dev, m: m, events: dev.NewEventQueue(), mac: dev.Port().Interface.MAC, freed: make(chan struct{})}
	d.stopped.ready = make(chan struct{}, 1)
	var err error
	if d.agent, err = gsi.Open(dev, &d.timers); err != nil {
		_ = d.events.Close()
		return nil, err
	}
	cfg := ibcm.Config{
		GUID: dev.GUID(), Device: dev.Name(), Tracer: dev.Tracer(),
		Wire: d.agent, Timers: &d.timers, Request: d.request,
	}
	d.share(&cfg)
	d.engine = ibcm.New(cfg)
	d.rang = make(chan struct{}, 1)
	d.alarm.Ring = func() { chans.Signal(d.rang) }
	return d, nil
}

// run is the device's one goroutine.
func (d *device) run() {
	for alive := true; alive; {
		rang, stale := false, uint32(0)
		select {
		case <-d.agent.Ready():
		case <-d.events.Ready():
		case <-d.stopped.ready:
		case stale = <-d.stale:
		case <-d.rang:
			rang = true
		}
		d.m.mu.Lock()
		if rang {
			d.armedFor = time.Time{}
		}
		if stale != 0 && !d.removed {
			d.engine.EndStale(stale)
		}
		alive = d.serve()
		d.m.unlock()
	}
	d.sendTeardowns()
}

// sendTeardowns sends what remove has left waiting for room in QP1's send queue.
func (d *device) sendTeardowns() {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	waiting := d.agent.Waiting()
	if waiting == 0 {
		return
	}
	gap := teardownPace(waiting)
	for sent, more := 0, true; more; sent, more = d.agent.Flush() {
		d.m.mu.Unlock()
		time.Sleep(time.Duration(sent) * gap)
		d.m.mu.Lock()
	}
	d.free()
}

func (d *device) free() {
	_ = d.agent.Close() // nothing else uses its objects
	d.m.leaving = slices.DeleteFunc(d.m.leaving, func(other *device) bool { return other == d })
	d.m.counters.add(d.agent.Counters())
	close(d.freed)
}

// serve does a round of work, and reports whether the device is still there.
// Messages come before timers, since an answer may make a timer moot.
func (d *device) serve() bool {
	for !d.removed {
		e, ok, err := d.events.Poll()
		switch {
		case err != nil || ok && e.Type == rxe.EventDeviceFatal:
			d.remove()
		case ok && e.Type == rxe.EventGIDChange:
			d.checkMAC()
		case !ok:
			d.agent.Poll(d.engine.Receive)
			for _, c := range d.stopped.take() {
				c.checkQP()
			}
			for i, now := 0, time.Now(); i < timersPerRound && d.timers.Fire(now); i++ {
			}
			return true
		}
	}
	return false
}

// arm sets the OS timer to the next deadline.
func (d *device) arm() {
	next := d.timers.Next()
	switch {
	case next.Equal(d.armedFor):
	case next.IsZero():
		d.alarm.Stop()
	default:
		d.alarm.Set(time.Until(next))
	}
	d.armedFor = next
}

func (d *device) checkMAC() {
	if mac := d.Port().Interface.MAC; mac != d.mac {
		d.mac = mac
		for _, id := range d.m.allIDs() {
			if id.dev == d && !id.has(EventAddrChange) {
				id.deliver(Event{Type: EventAddrChange})
			}
		}
	}
}

// remove ends all that the manager does on the device, and so its goroutine.
func (d *device) remove() {
	m := d.m
	d.removed = true
	m.devices = slices.DeleteFunc(m.devices, func(other *device) bool { return other == d })
	if len(m.devices) > 0 {
		m.tracer = m.devices[0].Tracer()
	}
	d.Tracer().Emit(trace.Event{Name: trace.CMRemoveOne, Device: d.Name()})
	removal := Event{Type: EventDeviceRemoval, Err: d.removedError()}
	for _, id := range m.allIDs() {
		switch {
		case id.state == idClosed:
		case id.dev == d && id.listener != nil:
			id.destroy() // nobody has seen it
		case id.dev == d:
			id.failQP(removal.Err)
			id.detach((*ibcm.Conn).Destroy)
			id.state = idRemoved
			id.deliver(removal)
		case id.dev == nil && id.state == idListening && len(m.devices) == 0 && !id.has(EventDeviceRemoval):
			id.deliver(removal)
		}
	}
	d.unshare()
	if m.leaving = append(m.leaving, d); d.agent.Waiting() == 0 {
		d.free()
	}
	d.alarm.Stop()
	_ = d.events.Close()
}

func (d *device) removedError() error {
	return fmt.Errorf("%w: %s was removed", ErrNoDevice, d.Name())
}

// hold returns a reference to the GID of an address, or nil if the device lacks it.
func (d *device) hold(addr netip.Addr) *gidtable.Ref {
	index, err := d.FindGID(addr)
	if err != nil {
		return nil
	}
	source, _ := d.HoldGID(index)
	return source
}

func (d *device) owns(addr netip.Addr) bool {
	_, err := d.FindGID(addr)
	return err == nil
}

// trouble says what is wrong with the device's interface, if anything is.
func (d *device) trouble() string {
	cause, _ := ifstate.Trouble(d.Port().Interface, false)
	return cause
}
