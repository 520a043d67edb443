package daemon

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/host"
	"github.com/gorxe/gorxe/internal/vswitch"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

// reopenInterval is how often a lost interface is looked for.
const reopenInterval = 250 * time.Millisecond

// slot is the place of one device, such as rxe0, which outlives the device.
type slot struct {
	name   string
	iface  string // empty for a link that was handed in
	shared bool   // the interface is another daemon's

	mu    sync.Mutex
	stack stack
	taps  map[*link.Tap]func() // to what detaches each from stack
	// past is what the clients of earlier devices counted.
	past vswitch.Counters
}

// stack is a device and the links under it, and whether its interface is gone.
type stack struct {
	*host.Device
	removed bool
}

func (s *slot) current() stack {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stack
}

// netdev returns the present name of the interface, or the one that is awaited.
func (s *slot) netdev() string {
	st := s.current()
	if st.removed && s.iface != "" {
		return s.iface
	}
	return st.Port().Interface.Name
}

// attach taps the slot's device and its successors.
func (s *slot) attach(tap link.Tap) (detach func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.taps[&tap] = s.stack.Capture.AttachWithRefused(tap)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.taps[&tap]()
		delete(s.taps, &tap)
	}
}

// replace makes st the slot's device.
func (s *slot) replace(st stack) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if old := s.stack; old.Device != nil && old.Switch != nil {
		s.past = vswitch.Counters{CM: old.Switch.Counters(s.past).CM}
	}
	s.stack = st
	for tap, detach := range s.taps {
		detach()
		s.taps[tap] = st.Capture.AttachWithRefused(*tap)
	}
}

func (d *Daemon) addSlot(iface string, l link.Link) error {
	s := &slot{iface: iface, taps: map[*link.Tap]func(){}}
	if port, ok := l.(*attach.Port); ok {
		s.name, s.shared = port.Identity().Name, true
		for _, other := range d.slots {
			if other.shared && other.current().GUID() == port.Identity().GUID && other.name == s.name {
				return errors.Join(fmt.Errorf("%s and %s are one device, %s; name it once", other.iface, iface, s.name), l.Close())
			}
		}
	}
	for i := 0; s.name == "" || slices.ContainsFunc(d.slots, func(other *slot) bool { return other.name == s.name }); i++ {
		s.name = fmt.Sprint("rxe", i)
	}
	events, err := d.plug(s, l)
	if err != nil {
		return err
	}
	d.slots = append(d.slots, s)
	d.workers.Go(func() {
		for events != nil && d.awaitRemoval(s, events) && iface != "" {
			events = d.reopen(s)
		}
	})
	return nil
}

// plug puts a device on l into s, and returns its events.
func (d *Daemon) plug(s *slot, l link.Link) (*rxe.EventQueue, error) {
	var events *rxe.EventQueue
	dev, err := d.host.Plug(s.name, l, func(dev *host.Device) {
		events = dev.NewEventQueue()
		d.clientTraces.follow(dev.Switch)
		d.cfg.Recording.tap(dev)
	})
	if err != nil {
		return nil, err
	}
	s.replace(stack{Device: dev})
	status := s.status()
	attrs := []any{"device", s.name, "interface", status.Netdev, "state", status.State, "addresses", status.Addresses}
	if status.Problem != "" {
		d.log.Warn("device open", append(attrs, "problem", status.Problem)...)
	} else {
		d.log.Info("device open", attrs...)
	}
	return events, nil
}

// awaitRemoval reports true when the device has lost its interface, and false
// when the daemon stops.
func (d *Daemon) awaitRemoval(s *slot, events *rxe.EventQueue) bool {
	defer events.Close()
	for {
		e, err := events.Get(d.ctx)
		if err != nil {
			return false
		}
		if e.Type == rxe.EventDeviceFatal {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.stack.removed = true
			return true
		}
	}
}

// reopen waits for the slot's interface to come back. It returns the new
// device's events, or nil when the daemon stops.
func (d *Daemon) reopen(s *slot) *rxe.EventQueue {
	old, said := s.current(), ""
	for chans.Sleep(d.ctx, reopenInterval) == nil {
		_ = old.Close() // Its users have had a moment to take their last completions.
		if removedByRule(old.Faults) {
			continue
		}
		l, err := d.openAgain(s)
		if err == nil {
			var events *rxe.EventQueue
			if events, err = d.plug(s, l); err == nil {
				return events
			}
		}
		if err.Error() != said {
			said = err.Error()
			d.log.Warn("waiting for the interface", "device", s.name, "interface", s.iface, "error", err)
		}
	}
	return nil
}

// openAgain takes the same way as before, so that a client does not take the interface
// from a daemon that is restarting.
func (d *Daemon) openAgain(s *slot) (link.Link, error) {
	if s.shared {
		return attach.Dial(d.ctx, Target{Socket: d.cfg.SharedSocket, Interface: s.iface})
	}
	return d.openOwn(s.iface)
}

// removedByRule reports whether a fault rule that is still there removed the device.
func removedByRule(l *fault.Link) bool {
	return slices.ContainsFunc(l.List(), func(s fault.Status) bool { return s.Rule.Action == fault.RemoveDevice && s.Hits > 0 })
}

// pick returns the slot of the device or interface with that name, or else that
// has the route to host, or else all of them.
func (d *Daemon) pick(name string, host netip.Addr) ([]*slot, error) {
	if name == "" && host.IsValid() && d.cfg.Open != nil { // this namespace's routes say nothing of them
		i := max(slices.IndexFunc(d.slots, func(s *slot) bool { return s.current().Port().Active }), 0)
		return d.slots[i : i+1], nil
	}
	if name == "" && host.IsValid() && len(d.cfg.Links) == 0 {
		var err error
		if name, err = link.InterfaceFor(host, d.cfg.Device.Link); err != nil {
			return nil, err
		}
	}
	if name == "" {
		return d.slots, nil
	}
	var have []string
	for _, s := range d.slots {
		if s.name == name || s.serves(name) {
			return []*slot{s}, nil
		}
		have = append(have, fmt.Sprintf("%s (%s)", s.netdev(), s.name))
	}
	return nil, fmt.Errorf("%s is %w, which has %s", name, ctlsock.ErrNotOwned, strings.Join(have, ", "))
}

// serves reports whether the interface is the slot's own or stacked on it.
func (s *slot) serves(iface string) bool {
	for _, e := range s.current().GIDs() {
		if e.Interface.Name == iface {
			return true
		}
	}
	return iface == s.iface || iface == s.netdev()
}
