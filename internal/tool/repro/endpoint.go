package repro

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

const servicePort = 7471

// endpoint is a CM ID with an event queue of its own, and its QP once it has one.
type endpoint struct {
	*cm.ID
	host  *node
	queue *cm.Queue
	qp    *rxe.QP
}

func (h *node) newEndpoint() *endpoint {
	queue := h.CM.NewQueue()
	return &endpoint{ID: must(h.CM.NewID(queue)), host: h, queue: queue}
}

func (h *node) listen() *endpoint {
	l := h.newEndpoint()
	do(l.Bind(netip.AddrPortFrom(h.port.Addr, servicePort)))
	do(l.Listen(0))
	return l
}

// dial sends a REQ to the other host.
func (h *node) dial(to *node, cfg rxe.QPConfig) *endpoint {
	e := h.newEndpoint()
	do(e.ResolveAddr(netip.AddrPort{}, netip.AddrPortFrom(to.port.Addr, servicePort), 0))
	e.expect(cm.EventAddrResolved)
	do(e.ResolveRoute())
	e.expect(cm.EventRouteResolved)
	e.createQP(cfg)
	do(e.Connect(nil))
	return e
}

// request waits for a listener's next REQ.
func (e *endpoint) request() *endpoint {
	r := &endpoint{ID: e.expect(cm.EventConnectRequest).ID, host: e.host, queue: e.host.CM.NewQueue()}
	do(r.Migrate(r.queue))
	return r
}

// accept finishes the handshake that active has begun with a listener.
func (e *endpoint) accept(active *endpoint, cfg rxe.QPConfig) (passive *endpoint) {
	passive = e.request()
	passive.createQP(cfg)
	do(passive.Accept(nil))
	active.expect(cm.EventEstablished)
	passive.expect(cm.EventEstablished)
	return passive
}

// createQP gives the ID a QP, with a new CQ for each that cfg leaves out.
func (e *endpoint) createQP(cfg rxe.QPConfig) {
	for _, cq := range []**rxe.CQ{&cfg.SendCQ, &cfg.RecvCQ} {
		if *cq == nil {
			*cq = must(e.host.dev.CreateCQ(0))
		}
	}
	e.qp = must(e.CreateQP(e.host.pd, cfg))
}

// expect waits for the ID's next event, which must be of that type.
func (e *endpoint) expect(want cm.EventType) cm.Event {
	ev, err := e.queue.Get(e.host.ctx)
	if err != nil && e.host.ctx.Err() != nil {
		e.host.giveUp(fmt.Sprintf("%v at %s", want, e.host.name))
	}
	if do(err); ev.Type != want {
		do(fmt.Errorf("%s got %v where %v was due", e.host.name, ev, want))
	}
	return ev
}

// gets reports whether the ID's next event is of that type and comes in time.
func (e *endpoint) gets(want cm.EventType, patience time.Duration) bool {
	ctx, cancel := context.WithTimeout(e.host.ctx, patience)
	defer cancel()
	ev, err := e.queue.Get(ctx)
	return err == nil && ev.Type == want
}

// destroy destroys the QP and then the ID.
func (e *endpoint) destroy() {
	do(e.DestroyQP())
	do(e.Close())
}
