package gidtable

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/private"
)

// Size is the number of slots in a table.
const Size = 1024

// ChangeKind says what a [Change] reports.
type ChangeKind uint8

// The kinds of change.
const (
	GIDAdded ChangeKind = iota + 1
	GIDDeleted
	PortChanged // Port.Active or Port.Physical changed
	PortRemoved // the device's own interface is gone, for good
)

// String returns a name such as "GID added".
func (k ChangeKind) String() string {
	switch k {
	case GIDAdded:
		return "GID added"
	case GIDDeleted:
		return "GID deleted"
	case PortChanged:
		return "port changed"
	case PortRemoved:
		return "removed"
	}
	return fmt.Sprintf("ChangeKind(%d)", uint8(k))
}

// Change is one effect of an [Event] on a table.
type Change struct {
	Kind ChangeKind
	// Entry is the entry that was added or deleted.
	Entry Entry
	// Port is the port's state after the change.
	Port Port
}

// member is the device's own interface or an upper of it.
type member struct {
	index int
	state atomic.Pointer[Interface]
	addrs addrList
}

// Table is a port's GID table and state. It comes from [New], and is safe for
// concurrent use. The slices that it returns are the caller's.
//
//	table := gidtable.New()
//	for _, e := range eth0.Events() {
//		table.Apply(e)
//	}
type Table struct {
	tableMethods
	// valid has the valid entries by GID and then index. It is replaced, never changed.
	valid atomic.Pointer[[]*entry]

	mu      sync.Mutex
	slots   []*entry // grows as needed; nil is an empty slot
	members map[int]*member
	port    Port
	removed bool
	changes []Change // of the running Apply
	indexOf func(gid netip.Addr, iface int) (int, bool)
}

// New returns an empty table whose port is disabled. The first [LinkChanged]
// event that is not for an upper names the device's own interface.
func New() *Table {
	t := &Table{slots: make([]*entry, 1), members: map[int]*member{}, port: Port{}.next(Interface{})}
	private.Set(t, (*privateTable)(t))
	t.valid.Store(new([]*entry))
	return t
}

type (
	privateTable Table
	tableMethods = private.Methods[*privateTable]
)

// Follow makes the table a copy of another, which has had the same events. Each new
// entry then goes to the index that indexOf gives, or is left out if that has none.
func (t *privateTable) Follow(indexOf func(gid netip.Addr, iface int) (index int, ok bool)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.indexOf = indexOf
}

// Port returns the state of the port.
func (t *Table) Port() Port {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.port
}

// Entries returns the occupied slots in order.
func (t *Table) Entries() []Entry {
	t.mu.Lock()
	defer t.mu.Unlock()
	var entries []Entry
	for _, e := range t.slots {
		if e != nil {
			entries = append(entries, e.describeLocked())
		}
	}
	return entries
}

// Lookup returns the lowest index of a valid entry for gid on the interface with
// index iface, or on any if that is 0. It ignores a zone and IPv4 mapping, and
// neither locks nor allocates.
func (t *Table) Lookup(gid netip.Addr, iface int) (index int, ok bool) {
	gid = gid.Unmap().WithZone("")
	valid := *t.valid.Load()
	i, _ := slices.BinarySearchFunc(valid, gid, func(e *entry, gid netip.Addr) int { return e.gid.Compare(gid) })
	for ; i < len(valid) && valid[i].gid == gid; i++ {
		if iface == 0 || valid[i].owner.index == iface {
			return valid[i].index, true
		}
	}
	return 0, false
}

// Apply updates the table and returns what changed, in order. It ignores
// addresses of unknown interfaces, and everything after [PortRemoved].
func (t *Table) Apply(e Event) []Change {
	t.mu.Lock()
	defer t.mu.Unlock()
	m := t.members[e.Interface.Index]
	switch {
	case t.removed:
	case e.Kind == LinkChanged:
		t.changeLinkLocked(m, e.Interface)
	case m == nil:
	case e.Kind == LinkRemoved:
		t.removeLinkLocked(m)
	case e.Kind == AddrAdded:
		if a := addressOf(e); m.addrs.add(a, e.Listed) {
			t.addLocked(m, a.gid())
		}
	case e.Kind == AddrRemoved:
		t.removeAddrLocked(m, addressOf(e))
	}
	changes := t.changes
	t.changes = nil
	if len(changes) > 0 {
		t.publishLocked()
	}
	return changes
}

