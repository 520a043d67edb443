//go:build !unix

package osmem

// The commands that serve clients do not run here, so the heap will do.

func mapPages(size int) ([]byte, error) { return make([]byte, size), nil }

func unmapPages([]byte) error { return nil }
