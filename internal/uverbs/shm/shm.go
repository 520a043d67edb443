// Package shm is the system calls behind the two descriptors that a supervisor
// lends: the memory file of a context's rings, and a program's memory.
package shm

import (
	"os"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// Ring is a ring that is mapped from a memory file. It must not be used after Unmap.
type Ring struct {
	abi.Ring
	Offset uint64
	mem    []byte
}

// Span returns the bytes of the file that a ring takes, in whole pages.
func Span(g abi.Geometry) int {
	page := os.Getpagesize()
	return (g.Size() + page - 1) / page * page
}

// Mapping returns what the provider needs to map the ring.
func (r *Ring) Mapping() abi.Mapping { return abi.Mapping{Offset: r.Offset, Size: uint32(len(r.mem))} }
