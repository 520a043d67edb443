// Package recent is a map that forgets, for histories that must stay bounded.
package recent

// Size is how many entries a Map is sure to keep.
const Size = 4096

// Map keeps at least the last Size entries that were put, and at most twice as many.
// The zero value is ready.
type Map[K comparable, V any] struct{ young, old map[K]V }

// Put sets the value of a key.
func (r *Map[K, V]) Put(key K, value V) {
	if r.young == nil || len(r.young) >= Size {
		r.young, r.old = map[K]V{}, r.young
	}
	r.young[key] = value
}

// Get returns the value of a key, and whether the map still has it.
func (r *Map[K, V]) Get(key K) (V, bool) {
	value, ok := r.young[key]
	if !ok {
		value, ok = r.old[key]
	}
	return value, ok
}

// Remove forgets a key.
func (r *Map[K, V]) Remove(key K) {
	delete(r.young, key)
	delete(r.old, key)
}
