package daemon

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

// reopenInterval is how often a lost interface is looked for.
const reopenInterval = 250 * time.Millisecond

// ErrNotOwned means that the daemon does not have the interface that a call needs.
var ErrNotOwned = errors.New("not an interface of this daemon")

// slot is the place of one device, such as rxe0, which outlives the device.
type slot struct {
	name  string
	iface string // empty for a link that was handed in

	mu     sync.Mutex
	stack  stack
	taps   map[*link.Tap]func() // to what detaches each from stack
	closed bool
}

// stack is a device and the wrappers under it. They still answer questions
// after the interface is gone.
type stack struct {
	dev     *rxe.Device
	capture *link.Capture
	faults  *fault.Link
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
	return st.dev.Port().Interface.Name
}

// attach taps the slot's device and its successors.
func (s *slot) attach(tap link.Tap) (detach func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.taps[&tap] = s.stack.capture.Attach(tap)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.taps[&tap]()
		delete(s.taps, &tap)
	}
}

// replace makes st the slot's device, unless the slot is closed.
func (s *slot) replace(st stack) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return false
	}
	s.stack = st
	for tap, detach := range s.taps {
		detach()
		s.taps[tap] = st.capture.Attach(*tap)
	}
	return true
}

func (s *slot) close() error {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	return s.current().dev.Close()
}

func (d *Daemon) addSlot(iface string, l link.Link) error {
	s := &slot{name: fmt.Sprint("rxe", len(d.slots)), iface: iface, taps: map[*link.Tap]func(){}}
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
	st := stack{faults: fault.Wrap(l)}
	st.capture = link.NewCapture(st.faults)
	cfg := d.cfg.Device
	cfg.Name = s.name
	var err error
	if st.dev, err = rxe.New(st.capture, cfg); err != nil {
		return nil, err
	}
	events := st.dev.NewEventQueue()
	if err = d.manager.AddDevice(st.dev); err == nil && !s.replace(st) {
		err = errStopping
	}
	if err != nil {
		_ = st.dev.Close()
		return nil, err
	}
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
	for pause(d.ctx, reopenInterval) {
		_ = old.dev.Close() // Its users have had a moment to take their last completions.
		if removedByRule(old.faults) {
			continue
		}
		l, err := link.Open(s.iface, d.cfg.Device.Link)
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

// removedByRule reports whether a fault rule that is still there removed the device.
func removedByRule(l *fault.Link) bool {
	return slices.ContainsFunc(l.List(), func(s fault.Status) bool { return s.Rule.Action == fault.RemoveDevice && s.Hits > 0 })
}

// pick returns the slot of the device or interface with that name, or else that
// has the route to host, or else all of them.
func (d *Daemon) pick(name string, host netip.Addr) ([]*slot, error) {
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
	return nil, fmt.Errorf("%s is %w, which has %s", name, ErrNotOwned, strings.Join(have, ", "))
}

// serves reports whether the interface is the slot's own or stacked on it.
func (s *slot) serves(iface string) bool {
	for _, e := range s.current().dev.GIDs() {
		if e.Interface.Name == iface {
			return true
		}
	}
	return iface == s.iface || iface == s.netdev()
}
