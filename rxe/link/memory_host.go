package link

import (
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
)

// Reopen closes the host's current link and returns a new one to the same
// interfaces, as a restarted process would get.
func (m *Memory) Reopen() *Memory {
	h := m.host
	h.network.mu.Lock()
	defer h.network.mu.Unlock()
	h.link.shut()
	events := h.model.Events()
	if v := h.link.view.Load(); v.removed {
		base := v.base().Interface
		events = []gidtable.Event{{Kind: gidtable.LinkChanged, Interface: base}, {Kind: gidtable.LinkRemoved, Interface: base}}
	}
	h.link = newMemory(h, events)
	return h.link
}

// Interface returns the state of the host's own interface, or its last if it was removed.
func (m *Memory) Interface() gidtable.Interface { return m.host.view().base().Interface }

// Addrs returns the addresses of the host's own interface, IPv4 first.
func (m *Memory) Addrs() []netip.Prefix {
	h := m.host
	h.network.mu.RLock()
	defer h.network.mu.RUnlock()
	return h.model.Addrs(h.index)
}

func (h *host) view() *view {
	h.network.mu.RLock()
	defer h.network.mu.RUnlock()
	return h.link.view.Load()
}

// Change makes any change to the host's interfaces, such as one to an upper. It calls
// change with the host's model, and reports the events that it returns, which must
// be those of every mutator that it called. change must not use the network or keep the model.
func (m *Memory) Change(change func(*gidtable.Model) []gidtable.Event) {
	h, n := m.host, m.host.network
	n.mu.Lock()
	defer n.mu.Unlock()
	events := change(h.model)
	if len(events) == 0 {
		return
	}
	h.listLocked(n.byMAC.remove, n.byAddr.remove)
	h.link.report(events)
	h.listLocked(n.byMAC.add, n.byAddr.add)
	if !h.pluggedLocked() {
		h.neighbours = nil
	}
	h.link.Wake()
	for _, other := range n.hosts {
		other.link.tellRoute(RouteChange{})
	}
}

// SetUp sets the interface up or down. Going down deletes its IPv6 addresses.
func (m *Memory) SetUp(up bool) {
	m.Change(func(model *gidtable.Model) []gidtable.Event { return model.SetUp(m.host.index, up) })
}

// SetCarrier plugs the cable in or pulls it.
func (m *Memory) SetCarrier(carrier bool) {
	m.Change(func(model *gidtable.Model) []gidtable.Event { return model.SetCarrier(m.host.index, carrier) })
}

// AddAddr adds an address to the interface.
func (m *Memory) AddAddr(addr netip.Prefix) {
	m.Change(func(model *gidtable.Model) []gidtable.Event { return model.AddAddr(m.host.index, addr) })
}

// RemoveAddr removes an address from the interface.
func (m *Memory) RemoveAddr(addr netip.Prefix) {
	m.Change(func(model *gidtable.Model) []gidtable.Event { return model.RemoveAddr(m.host.index, addr) })
}

// FlushAddrs removes every address from the interface.
func (m *Memory) FlushAddrs() {
	m.Change(func(model *gidtable.Model) []gidtable.Event { return model.FlushAddrs(m.host.index) })
}

// SetMTU sets the interface's MTU.
func (m *Memory) SetMTU(mtu int) {
	m.Change(func(model *gidtable.Model) []gidtable.Event { return model.SetMTU(m.host.index, mtu) })
}

// SetMAC sets the interface's MAC.
func (m *Memory) SetMAC(mac roce.MAC) {
	m.Change(func(model *gidtable.Model) []gidtable.Event { return model.SetMAC(m.host.index, mac) })
}

// Remove deletes the interface and its uppers for good.
func (m *Memory) Remove() {
	m.Change(func(model *gidtable.Model) []gidtable.Event { return model.Remove(m.host.index) })
}

// AddVLAN stacks an interface named like "a.100" on the host's own, sets it up with
// those addresses and returns its index. It returns 0 if id is taken or not in 1 to 4094.
func (m *Memory) AddVLAN(id uint16, addrs ...netip.Prefix) (index int) {
	m.Change(func(model *gidtable.Model) []gidtable.Event {
		base, ok := model.Base()
		if !ok || id == 0 || id >= vlanIDMask {
			return nil
		}
		m.host.network.lastIndex++
		upper := gidtable.Interface{Index: m.host.network.lastIndex, Name: fmt.Sprintf("%s.%d", base.Name, id), VLAN: id, Up: true}
		events := model.AddUpper(upper)
		if len(events) == 0 {
			return nil
		}
		index = upper.Index
		for _, addr := range addrs {
			events = append(events, model.AddAddr(index, addr)...)
		}
		return events
	})
	return index
}
