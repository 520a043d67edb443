package gidtable

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/roce"
)

const (
	minMTU     = 68
	maxMTU     = 65535
	minIPv6MTU = 1280
	maxVLAN    = 4094
)

// mutate runs f on the interface with that index and returns the events it made.
func (m *Model) mutate(index int, f func(*modelLink)) []Event {
	if l := m.find(index); l != nil {
		f(l)
	}
	events := m.events
	m.events = nil
	return events
}

// update changes a link, works out its carrier, and lets IPv6 react.
func (m *Model) update(l *modelLink, change func(*Interface)) {
	old := l.Interface
	change(&l.Interface)
	l.Carrier = l.Up && m.links[0].Up && !m.unplugged
	if l.Interface == old {
		return
	}
	m.events = append(m.events, Event{Kind: LinkChanged, Interface: l.Interface})
	if old.Up && !l.Up || l.MTU < minIPv6MTU {
		l.ready = false
		m.dropAddrs(l, func(a address) bool { return !a.is4() })
	}
	m.configureIPv6(l)
}

// configureIPv6 adds the link-local address when a link first becomes usable.
func (m *Model) configureIPv6(l *modelLink) {
	if !l.ready && l.Carrier && l.MTU >= minIPv6MTU {
		l.ready = true
		m.addAddr(l, address{prefix: netip.PrefixFrom(DefaultGID(l.MAC), 64)})
	}
}

func (m *Model) addAddr(l *modelLink, a address) {
	if l.addrs.add(a, false) {
		m.events = append(m.events, a.event(AddrAdded, l.Interface))
	}
}

// dropAddrs removes the addresses that match. A primary IPv4 address takes the
// secondary ones of its subnet with it.
func (m *Model) dropAddrs(l *modelLink, match func(address) bool) {
	for _, a := range slices.Clone(l.addrs) {
		if !match(a) {
			continue
		}
		if a.is4() && !a.secondary {
			m.dropAddrs(l, func(b address) bool { return b.secondary && a.sameSubnet(b) })
		}
		if _, found := l.addrs.remove(a); found {
			m.events = append(m.events, a.event(AddrRemoved, l.Interface))
		}
	}
}

// uppersOf returns the links that are stacked on l: VLANs by tag, then macvlans.
func (m *Model) uppersOf(l *modelLink) []*modelLink {
	if l != m.links[0] {
		return nil
	}
	uppers := slices.Clone(m.links[1:])
	slices.SortStableFunc(uppers, func(a, b *modelLink) int { return int(a.VLAN-1) - int(b.VLAN-1) })
	return uppers
}

// SetUp sets an interface up or down. Going down drops its IPv6 addresses and
// keeps the IPv4 ones; the link-local address returns once it is up with carrier.
// VLANs go down and up with the base, and macvlans lose and regain their carrier.
func (m *Model) SetUp(index int, up bool) []Event {
	return m.mutate(index, func(l *modelLink) { m.setUp(l, up) })
}

func (m *Model) setUp(l *modelLink, up bool) {
	if l.Up == up || l.VLAN != 0 && up && !m.links[0].Up {
		return
	}
	m.update(l, func(i *Interface) { i.Up = up })
	for _, u := range m.uppersOf(l) {
		m.update(u, func(i *Interface) {
			if i.VLAN != 0 {
				i.Up = up
			}
		})
	}
}

// SetCarrier plugs the base's cable in or pulls it, which removes no address.
// Uppers follow, and cannot be named themselves.
func (m *Model) SetCarrier(index int, carrier bool) []Event {
	return m.mutate(index, func(l *modelLink) {
		if l.Upper {
			return
		}
		m.unplugged = !carrier
		for _, x := range append([]*modelLink{l}, m.uppersOf(l)...) {
			m.update(x, func(*Interface) {})
		}
	})
}

// AddAddr adds a unicast address. IPv6 needs an MTU of at least 1280.
func (m *Model) AddAddr(index int, addr netip.Prefix) []Event {
	return m.mutate(index, func(l *modelLink) {
		ip := addr.Addr()
		if !ip.IsUnspecified() && !ip.IsMulticast() && (ip.Is4() || l.MTU >= minIPv6MTU) {
			m.addAddr(l, address{prefix: addr})
		}
	})
}

