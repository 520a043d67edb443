package gidtable

import (
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
)

// ErrNoGID means that an index names no valid entry.
var ErrNoGID = errors.New("no such GID")

// State is the state of an [Entry].
type State uint8

// The states of an entry.
const (
	StateValid      State = iota + 1
	StatePendingDel       // deleted, but still held
)

// String returns "valid" or "pending_del".
func (s State) String() string {
	switch s {
	case StateValid:
		return "valid"
	case StatePendingDel:
		return "pending_del"
	}
	return fmt.Sprintf("State(%d)", uint8(s))
}

// Entry describes an occupied slot at one moment.
type Entry struct {
	Index int
	// GID has no zone, and an IPv4 address is not mapped.
	GID   netip.Addr
	State State
	// Interface is the one that has, or had, the address.
	Interface Interface
	// Refs counts the holders besides the table.
	Refs int
}

// entry is the content of a slot.
type entry struct {
	table *Table
	index int
	gid   netip.Addr
	owner *member
	valid atomic.Bool
	refs  int // guarded by table.mu
}

func (e *entry) describeLocked() Entry {
	state := StatePendingDel
	if e.valid.Load() {
		state = StateValid
	}
	return Entry{Index: e.index, GID: e.gid, State: state, Interface: *e.owner.state.Load(), Refs: e.refs}
}

// freeLocked empties the slot if the entry is deleted and nobody holds it.
func (e *entry) freeLocked() {
	if e.refs == 0 && !e.valid.Load() && e.table.slots[e.index] == e {
		e.table.slots[e.index] = nil
	}
}

// Ref holds an entry, so that its slot is not reused. It comes from [Table.Hold]
// or [Ref.Clone], and must not be copied. It is safe for concurrent use, and its
// accessors take no lock and still work after Release.
type Ref struct {
	entry    *entry
	released bool // guarded by entry.table.mu
}

// Hold returns a reference to the valid entry at index, or an error that wraps
// [ErrNoGID].
func (t *Table) Hold(index int) (*Ref, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if index < 0 || index >= Size {
		return nil, fmt.Errorf("%w: GID index %d is outside 0 to %d", ErrNoGID, index, Size-1)
	}
	if index >= len(t.slots) || t.slots[index] == nil {
		return nil, fmt.Errorf("%w: GID index %d is empty", ErrNoGID, index)
	}
	e := t.slots[index]
	if !e.valid.Load() {
		return nil, fmt.Errorf("%w: GID index %d (%v) was deleted from %s", ErrNoGID, index, e.gid, e.owner.state.Load().Name)
	}
	e.refs++
	return &Ref{entry: e}, nil
}

// Owns reports whether r came from this table, even if it has been released.
// It is false for nil and for the zero Ref.
func (t *Table) Owns(r *Ref) bool { return r != nil && r.entry != nil && r.entry.table == t }

// Index returns the entry's slot.
func (r *Ref) Index() int { return r.entry.index }

// GID returns the entry's address.
func (r *Ref) GID() netip.Addr { return r.entry.gid }

// Valid reports whether the entry has not been deleted.
func (r *Ref) Valid() bool { return r.entry.valid.Load() }

// Interface returns the current state of the entry's interface, or the last
// known if it is gone.
func (r *Ref) Interface() Interface { return *r.entry.owner.state.Load() }

// Clone returns another reference to the entry, valid or not.
// The clone of a released reference is released too.
func (r *Ref) Clone() *Ref {
	r.entry.table.mu.Lock()
	defer r.entry.table.mu.Unlock()
	if !r.released {
		r.entry.refs++
	}
	return &Ref{entry: r.entry, released: r.released}
}

// Release gives the reference up. A second call, or one on nil, does nothing.
func (r *Ref) Release() {
	if r == nil {
		return
	}
	r.entry.table.mu.Lock()
	defer r.entry.table.mu.Unlock()
	if !r.released {
		r.released = true
		r.entry.refs--
		r.entry.freeLocked()
	}
}
