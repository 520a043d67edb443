package rxetest

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// life is a host from a start until it crashes or closes. It is itself one of the
// links between the device and the port:
//
//	device, capture for the history, life, fault rules, the port's link
type life struct {
	link.Link
	host   *Host
	port   port
	faults *fault.Link
	dev    *rxe.Device
	mgr    *cm.Manager
	ctx    context.Context
	cancel context.CancelFunc

	server   *uverbs.Server
	programs []*Program // guarded by the network's mu
	// hasPrograms says that a leak comes from a program's exit, not from the host's end.
	hasPrograms atomic.Bool

	dead atomic.Bool
	// sending keeps a packet's number and its fate together, under Explore.
	sending sync.Mutex
}

var _ link.Wrapper = (*life)(nil)

// startLocked begins a life, with a new interface if the host has none.
func (h *Host) startLocked() error {
	n := h.net
	if h.port == nil {
		if err := h.plugLocked(); err != nil {
			return err
		}
	}
	cfg, cmCfg := h.configure()
	base, err := h.port.open(cfg.Link)
	if err != nil {
		return err
	}
	l := &life{host: h, port: h.port, faults: fault.Wrap(base)}
	l.Link = l.faults
	capture := link.NewCapture(l)
	capture.Attach(func(r link.Record) {
		if !l.dead.Load() {
			n.history.packet(h, n.hostAt(r.Packet.Header.DstMAC), r)
		}
	})
	cfg.Tracer = tracerFor(cfg.Tracer)
	if l.dev, err = rxe.New(capture, cfg); err != nil {
		return err
	}
	if l.mgr, err = cm.New(cmCfg, l.dev); err != nil {
		return errors.Join(err, l.dev.Close())
	}
	l.server = uverbs.NewServer(l.mgr)
	l.watch(cfg.Tracer)
	l.ctx, l.cancel = context.WithCancel(n.ctx)
	h.life.Store(l)
	for _, r := range n.rules {
		err = errors.Join(err, r.installLocked(h))
	}
	return err
}

func (h *Host) plugLocked() (err error) {
	if h.port, err = h.net.fabric.plug(h.name, h.mac()); err != nil {
		return err
	}
	if err = errors.Join(h.port.setMTU(h.mtu), h.raiseLocked(h.port)); err != nil || h.net.sides == 0 {
		return err
	}
	return h.net.isolateLocked(h.side)
}

func (h *Host) configure() (rxe.Config, cm.Config) {
	device, manager := rxe.Config{Name: h.name, NoProbes: true}, cm.Config{}
	for _, o := range h.opts {
		if o.device != nil {
			o.device(&device)
		}
		if o.cm != nil {
			o.cm(&manager)
		}
	}
	return device, manager
}

// tracerFor returns a tracer for a device. It is never the test's own, which hosts
// might share, since the checker and the history must tell the hosts apart.
func tracerFor(tests *trace.Tracer) *trace.Tracer {
	tracer := new(trace.Tracer)
	if tests != nil {
		tracer.Attach(trace.RecorderFunc(tests.Emit))
	}
	return tracer
}

func (l *life) watch(tracer *trace.Tracer) {
	n := l.host.net
	checker := n.checker.NewRecorder()
	tracer.Attach(l.server.NameCallers(trace.RecorderFunc(func(e trace.Event) {
		if l.dead.Load() {
			return
		}
		if e.Name == trace.ObjectLeak && l.hasPrograms.Load() {
			n.excused.Store(leak{e.Time, e.Object}, nil)
		}
		checker.Record(e)
		n.history.event(l.host, &e)
	})))
}

// silence is the part of a crash that the packet path can do: from now on, nothing
// that the host does is heard or held against it.
func (l *life) silence() {
	l.dead.Store(true)
	l.host.net.disrupted.Store(true)
}

func (l *life) crashLocked() error {
	l.silence()
	return l.endLocked()
}

// endLocked may be called twice.
func (l *life) endLocked() error {
	l.cancel()
	for _, p := range l.programs {
		p.kill()
	}
	l.hasPrograms.Store(false)
	return errors.Join(l.mgr.Close(), l.dev.Close())
}

// Unwrap implements [link.Wrapper].
func (l *life) Unwrap() link.Link { return l.Link }

// Send implements [link.Link].
func (l *life) Send(packets []link.Packet) (int, error) {
	switch plan := l.host.net.plan; {
	case l.dead.Load():
		return len(packets), nil
	case plan != nil:
		return plan.send(l, packets)
	}
	return l.Link.Send(packets)
}

// Receive implements [link.Link].
func (l *life) Receive() []link.Packet {
	if packets := l.Link.Receive(); !l.dead.Load() {
		return packets
	}
	return nil
}
