// Package host assembles an RDMA host: a connection manager, and under it a stack
// for each link.
//
//	device → switch → gate → capture → faults → link
//
// A Host is one incarnation of a machine. A restart is a new Host on new links.
package host

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/inject"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/vswitch"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Config describes a host. The zero value is a plain one.
type Config struct {
	CM     cm.Config
	Device rxe.Config // of every device
	// Users, if set, gives each device a switch for other programs, unless it is on one.
	Users *vswitch.Users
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
	devices sync.Map // the latest *Device of each name
}

// Device is a device and the links under it, which still answer questions after it has closed.
type Device struct {
	*rxe.Device
	Switch  *vswitch.Switch // may be nil
	Capture *link.Capture
	Faults  *fault.Link

	intercepted []string // the calls that Config.Intercept's link watches
}

// Start returns a host with one device, on a link that it owns even if it fails.
func Start(l link.Link, cfg Config) (*Host, *Device, error) {
	h, err := New(cfg)
	if err != nil {
		return nil, nil, errors.Join(err, l.Close())
	}
	d, err := h.Plug(cfg.Device.Name, l, func(*Device) {})
	if err != nil {
		return nil, nil, errors.Join(err, h.Close())
	}
	return h, d, nil
}

// New returns a host without devices.
func New(cfg Config) (*Host, error) {
	manager, err := cm.New(cfg.CM)
	if err != nil {
		return nil, err
	}
	return &Host{CM: manager, cfg: cfg}, nil
}

// Plug makes a device on a link, which it owns even if it fails, and calls prepare before
// the manager gets the device. An earlier device of that name must have been closed.
func (h *Host) Plug(name string, l link.Link, prepare func(*Device)) (d *Device, err error) {
	port, shared := l.(*attach.Port)
	d = &Device{Faults: fault.Wrap(l)}
	rules := callRules{private.Of(d.Faults).Serve(engines{h, d})}
	if shared {
		rules[1] = port
	}
	if l = d.Faults; h.cfg.Intercept != nil {
		l = h.cfg.Intercept(d.Faults)
	}
	if in, ok := l.(inject.Interceptor); ok {
		rules[2], d.intercepted = in, in.Calls()
	}
	if d.Capture = link.NewCapture(l); h.cfg.Tap != nil {
		d.Capture.Attach(func(r link.Record) {
			if !h.Crashed() {
				h.cfg.Tap(r)
			}
		})
	}
	if l = (gate{d.Capture, rules, h}); h.cfg.Users != nil && !shared {
		d.Switch = vswitch.New(l, h.cfg.Users)
		l = d.Switch
	}
	cfg := h.cfg.Device
	cfg.Name = name
	if d.Device, err = rxe.New(l, cfg); err != nil {
		return nil, err
	}
	if len(d.intercepted) > 0 {
		engines{h, d}.WatchCalls(context.Background(), nil)
	}
	prepare(d)
	h.devices.Store(name, d) // first, so that Close either finds it or makes AddDevice fail
	if err := h.CM.AddDevice(d.Device); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// Watch gives r the events of the tracer in the configuration, until the host crashes.
func (h *Host) Watch(r trace.Recorder) {
	h.cfg.Device.Tracer.Attach(trace.RecorderFunc(func(e trace.Event) {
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

// Close disconnects the peers and closes the devices, all at once, since the kernel takes
// tens of milliseconds for each packet socket. It may be called twice, and on nil.
func (h *Host) Close() error {
	if h == nil {
		return nil
	}
	for _, dev := range h.CM.Devices() {
		private.Of(dev).StopLingering()
	}
	err, closed, n := h.CM.Close(), make(chan error), 0
	for _, d := range h.devices.Range {
		go func() { closed <- d.(*Device).Close() }()
		n++
	}
	for range n {
		err = errors.Join(err, <-closed)
	}
	return err
}

// gate loses every packet of a host that has crashed. The layers above also find
// the rules for calls in it.
type gate struct {
	link.RunCarrier
	inject.Calls
	host *Host
}

func (g gate) Unwrap() link.Link { return g.RunCarrier }
func (g gate) Self() link.Link   { return g }

func (g gate) Send(packets []link.Packet) (int, error) {
	if g.host.Crashed() {
		return link.Count(packets), nil
	}
	return g.RunCarrier.Send(packets)
}

func (g gate) Receive() []link.Packet     { return g.pass(g.RunCarrier.Receive()) }
func (g gate) ReceiveRuns() []link.Packet { return g.pass(g.RunCarrier.ReceiveRuns()) }

func (g gate) pass(received []link.Packet) []link.Packet {
	if g.host.Crashed() {
		return nil
	}
	return received
}
