package uverbs

import "iter"

// table gives values small numbers, from 1. The zero table is empty.
type table[T comparable] struct {
	slots []T
	free  []uint32 // oldest first, so that a stale handle is unlikely to name anything
}

func (t *table[T]) len() int { return len(t.slots) - len(t.free) }

func (t *table[T]) add(v T) uint32 {
	const quarantine = 64
	if len(t.free) == 0 || len(t.free) < quarantine && len(t.slots) < maxHandle {
		t.slots = append(t.slots, v)
		return uint32(len(t.slots))
	}
	handle := t.free[0]
	t.free, t.slots[handle-1] = t.free[1:], v
	return handle
}

func (t *table[T]) get(handle uint32) (v T, ok bool) {
	if handle == 0 || uint64(handle) > uint64(len(t.slots)) {
		return v, false
	}
	return t.slots[handle-1], t.slots[handle-1] != v
}

// remove takes out a handle that is in use.
func (t *table[T]) remove(handle uint32) {
	var none T
	t.slots[handle-1], t.free = none, append(t.free, handle)
}

func (t *table[T]) all() iter.Seq2[uint32, T] {
	return func(yield func(uint32, T) bool) {
		var none T
		for i, v := range t.slots {
			if v != none && !yield(uint32(i+1), v) {
				return
			}
		}
	}
}
