package link

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/gorxe/gorxe/roce"
)

// neighbourGrace is how long Linux goes on using a neighbour that has stopped
// answering: a delay of five seconds, and three probes.
const neighbourGrace = 5*time.Second + neighbourTimeout

const privateAdvice = "this device is private and reaches only its own host; open it on an interface instead"

// neighbour is an entry of a host's ARP or neighbour discovery cache.
type neighbour struct {
	mac     roce.MAC
	expires time.Time // zero while it answers
}

var _ RouteWatcher = (*Memory)(nil)

// Resolve implements [Link]. A host has a route to the subnet of each of its
// addresses. A silent neighbour is asked every second, and fails after 3 s.
func (m *Memory) Resolve(ctx context.Context, src, dst netip.Addr) (Route, error) {
	v := m.view.Load()
	q, err := v.newQuery(src, dst)
	r, err := m.findRoute(v, q, err)
	if err != nil || r.MAC != (roce.MAC{}) {
		return r, err
	}
	for range neighbourTimeout / time.Second {
		var ok bool
		if r.MAC, ok = m.host.findNeighbour(vlanAddr{v.find(r.Interface).VLAN, q.dst}, true); ok {
			return r, nil
		}
		if err := m.awaitNeighbour(ctx, time.Second, r, q); err != nil {
			return Route{}, m.explainSilence(err, q)
		}
	}
	return Route{}, m.explainSilence(m.silentNeighbour(r, q, nil), q)
}

// explainSilence replaces the advice for a neighbour that a private host cannot have.
func (m *Memory) explainSilence(err error, q query) error {
	if m.host.private && errors.Is(err, ErrNoNeighbor) {
		return fmt.Errorf("%w from %v: %s", ErrNoNeighbor, q.dst, privateAdvice)
	}
	return err
}

// LookupRoute implements [RouteWatcher]. A neighbour that can answer does so at once.
func (m *Memory) LookupRoute(src, dst netip.Addr, iface int, inUse bool) (Route, error) {
	v := m.view.Load()
	q, err := v.newLookUp(src, dst, iface)
	r, err := m.findRoute(v, q, err)
	if err != nil || r.MAC != (roce.MAC{}) {
		return r, err
	}
	var ok bool
	if r.MAC, ok = m.host.findNeighbour(vlanAddr{v.find(r.Interface).VLAN, q.dst}, inUse); !ok {
		return r, m.silentNeighbour(r, q, errNotYet)
	}
	return r, nil
}

// findRoute answers a query, unless making it failed with invalid. The route lacks
// its MAC if that is a neighbour's.
func (m *Memory) findRoute(v *view, q query, invalid error) (Route, error) {
	switch {
	case m.closed.Load():
		return Route{}, net.ErrClosed
	case invalid != nil:
		return Route{}, invalid
	}
	if r, done, err := v.resolveDirect(q); done {
		return r, err
	}
	via := v.connected(q)
	switch {
	case via == nil && m.host.private:
		return Route{}, fmt.Errorf("%w to %v: %s", ErrNoRoute, q.dst, privateAdvice)
	case via == nil:
		return Route{}, noSubnetError(q.via.Name, q.dst)
	}
	return q.routeBy(via, q.dst)
}

// connected returns the interface with the longest prefix that holds the destination, or nil.
func (v *view) connected(q query) *netif {
	if q.onLink() {
		return q.via
	}
	var best *netif
	bits := -1
	for i := range v.netifs {
		n := &v.netifs[i]
		for _, p := range n.addrs {
			if n.Up && q.mayLeaveBy(n) && p.Contains(q.dst) && (p.Bits() > bits || p.Bits() == bits && n == q.via) {
				best, bits = n, p.Bits()
			}
		}
	}
	return best
}

// findNeighbour asks the network once who has an address, and falls back on the cache,
// whose entry ages only while it is in use.
func (h *host) findNeighbour(key vlanAddr, inUse bool) (roce.MAC, bool) {
	h.network.mu.Lock()
	defer h.network.mu.Unlock()
	if mac, ok := h.askLocked(key); ok {
		if h.neighbours == nil {
			h.neighbours = map[vlanAddr]neighbour{}
		}
		h.neighbours[key] = neighbour{mac: mac}
		return mac, true
	}
	known, ok := h.neighbours[key]
	switch {
	case !ok || !inUse:
	case known.expires.IsZero():
		known.expires = time.Now().Add(neighbourGrace)
		h.neighbours[key] = known
	case !time.Now().Before(known.expires):
		delete(h.neighbours, key)
		ok = false
	}
	return known.mac, ok
}

func (h *host) askLocked(key vlanAddr) (roce.MAC, bool) {
	for _, peer := range slices.Backward(h.network.byAddr[key]) {
		if !h.reachesLocked(peer) {
			continue
		}
		for _, n := range peer.link.view.Load().netifs {
			if n.Up && n.VLAN == key.vlan && slices.ContainsFunc(n.addrs, func(p netip.Prefix) bool { return p.Addr() == key.addr }) {
				return n.MAC, true
			}
		}
	}
	return roce.MAC{}, false
}
