package rxetest

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/host"
	"github.com/gorxe/gorxe/internal/hostnames"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// incarnation is a host from a start until it crashes or closes.
type incarnation struct {
	*host.Host
	devices []*host.Device // one for each interface
	ctx     context.Context
	cancel  context.CancelFunc

	open     openObjects
	server   *uverbs.Server
	programs []*Program // guarded by the network's mu
	// hasPrograms says that a leak comes from a program's exit, not from the host's end.
	hasPrograms atomic.Bool
}

// startLocked begins an incarnation, with a new interface if the host has none.
func (h *Host) startLocked() error {
	n := h.net
	in, err := h.assemble()
	if err != nil {
		return err
	}
	in.server = uverbs.NewServer(in.CM)
	checker := n.checker.NewRecorder()
	in.Watch(in.server.NameCallers(trace.RecorderFunc(func(e trace.Event) {
		if e.Name == trace.ObjectLeak && in.hasPrograms.Load() {
			n.excused.Store(leak{e.Time, e.Object}, nil)
		}
		in.open.record(&e)
		if checker.Record(e); worthKeeping(&e) {
			n.timeline.Event(h.name, e)
		}
	})))
	in.ctx, in.cancel = context.WithCancel(n.ctx)
	h.life.Begin(in)
	for _, r := range n.rules {
		err = errors.Join(err, r.installLocked(h))
	}
	return err
}

// assemble makes the manager and the devices.
func (h *Host) assemble() (in *incarnation, err error) {
	in, cfg := new(incarnation), h.configure()
	var port *fabric.Port // that is being plugged
	if plan := h.net.plan; plan != nil {
		cfg.Intercept = func(faults *fault.Link) link.Link {
			return plan.Intercept(explore.Sender{Name: h.name, Port: port, Before: h.beforeFault})(faults)
		}
	}
	for _, p := range h.machine.Ports {
		cfg.Tap = h.net.timeline.Tap(h.name, p.MAC) // the timeline learns each MAC, and the taps are alike
	}
	if in.Host, err = host.New(cfg); err != nil {
		return nil, err
	}
	for _, i := range h.interfaces {
		var dev *host.Device
		port = i.port
		l, err := port.Open(cfg.Device.Link)
		if err == nil {
			dev, err = in.Plug(interfaceName(cfg.Device.Name, i.index), l, func(*host.Device) {})
		}
		if err != nil {
			return nil, errors.Join(err, in.Close())
		}
		in.devices = append(in.devices, dev)
	}
	return in, nil
}

func (h *Host) configure() host.Config {
	cfg := host.Config{Device: rxe.Config{Name: h.name, NoProbes: true, Strict: h.net.strictDevices}}
	cfg.CM.Resolver = hostnames.Resolver{Find: h.net.addressesOf, Remedy: "use a name that Network.AddHost was given"}
	for _, o := range h.opts {
		if o.device != nil {
			o.device(&cfg.Device)
		}
		if o.cm != nil {
			o.cm(&cfg.CM)
		}
	}
	// Hosts might share the test's own tracer, and the checker must tell them apart.
	tests := cfg.Device.Tracer
	if cfg.Device.Tracer = new(trace.Tracer); tests != nil {
		cfg.Device.Tracer.Attach(trace.RecorderFunc(tests.Emit))
	}
	return cfg
}

// beforeFault is called on the packet path, where the network's mu must not be taken.
func (h *Host) beforeFault(s explore.Step, to roce.MAC) {
	n := h.net
	n.note(h, timeline.KindFault, s.String())
	if s.Fault != explore.Crash {
		if s.Fault.IsOutage() {
			n.disrupted.Store(true)
		}
	} else if peer, ok := n.byMAC.Load(to); ok {
		n.disrupted.Store(true)
		if end := peer.(*Host).life.CutOff(); end != nil {
			go n.change(peer.(*Host), "crash", end)
		}
	}
}

// End implements [host.Incarnation]. The interfaces stay as they are.
func (in *incarnation) End(bool) error {
	in.cancel()
	in.killProgramsLocked()
	return in.Close()
}

func (in *incarnation) killProgramsLocked() {
	for _, p := range in.programs {
		p.kill()
	}
	in.hasPrograms.Store(false)
}
