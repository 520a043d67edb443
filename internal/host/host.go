// Package host assembles an RDMA host: a connection manager, and under it a stack
// for each link.
//
//	device → gate → capture → faults → link
//
// A Host is one incarnation of a machine. A restart is a new Host on new links.
package host

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Config describes a host. The zero value is a plain one.
type Config struct {
	CM cm.Config
	// Device is that of every device. Without a Name, they are rxe0, rxe1 and so on.
	Device rxe.Config
	// Tap, if set, sees every device's packets until the host crashes.
	Tap link.Tap
	// Intercept, if set, returns a link to put between the capture and the faults.
	Intercept func(*fault.Link) link.Link
}

// Host is safe for concurrent use.
type Host struct {
	CM *cm.Manager

	cfg     Config
	crashed atomic.Bool

	mu      sync.Mutex
	devices []*Device
}

// Device is a device and the links under it, which still answer questions after it has closed.
type Device struct {
	*rxe.Device
	Capture *link.Capture
	Faults  *fault.Link
}

// Start returns a host with one device, on a link that it owns even if it fails.
func Start(l link.Link, cfg Config) (*Host, error) {
	h, err := New(cfg)
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	if _, err := h.Plug(0, l); err != nil {
		return nil, errors.Join(err, h.Close())
	}
	return h, nil
}

// New returns a host without devices.
func New(cfg Config) (*Host, error) {
	manager, err := cm.New(cfg.CM)
	return &Host{CM: manager, cfg: cfg}, err
}

// Plug makes device number i on a link, which it owns even if it fails. i is the
// next free number, or that of a device that has been closed.
func (h *Host) Plug(i int, l link.Link) (d *Device, err error) {
	d = &Device{Faults: fault.Wrap(l)}
	if l = d.Faults; h.cfg.Intercept != nil {
		l = h.cfg.Intercept(d.Faults)
	}
	if d.Capture = link.NewCapture(l); h.cfg.Tap != nil {
		d.Capture.Attach(func(r link.Record) {
			if !h.Crashed() {
				h.cfg.Tap(r)
			}
		})
	}
	cfg := h.cfg.Device
	cfg.Name = cmp.Or(cfg.Name, fmt.Sprint("rxe", i))
	if d.Device, err = rxe.New(gate{d.Capture, h}, cfg); err != nil {
		return nil, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.CM.AddDevice(d.Device); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	if i == len(h.devices) {
		h.devices = append(h.devices, nil)
	}
	h.devices[i] = d
	return d, nil
}

// Device returns the latest device with that number.
func (h *Host) Device(i int) *Device {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.devices[i]
}

// Watch gives r the events of the tracer in the configuration, until the host crashes.
func (h *Host) Watch(r trace.Recorder) (stop func()) {
	return h.cfg.Device.Tracer.Attach(trace.RecorderFunc(func(e trace.Event) {
		if !h.Crashed() {
			r.Record(e)
		}
	}))
}

// Crash cuts the host off, so that the Close that must follow tells no peer and
// reports no leak. It takes no lock, and may be called from a packet path.
func (h *Host) Crash() { h.crashed.Store(true) }

// Crashed reports whether Crash has been called.
func (h *Host) Crashed() bool { return h.crashed.Load() }

// Close disconnects the peers and closes the devices. It may be called twice.
func (h *Host) Close() error {
	err := h.CM.Close() // from here on, Plug fails
	h.mu.Lock()
	devices := slices.Clone(h.devices)
	h.mu.Unlock()
	for _, d := range devices {
		err = errors.Join(err, d.Close())
	}
	return err
}

// gate loses every packet of a host that has crashed.
type gate struct {
	link.Link
	host *Host
}

func (g gate) Unwrap() link.Link { return g.Link }

func (g gate) Send(packets []link.Packet) (int, error) {
	if g.host.Crashed() {
		return len(packets), nil
	}
	return g.Link.Send(packets)
}

func (g gate) Receive() []link.Packet {
	if packets := g.Link.Receive(); !g.host.Crashed() {
		return packets
	}
	return nil
}
