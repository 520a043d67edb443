package lab

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/internal/fabric"
	rdmahost "github.com/gorxe/gorxe/internal/host"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// The states of a host.
const (
	Running = "running"
	Crashed = "crashed"
)

// Host describes a host of a running lab.
type Host struct {
	Name string `json:"host"`
	// Address is the first of Addresses, which has one for each interface.
	Address   netip.Addr   `json:"address"`
	Addresses []netip.Addr `json:"addresses"`
	State     string       `json:"state"`
	// Socket is the control socket of its daemon.
	Socket string `json:"socket"`
	// Namespace is the path of its network namespace, on veth.
	Namespace string `json:"namespace,omitzero"`
}

// host is a machine with a daemon on its interfaces.
type host struct {
	*fabric.Machine
	lab  *Lab
	life rdmahost.Lifecycle[*incarnation] // under the lab's mu
	// past has the packets of earlier incarnations, and is guarded by the lab's mu.
	past packets
}

// incarnation is a host from a start until it crashes or the lab ends.
type incarnation struct {
	*daemon.Daemon
	host    *host
	outages *outages
}

// Hosts describes the hosts.
func (l *Lab) Hosts() []Host {
	all := make([]Host, len(l.hosts))
	for i, h := range l.hosts {
		all[i] = h.describe()
	}
	return all
}

func (h *host) describe() Host {
	d := Host{Name: h.Name, State: Crashed, Socket: h.socket()}
	for _, p := range h.Ports {
		d.Addresses = append(d.Addresses, p.Addr)
	}
	if h.life.Running() != nil {
		d.State = Running
	}
	if len(h.Ports) > 0 {
		if d.Address = h.Ports[0].Addr; d.State == Running {
			d.Namespace = h.Ports[0].Namespace()
		}
	}
	return d
}

func (h *host) socket() string { return filepath.Join(h.lab.dir, h.Name+".sock") }

// crashedError is what the host's commands get once it has crashed.
func (h *host) crashedError() error {
	if h.lab.onWire() {
		return errors.New("a fault has crashed the local end, inside gorxe")
	}
	return crashedError(h.Name)
}

func crashedError(host string) error {
	return fmt.Errorf("%s has crashed; start it again with `gorxe restart --host %[1]s`", host)
}

func (h *host) start() (err error) {
	l, in := h.lab, &incarnation{host: h, outages: newOutages(h)}
	var opened atomic.Pointer[fabric.Port] // the daemon intercepts each link right after it has opened it
	tracer := new(trace.Tracer)
	cfg := daemon.Config{
		Device: rxe.Config{Quirks: l.cfg.Quirks, NoProbes: true, Strict: l.cfg.Check.Strict, Tracer: tracer}, Socket: h.socket(), Version: l.cfg.Version,
		Handlers:  slices.Concat(l.cfg.Handlers, in.outages.handlers()),
		Recording: daemon.Recording{Timeline: l.cfg.Timeline, Host: h.Name, Rules: &l.rules},
		Follow:    func(o attach.Owner) func(trace.Event, uint64) { return l.follow(h, o) },
		Open: func(iface string) (link.Link, error) {
			port := h.Ports[slices.IndexFunc(h.Ports, func(p *fabric.Port) bool { return p.Name == iface })]
			if h.life.Running() == in && !port.Plugged() {
				return nil, fmt.Errorf("%s was removed, and comes back with a restart", iface)
			}
			opened.Store(port)
			return port.Open(link.Config{})
		},
		Intercept: func(faults *fault.Link) link.Link {
			port := opened.Load()
			if in.outages.watch(port, faults); l.cfg.Plan == nil {
				return faults
			}
			return l.cfg.Plan.Intercept(explore.Sender{Name: h.Name, Port: port, Before: h.beforeFault})(faults)
		},
	}
	for _, p := range h.Ports {
		cfg.Interfaces = append(cfg.Interfaces, p.Name)
	}
	if l.pcap != nil {
		cfg.Tap = l.capture
	}
	if l.onWire() {
		in.Daemon, err = h.startOnWire(cfg)
	} else {
		cfg.Within = h.Ports[0].Within
		in.Daemon, err = daemon.Start(cfg)
	}
	if err != nil {
		return fmt.Errorf("host %s: %w", h.Name, err)
	}
	if t := l.cfg.Timeline; t != nil {
		tracer.Attach(trace.RecorderFunc(func(e trace.Event) {
			if h.life.Running() == in {
				t.Event(h.Name, e)
			}
		}))
	}
	h.life.Begin(in)
	return nil
}

// beforeFault is called on the packet path, where the lab's mu must not be taken.
func (h *host) beforeFault(s explore.Step, to roce.MAC) {
	l := h.lab
	l.note(h.Name, timeline.KindFault, s.String())
	for _, peer := range l.hosts {
		if s.Fault != explore.Crash || !peer.Has(to) {
			continue
		}
		if end := peer.life.CutOff(); end != nil {
			go l.change(peer.Name, "crash", end) //nolint:errcheck // nobody is there to tell
		}
	}
}

// sync returns once the host's devices have seen the state of their interfaces.
func (h *host) sync() {
	if in := h.life.Running(); in != nil {
		_, _ = daemon.GIDsCall().On(context.Background(), in.Daemon, "", daemon.None{}, nil) // any query waits for that
	}
}

type packets struct{ sent, received uint64 }

// count adds the packets of all the host's engines.
func (in *incarnation) count(sum *packets) {
	sent, received := in.Packets()
	sum.sent, sum.received = sum.sent+sent, sum.received+received
}

// Crash cuts a host off without a word to any peer, and kills its programs.
func (l *Lab) Crash(name string) error {
	h, err := l.find(name)
	if err != nil {
		return err
	}
	if h.life.Running() == nil {
		return fmt.Errorf("%s has crashed already", name)
	}
	return l.change(name, "crash", h.life.Crash)
}

// Restart starts a host again, with the same addresses and nothing else of its past.
// One that is running crashes first.
func (l *Lab) Restart(name string) error {
	h, err := l.find(name)
	if err != nil {
		return err
	}
	return l.change(name, "restart", func() error { return h.life.Restart(h.start) })
}

func (h *host) stop() error { return h.life.Stop() }

// End implements [rdmahost.Incarnation]. A crash takes the interfaces too.
func (in *incarnation) End(crashed bool) error {
	h := in.host
	if !crashed {
		return in.close(errEnded)
	}
	// Programs must not see their devices go, nor peers see their TCP connections close.
	err := h.Each((*fabric.Port).Detach)
	h.lab.programs.stop(h.Name, hostCrashed)
	in.count(&h.past)
	return errors.Join(err, in.close(h.crashedError()), h.Each((*fabric.Port).Remove))
}

func (in *incarnation) close(cause error) error {
	defer in.outages.close()
	return in.CloseCause(cause)
}
