package check

// historySize is how many entries a history is sure to keep.
const historySize = 4096

// recent is a map that forgets: it keeps at least the last historySize entries
// that were put, and at most twice as many. The zero value is ready.
type recent[K comparable, V any] struct{ young, old map[K]V }

func (r *recent[K, V]) put(key K, value V) {
	if r.young == nil || len(r.young) >= historySize {
		r.young, r.old = map[K]V{}, r.young
	}
	r.young[key] = value
}

func (r *recent[K, V]) get(key K) (V, bool) {
	value, ok := r.young[key]
	if !ok {
		value, ok = r.old[key]
	}
	return value, ok
}

func (r *recent[K, V]) remove(key K) {
	delete(r.young, key)
	delete(r.old, key)
}