// RemoveAddr removes an address with that prefix length. The first IPv4 address
// of a subnet takes the others with it.
func (m *Model) RemoveAddr(index int, addr netip.Prefix) []Event {
	return m.mutate(index, func(l *modelLink) {
		m.dropAddrs(l, func(a address) bool { return a.prefix == addr })
	})
}

// FlushAddrs removes every address of an interface, the link-local one too.
func (m *Model) FlushAddrs(index int) []Event { return m.mutate(index, m.flush) }

func (m *Model) flush(l *modelLink) { m.dropAddrs(l, func(address) bool { return true }) }

// SetMTU sets an MTU of 68 to 65535. Below 1280 the interface has no IPv6
// addresses. An upper's MTU is at most the base's, and shrinks with it.
func (m *Model) SetMTU(index, mtu int) []Event {
	return m.mutate(index, func(l *modelLink) {
		if mtu < minMTU || mtu > maxMTU || l.Upper && mtu > m.links[0].MTU {
			return
		}
		m.update(l, func(i *Interface) { i.MTU = mtu })
		for _, u := range m.uppersOf(l) {
			m.update(u, func(i *Interface) { i.MTU = min(i.MTU, mtu) })
		}
	})
}

// SetMAC sets a unicast MAC. The link-local address keeps its old value until the
// interface has been down. VLANs that were given no MAC follow the base's.
func (m *Model) SetMAC(index int, mac roce.MAC) []Event {
	return m.mutate(index, func(l *modelLink) {
		if !assignable(mac) {
			return
		}
		l.ownMAC = true
		m.update(l, func(i *Interface) { i.MAC = mac })
		for _, u := range m.uppersOf(l) {
			if u.VLAN != 0 && !u.ownMAC {
				m.update(u, func(i *Interface) { i.MAC = mac })
			}
		}
	})
}

func assignable(mac roce.MAC) bool { return mac != roce.MAC{} && mac[0]&1 == 0 }

// Rename gives an interface a name that no other has.
func (m *Model) Rename(index int, name string) []Event {
	return m.mutate(index, func(l *modelLink) {
		if m.nameFree(name) {
			m.update(l, func(i *Interface) { i.Name = name })
		}
	})
}

func (m *Model) nameFree(name string) bool {
	return name != "" && !slices.ContainsFunc(m.links, func(l *modelLink) bool { return l.Name == name })
}

// AddUpper stacks a VLAN on the base, or a macvlan if upper.VLAN is 0. Its Index,
// Name and tag must be new. A zero MTU is the base's, and so is a VLAN's zero MAC.
// Its Carrier and Upper are ignored.
func (m *Model) AddUpper(upper Interface) []Event {
	base, _ := m.Base()
	return m.mutate(base.Index, func(*modelLink) {
		l := &modelLink{Interface: upper, ownMAC: upper.MAC != roce.MAC{}}
		l.Upper, l.Up, l.Carrier = true, false, false
		l.MTU = cmp.Or(l.MTU, base.MTU)
		if l.VLAN != 0 && !l.ownMAC {
			l.MAC = base.MAC
		}
		taken := slices.ContainsFunc(m.links, func(x *modelLink) bool {
			return x.Index == l.Index || l.VLAN != 0 && x.VLAN == l.VLAN
		})
		if taken || l.Index == 0 || l.VLAN > maxVLAN || l.MTU < minMTU || l.MTU > base.MTU || !assignable(l.MAC) || !m.nameFree(l.Name) {
			return
		}
		m.links = append(m.links, l)
		m.events = append(m.events, Event{Kind: LinkChanged, Interface: l.Interface})
		m.setUp(l, upper.Up)
	})
}

// Remove deletes an interface: it goes down, loses its addresses and uppers, and
// is gone.
func (m *Model) Remove(index int) []Event { return m.mutate(index, m.remove) }

func (m *Model) remove(l *modelLink) {
	m.setUp(l, false)
	m.flush(l)
	for _, u := range m.uppersOf(l) {
		m.remove(u)
	}
	m.events = append(m.events, Event{Kind: LinkRemoved, Interface: l.Interface})
	m.forget(l)
}
