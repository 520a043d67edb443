// Package osmem gives memory back to the operating system.
//
// Go's collector lets the heap grow to twice what is in use, and an idle process
// keeps that for minutes. So large buffers live outside the heap, and the heap is
// trimmed after work that has filled it.
package osmem

import "fmt"

// smallBuffer is the most that is not worth a mapping.
const smallBuffer = 16 << 10

// Buffer is zeroed memory that goes back to the system when it is closed.
type Buffer struct {
	// Bytes must not be used after Close, so close a region that covers it first.
	Bytes []byte
}

// Alloc returns a buffer of size bytes.
func Alloc(size int) (*Buffer, error) {
	if size <= smallBuffer {
		return &Buffer{make([]byte, size)}, nil
	}
	b, err := mapPages(size)
	if err != nil {
		return nil, fmt.Errorf("cannot get %d bytes of memory: %w", size, err)
	}
	return &Buffer{b}, nil
}

// Close frees the buffer. It may be called twice.
func (b *Buffer) Close() error {
	bytes := b.Bytes
	if b.Bytes = nil; len(bytes) <= smallBuffer {
		return nil
	}
	return unmapPages(bytes)
}