func (t *Table) publishLocked() {
	valid := slices.DeleteFunc(slices.Clone(t.slots), func(e *entry) bool { return e == nil || !e.valid.Load() })
	slices.SortFunc(valid, func(a, b *entry) int { return cmp.Or(a.gid.Compare(b.gid), a.index-b.index) })
	t.valid.Store(&valid)
}

func (t *Table) changeLinkLocked(m *member, iface Interface) {
	base := t.port.Interface.Index
	isNew := m == nil
	if isNew {
		if iface.Index == 0 || iface.Upper != (base != 0) {
			return // an upper of nothing, or a second base
		}
		m = &member{index: iface.Index}
		m.state.Store(&iface)
		t.members[m.index] = m
	}
	old := m.state.Swap(&iface)
	if base == 0 || base == m.index {
		t.setPortLocked(t.port.next(iface))
	}
	if old.MAC != iface.MAC {
		t.deleteLocked(func(e *entry) bool { return e.owner == m })
	}
	if isNew || old.MAC != iface.MAC || iface.Up && !old.Up {
		switch {
		case m.index != t.port.Interface.Index:
		case t.indexOf != nil:
			t.addLocked(m, DefaultGID(iface.MAC))
		case t.slots[0] == nil:
			t.fillLocked(0, m, DefaultGID(iface.MAC))
		}
		t.addAllLocked(m)
	}
}

func (t *Table) setPortLocked(p Port) {
	old := t.port
	t.port = p
	if p.Active != old.Active || p.Physical != old.Physical {
		t.changes = append(t.changes, Change{Kind: PortChanged, Port: p})
	}
}

func (t *Table) removeLinkLocked(m *member) {
	base := t.members[t.port.Interface.Index]
	for _, gone := range t.members {
		if gone == m || m == base {
			iface := *gone.state.Load()
			iface.Up, iface.Carrier = false, false
			gone.state.Store(&iface)
			delete(t.members, gone.index)
		}
	}
	if m != base {
		t.deleteLocked(func(e *entry) bool { return e.owner == m })
		t.addAllLocked(base)
		return
	}
	t.setPortLocked(t.port.next(*m.state.Load()))
	t.deleteLocked(func(*entry) bool { return true })
	t.removed = true
	t.changes = append(t.changes, Change{Kind: PortRemoved, Port: t.port})
}

// removeAddrLocked deletes the address's entry, even if the interface still has
// the address under another prefix length: the kernel does not count.
func (t *Table) removeAddrLocked(m *member, a address) {
	promoted, found := m.addrs.remove(a)
	if !found {
		return
	}
	gid := a.gid()
	t.deleteLocked(func(e *entry) bool { return e.index != 0 && e.owner == m && e.gid == gid })
	for i := range m.addrs {
		if m.addrs[i].gid() == gid {
			m.addrs[i].deletedAs = a.prefix
		}
	}
	if promoted.prefix.IsValid() {
		t.addLocked(m, promoted.gid())
	}
}

func (t *Table) addAllLocked(m *member) {
	for _, a := range m.addrs {
		t.addLocked(m, a.gid())
	}
}

func (t *Table) addLocked(m *member, gid netip.Addr) {
	if gid == netip.IPv6Unspecified() || slices.ContainsFunc(t.slots, func(e *entry) bool {
		return e != nil && e.owner == m && e.gid == gid && e.valid.Load()
	}) {
		return
	}
	if t.indexOf != nil {
		if index, ok := t.indexOf(gid, m.index); ok && index >= 0 && index < Size {
			t.slots = append(t.slots, make([]*entry, max(index+1-len(t.slots), 0))...)
			t.deleteLocked(func(e *entry) bool { return e.index == index })
			t.fillLocked(index, m, gid)
		}
		return
	}
	index := 1 + slices.Index(t.slots[1:], nil)
	if index == 0 {
		if index = len(t.slots); index == Size {
			return
		}
		t.slots = append(t.slots, nil)
	}
	t.fillLocked(index, m, gid)
}

func (t *Table) fillLocked(index int, m *member, gid netip.Addr) {
	e := &entry{table: t, index: index, gid: gid, owner: m}
	e.valid.Store(true)
	t.slots[index] = e
	t.changes = append(t.changes, Change{Kind: GIDAdded, Entry: e.describeLocked(), Port: t.port})
}

func (t *Table) deleteLocked(match func(*entry) bool) {
	for _, e := range t.slots {
		if e != nil && e.valid.Load() && match(e) {
			e.valid.Store(false)
			t.changes = append(t.changes, Change{Kind: GIDDeleted, Entry: e.describeLocked(), Port: t.port})
			e.freeLocked()
		}
	}
}
