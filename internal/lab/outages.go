package lab

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/rxe/fault"
)

// outagePoll is how far an interface may lag behind a rule that begins or ends by itself.
const outagePoll = 2 * time.Millisecond

// outages applies the outages of a host's fault rules to its interfaces, so that on veth
// TCP fails with RDMA. The rules alone act only on the devices.
type outages struct {
	host *host

	mu     sync.Mutex
	ports  map[*fabric.Port]*watchedPort
	timer  *time.Timer
	closed bool
}

type watchedPort struct {
	faults  *fault.Link
	applied outage
}

type outage struct{ down, noCarrier, noAddress bool }

func newOutages(h *host) *outages {
	o := &outages{host: h, ports: map[*fabric.Port]*watchedPort{}}
	o.timer = time.AfterFunc(time.Hour, o.update)
	o.timer.Stop()
	return o
}

// watch follows the rules of a port's new device.
func (o *outages) watch(p *fabric.Port, faults *fault.Link) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if w := o.ports[p]; w != nil {
		w.faults = faults
	} else if o.host.lab.cfg.Kind == fabric.Veth {
		o.ports[p] = &watchedPort{faults: faults}
	}
}

// handlers replace the daemon's own for the calls that change rules.
func (o *outages) handlers() []daemon.Handler {
	return []daemon.Handler{thenUpdate(o, daemon.FaultAddCall()), thenUpdate(o, daemon.FaultClearCall())}
}

func thenUpdate[Args, Result any](o *outages, c daemon.Call[Args, daemon.None, Result]) daemon.Handler {
	serve := c.Serve
	c.Serve = func(ctx context.Context, env daemon.Env, args Args, report func(daemon.None)) (Result, error) {
		defer o.host.sync()
		defer o.update()
		return serve(ctx, env, args, report)
	}
	return c.Handler()
}

func (o *outages) update() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed {
		return
	}
	for p, w := range o.ports {
		want, changing := outageOf(w.faults.List(), p.Addr)
		if err := o.apply(p, w, want); err != nil {
			o.host.lab.note(o.host.Name, timeline.KindFailure, "the outage did not reach TCP: "+err.Error())
		}
		if changing {
			o.timer.Reset(outagePoll)
		}
	}
}

// outageOf sums the rules up, and reports whether one may yet begin or end by itself.
func outageOf(rules []fault.Status, addr netip.Addr) (sum outage, changing bool) {
	for _, s := range rules {
		var its outage
		switch r := s.Rule; r.Action {
		case fault.LinkDown:
			its.down = true
		case fault.CarrierLoss:
			its.noCarrier = true
		case fault.IfDown:
			its.down, its.noAddress = true, true
		case fault.RemoveAddr:
			its.noAddress = !r.Addr.IsValid() || r.Addr == addr
		default:
		}
		if s.InForce {
			sum = outage{sum.down || its.down, sum.noCarrier || its.noCarrier, sum.noAddress || its.noAddress}
		}
		changing = changing || its != outage{} && (s.InForce && s.Rule.For > 0 || !s.InForce && !s.Done)
	}
	return sum, changing
}

func (o *outages) apply(p *fabric.Port, w *watchedPort, want outage) (err error) {
	was := w.applied
	w.applied = want
	switch {
	case want.noAddress && !was.noAddress:
		err = p.RemoveAddr(p.Addr)
	case was.noAddress && !want.noAddress:
		err = p.AddAddr(netip.PrefixFrom(p.Addr, o.host.lab.subnet.Bits()))
	}
	if want.noCarrier != was.noCarrier {
		err = errors.Join(err, p.SetCarrier(!want.noCarrier))
	}
	switch {
	case want.down && !was.down:
		err = errors.Join(err, p.LinkDown())
	case was.down && !want.down:
		err = errors.Join(err, p.LinkUp())
	}
	return err
}

// close ends the outages, so that a restart finds the interfaces' configuration whole.
func (o *outages) close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.closed = true
	o.timer.Stop()
	for p, w := range o.ports {
		_ = o.apply(p, w, outage{}) // the interface is about to go
	}
}
