package attach

import (
	"context"
	"errors"
	"net/netip"

	"github.com/gorxe/gorxe/internal/cmports"
	"github.com/gorxe/gorxe/rxe/link"
)

// Sync implements [link.Link].
func (p *Port) Sync(ctx context.Context) error {
	_, err := p.call(ctx, callTimeout, Message{Op: OpSync})
	if errors.Is(err, link.ErrRemoved) {
		<-p.ended // the removal is the last change
		return nil
	}
	return err
}

// Resolve implements [link.Link].
func (p *Port) Resolve(ctx context.Context, src, dst netip.Addr) (link.Route, error) {
	return routeOf(p.call(ctx, callTimeout, Message{Op: OpResolve, Src: src, Dst: dst}))
}

// LookupRoute implements [link.RouteWatcher].
func (p *Port) LookupRoute(src, dst netip.Addr, iface int, inUse bool) (link.Route, error) {
	return routeOf(p.call(context.Background(), callTimeout, Message{Op: OpLookUp, Src: src, Dst: dst, Interface: iface, Flag: inUse}))
}

func routeOf(reply *Message, err error) (link.Route, error) {
	if reply == nil || reply.Route == nil {
		return link.Route{}, err
	}
	return *reply.Route, err
}

// WatchRoutes implements [link.RouteWatcher].
func (p *Port) WatchRoutes(notify func(link.RouteChange)) { p.onRoute.Store(&notify) }

// Join implements [link.Multicaster].
func (p *Port) Join(group netip.Addr, iface int) error {
	_, err := p.call(context.Background(), callTimeout, Message{Op: OpJoin, Dst: group, Interface: iface})
	return err
}

// Leave implements [link.Multicaster].
func (p *Port) Leave(group netip.Addr, iface int) error {
	p.channel.Send(Message{Op: OpLeave, Dst: group, Interface: iface})
	return nil
}

func (p *Port) lease() (uint16, error) {
	reply, err := p.call(context.Background(), callTimeout, Message{Op: OpLease})
	if err != nil {
		return 0, err
	}
	return uint16(reply.Number), nil
}

func (p *Port) release(block uint16) { p.channel.Send(Message{Op: OpRelease, Number: uint32(block)}) }

// CommID implements [Member].
func (p *Port) CommID(random uint32) uint32 { return Tagged(p.tag, random) }

// Bind implements [Member].
func (p *Port) Bind(key uint64, b cmports.Binding) error {
	_, err := p.call(context.Background(), callTimeout, Message{Op: OpBind, Key: key, Binding: &b})
	return err
}

// Unbind implements [Member].
func (p *Port) Unbind(key uint64, wait bool) {
	m := Message{Op: OpUnbind, Key: key}
	if wait {
		if _, err := p.call(context.Background(), shortTimeout, m); err == nil {
			return
		}
	}
	p.channel.Send(m) // a second time does no harm
}

// EndConnection implements [Member].
func (p *Port) EndConnection(peer netip.Addr, remoteID uint32) {
	p.channel.Send(Message{Op: OpEnded, Dst: peer, Number: remoteID})
}
