package gidtable

import (
	"cmp"
	"net/netip"
	"slices"
)

// Model is a simulated Ethernet interface, the base, with VLANs and macvlans
// directly on it. Its mutators follow the rules of Linux's IP stacks, at their
// default settings but without duplicate address detection, and return the events
// that the kernel would send. One that the kernel would refuse, that names an
// unknown interface or that changes nothing returns none.
//
// The zero Model has no interfaces, and can mirror another source by
// [Model.Apply]. A Model is not safe for concurrent use. The slices that it returns
// are the caller's.
//
//	eth0 := gidtable.NewModel(gidtable.Interface{Index: 2, Name: "eth0", MAC: roce.MAC{2, 0, 0, 0, 0, 1}, Up: true})
//	eth0.AddAddr(2, addr)
type Model struct {
	links []*modelLink // the base comes first
	// unplugged says that the base would have no carrier even if it were up.
	unplugged bool
	events    []Event // of the running mutator
}

type modelLink struct {
	Interface
	addrs addrList
	// ready says that IPv6 has made the link-local address since the link came up.
	ready bool
	// ownMAC says that a VLAN has stopped following the base's MAC.
	ownMAC bool
}

// NewModel returns a model of one interface, whose Index must not be 0 and whose
// MTU is 1500 if it is 0. Its Carrier says whether the cable is plugged in.
// [Model.Events] describes the result.
func NewModel(base Interface) *Model {
	base.MTU = cmp.Or(base.MTU, 1500)
	m := &Model{unplugged: !base.Carrier}
	base.Upper, base.VLAN, base.Carrier = false, 0, base.Up && base.Carrier
	m.links = []*modelLink{{Interface: base}}
	m.configureIPv6(m.links[0])
	m.events = nil
	return m
}

// Clone returns an independent copy.
func (m *Model) Clone() *Model {
	c := &Model{unplugged: m.unplugged}
	for _, l := range m.links {
		dup := *l
		dup.addrs = slices.Clone(l.addrs)
		c.links = append(c.links, &dup)
	}
	return c
}

func (m *Model) find(index int) *modelLink {
	for _, l := range m.links {
		if l.Index == index {
			return l
		}
	}
	return nil
}

// Base returns the base interface, unless there is none.
func (m *Model) Base() (Interface, bool) {
	if len(m.links) == 0 {
		return Interface{}, false
	}
	return m.links[0].Interface, true
}

// state returns the interface with that index, if there is one.
func (m *Model) state(index int) (Interface, bool) {
	if l := m.find(index); l != nil {
		return l.Interface, true
	}
	return Interface{}, false
}

// Interfaces returns the base and then its uppers, oldest first.
func (m *Model) Interfaces() []Interface {
	var all []Interface
	for _, l := range m.links {
		all = append(all, l.Interface)
	}
	return all
}

// Addrs returns an interface's addresses in the order of "ip address".
func (m *Model) Addrs(index int) []netip.Prefix {
	if l := m.find(index); l != nil {
		return l.addrs.prefixes()
	}
	return nil
}

// Owner returns the first interface that has the address. It does not allocate.
func (m *Model) Owner(addr netip.Addr) (Interface, bool) {
	for _, l := range m.links {
		for _, a := range l.addrs {
			if a.prefix.Addr() == addr {
				return l.Interface, true
			}
		}
	}
	return Interface{}, false
}

// Apply records an event from another source, and draws no consequences from it.
// It reports whether anything changed.
func (m *Model) Apply(e Event) bool {
	l := m.find(e.Interface.Index)
	switch {
	case e.Kind == LinkChanged:
		return m.mirrorLink(l, e.Interface)
	case l == nil:
		return false
	case e.Kind == LinkRemoved:
		m.forget(l)
		return true
	case e.Kind == AddrAdded:
		return l.addrs.add(addressOf(e), e.Listed)
	case e.Kind == AddrRemoved:
		_, found := l.addrs.remove(addressOf(e))
		return found
	}
	return false
}

func (m *Model) mirrorLink(l *modelLink, iface Interface) bool {
	if l == nil {
		if iface.Index == 0 || iface.Upper != (len(m.links) > 0) {
			return false
		}
		l = &modelLink{}
		m.links = append(m.links, l)
	}
	changed := l.Interface != iface
	l.Interface = iface
	l.ready = iface.Up && iface.MTU >= minIPv6MTU && (l.ready || iface.Carrier)
	l.ownMAC = iface.MAC != m.links[0].MAC
	if l == m.links[0] && iface.Up {
		m.unplugged = !iface.Carrier
	}
	return changed
}

func (m *Model) forget(l *modelLink) {
	if l == m.links[0] {
		m.links = nil
		return
	}
	m.links = slices.DeleteFunc(m.links, func(x *modelLink) bool { return x == l })
}

// Events describes the model from nothing, the base first.
func (m *Model) Events() []Event { return new(Model).Diff(m) }

// Diff returns the events that turn m into want, removals first.
// It changes neither.
func (m *Model) Diff(want *Model) []Event {
	var events []Event
	for _, l := range slices.Backward(m.links) {
		w := want.find(l.Index)
		for _, a := range slices.Backward(l.addrs) {
			if w == nil || !w.addrs.has(a) {
				events = append(events, a.event(AddrRemoved, l.Interface))
			}
		}
		if w == nil {
			events = append(events, Event{Kind: LinkRemoved, Interface: l.Interface})
		}
	}
	for _, w := range want.links {
		events = appendNews(events, m.find(w.Index), w)
	}
	return events
}

// appendNews appends the events for what w has and old, which may be nil, lacks.
func appendNews(events []Event, old, w *modelLink) []Event {
	if old == nil || old.Interface != w.Interface {
		events = append(events, Event{Kind: LinkChanged, Interface: w.Interface})
	}
	ipv6 := len(events)
	for _, a := range w.addrs {
		if old == nil || !old.addrs.has(a) {
			e := a.event(AddrAdded, w.Interface)
			e.Listed = old == nil
			if events = append(events, e); a.is4() {
				ipv6 = len(events)
			}
		}
	}
	if old != nil {
		slices.Reverse(events[ipv6:]) // into the order of arrival
	}
	return events
}
