package fault

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/loopback"
	"github.com/gorxe/gorxe/rxe/link"
)

// neighbourTimeout is how long Linux asks for a neighbour.
const neighbourTimeout = 3 * time.Second

// outage is the sum of the outages in force.
type outage struct {
	down, noCarrier, addrsGone, removed bool
}

func (o outage) any() bool { return o != outage{} }

// overlayLocked works out what the interface looks like under the outages in
// force, and queues the events that take the device there.
func (l *Link) overlayLocked() {
	o := outage{removed: l.outage.removed}
	for _, r := range l.rules {
		if r.inForce {
			o.down = o.down || r.Action == LinkDown || r.Action == IfDown
			o.noCarrier = o.noCarrier || r.Action == CarrierLoss
			o.addrsGone = o.addrsGone || r.Action == RemoveAddr || r.Action == IfDown
			o.removed = o.removed || r.Action == RemoveDevice
		}
	}
	if o != l.outage {
		l.outage = o
		l.changed.Raise()
	}
	if l.shown == nil && !o.any() {
		return
	}
	want := l.simulateLocked()
	if events := l.visibleLocked().Diff(want); len(events) > 0 {
		l.events = append(l.events, events...)
		l.hasEvents.Store(true)
		l.Wake()
	}
	if l.shown = want; !o.any() {
		l.shown = nil
	}
}

func (l *Link) visibleLocked() *gidtable.Model { return cmp.Or(l.shown, &l.real) }

func (l *Link) simulateLocked() *gidtable.Model {
	m := l.real.Clone()
	base, _ := m.Base()
	for _, r := range l.rules {
		switch {
		case !r.inForce:
		case r.Addr.IsValid():
			removeAddr(m, r.Addr)
		case r.Action == RemoveAddr || r.Action == IfDown:
			m.FlushAddrs(base.Index)
		}
	}
	if l.outage.noCarrier {
		m.SetCarrier(base.Index, false)
	}
	if l.outage.down {
		m.SetUp(base.Index, false)
	}
	if l.outage.removed {
		m.Remove(base.Index)
	}
	return m
}

func removeAddr(m *gidtable.Model, addr netip.Addr) {
	for _, iface := range m.Interfaces() {
		for _, p := range m.Addrs(iface.Index) {
			if p.Addr() == addr {
				m.RemoveAddr(iface.Index, p)
			}
		}
	}
}

// Events implements [link.Link]. During an outage it reports the interface as it
// would then be, real changes included.
func (l *Link) Events() []gidtable.Event {
	inner := l.inner.Events()
	if len(inner) == 0 && !l.hasEvents.Load() {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range inner {
		if l.real.Apply(e); l.shown == nil {
			l.events = append(l.events, e)
		} else {
			l.overlayLocked()
		}
	}
	events := l.events
	l.events = nil
	l.hasEvents.Store(false)
	return events
}

// stoppedLocked reports whether an outage keeps a packet from passing.
func (l *Link) stoppedLocked(d link.Direction, p *link.Packet) bool {
	return l.outage.down || l.outage.removed ||
		l.outage.noCarrier && (d == link.Received || l.needsCarrierLocked(p.Header.Dst))
}

// needsCarrierLocked reports whether dst cannot be this host.
func (l *Link) needsCarrierLocked(dst netip.Addr) bool {
	return !dst.IsMulticast() && !l.isLocalLocked(dst)
}

// confinedLocked reports whether an outage lets a packet reach only this host's
// own members of its group.
func (l *Link) confinedLocked(d link.Direction, p *link.Packet) bool {
	return l.outage.noCarrier && d == link.Sent && p.Header.Dst.IsMulticast()
}

func (l *Link) isLocalLocked(addr netip.Addr) bool {
	base, _ := l.real.Base()
	_, own := l.visibleLocked().Owner(addr)
	return own || loopback.Is(addr) || addr == gidtable.DefaultGID(base.MAC)
}

// errorLocked wraps err in the name of the interface and of the true cause.
func (l *Link) errorLocked(err error) error {
	base, _ := l.real.Base()
	return fmt.Errorf("%s: %w (simulated by a fault rule)", cmp.Or(base.Name, "link"), err)
}

// refusalLocked returns the error for a send, if an outage makes it fail.
func (l *Link) refusalLocked() error {
	switch {
	case l.closed:
		return net.ErrClosed
	case l.outage.removed:
		return l.errorLocked(link.ErrRemoved)
	case l.outage.down:
		return l.errorLocked(link.ErrDown)
	}
	return nil
}

// Resolve implements [link.Link]. It fails while the link is down or the source
// address is gone, and without carrier it gets no answer from a neighbour.
func (l *Link) Resolve(ctx context.Context, src, dst netip.Addr) (link.Route, error) {
	if err := l.awaitCarrier(ctx, plain(dst)); err != nil {
		return link.Route{}, err
	}
	route, err := l.inner.Resolve(ctx, src, dst)
	if err != nil || !l.busy.Load() {
		return route, err
	}
	l.mu.Lock()
	other, err := l.checkSourceLocked(route, src.IsValid() && !plain(src).IsUnspecified())
	l.mu.Unlock()
	switch {
	case err != nil:
		return link.Route{}, err
	case other.IsValid():
		return l.inner.Resolve(ctx, other, dst)
	}
	return route, nil
}

// checkSourceLocked returns an error if the route cannot be used, or the source to
// use in place of one that an outage has removed.
func (l *Link) checkSourceLocked(route link.Route, chosen bool) (other netip.Addr, err error) {
	src := plain(route.Src)
	if err := l.refusalLocked(); err != nil || !l.outage.addrsGone || l.isLocalLocked(src) {
		return other, err
	}
	for _, p := range l.visibleLocked().Addrs(route.Interface) {
		if a := p.Addr(); !chosen && a.Is4() == src.Is4() && a.IsLinkLocalUnicast() == src.IsLinkLocalUnicast() {
			return a, nil
		}
	}
	return other, l.errorLocked(fmt.Errorf("%w: %v was removed", link.ErrNoAddress, src))
}

// awaitCarrier returns nil once a neighbour could answer for dst.
func (l *Link) awaitCarrier(ctx context.Context, dst netip.Addr) error {
	var timeout <-chan time.Time
	for l.busy.Load() {
		l.mu.Lock()
		if err := l.refusalLocked(); err != nil || !l.outage.noCarrier || !l.needsCarrierLocked(dst) {
			l.mu.Unlock()
			return err
		}
		changed := l.changed.Next()
		silence := l.errorLocked(fmt.Errorf("%w from %v, as there is no carrier", link.ErrNoNeighbor, dst))
		l.mu.Unlock()
		if timeout == nil {
			timeout = time.After(neighbourTimeout)
		}
		select {
		case <-changed:
		case <-timeout:
			return silence
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", silence, ctx.Err())
		}
	}
	return nil
}
