// Package private is what gorxe's public packages share with its own and not with users.
package private

// Methods gives an exported type methods, or a value, that only this module can reach.
// The type embeds it under an unexported alias, and [Set] fills it in.
type Methods[T any] struct{ methods T }

func (m *Methods[T]) private() *T { return &m.methods }

// Holder is a type that embeds [Methods].
type Holder[T any] interface{ private() *T }

// Set gives h its private methods.
func Set[T any](h Holder[T], methods T) { *h.private() = methods }

// Of returns the private methods of h.
func Of[T any](h Holder[T]) T { return *h.private() }
