// Package ring is the queue behind work queues and completion queues. It grows
// on demand, so that a deep queue costs nothing until it is used, and keeps its
// slots, so that steady use allocates nothing.
package ring

import "math/bits"

// Ring is a FIFO whose slots are named by positions that count up for ever,
// modulo 2³². A slot keeps its content after Pop, until Push reuses it.
// The zero value is empty.
type Ring[T any] struct {
	slots      []T // a power of two of them
	head, tail uint32
}

// Len returns the number of entries.
func (r *Ring[T]) Len() int { return int(r.tail - r.head) }

// Head returns the position of the oldest entry.
func (r *Ring[T]) Head() uint32 { return r.head }

// Tail returns the position that the next Push fills.
func (r *Ring[T]) Tail() uint32 { return r.tail }

// At returns the slot at a position. The pointer is valid until the next Push.
func (r *Ring[T]) At(position uint32) *T { return &r.slots[position&uint32(len(r.slots)-1)] }

// Push adds an entry and returns its slot, which holds whatever it held before.
func (r *Ring[T]) Push() *T {
	r.Reserve(r.Len() + 1)
	r.tail++
	return r.At(r.tail - 1)
}

// Reserve makes room for n entries, which must be at least 1.
func (r *Ring[T]) Reserve(n int) {
	if n <= len(r.slots) {
		return
	}
	old := *r
	r.slots = make([]T, 1<<bits.Len(uint(n-1)))
	for p := r.head; p != r.tail; p++ {
		*r.At(p) = *old.At(p)
	}
}

// Pop removes the oldest entry, which must exist, and returns its slot.
func (r *Ring[T]) Pop() *T {
	r.head++
	return r.At(r.head - 1)
}

// Clear removes every entry.
func (r *Ring[T]) Clear() { r.head = r.tail }
