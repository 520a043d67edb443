package shm

import (
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// Map maps the ring at offset, which must lie inside f.
func Map(f *os.File, offset uint64, g abi.Geometry) (*Ring, error) {
	mem, err := unix.Mmap(int(f.Fd()), int64(offset), Span(g), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map a ring: %w", err)
	}
	return &Ring{abi.OpenRing(mem, g), offset, mem}, nil
}

// Erase gives the ring's pages back to the system. They then read as zero.
func (r *Ring) Erase() { _ = unix.Madvise(r.mem, unix.MADV_REMOVE) }

// Unmap ends this process's view of the ring.
func (r *Ring) Unmap() { _ = unix.Munmap(r.mem) }

// WriteOrdered writes b at addr of a process's memory, and its last bytes last:
// programs poll those to learn that a message has arrived.
func WriteOrdered(f *os.File, b []byte, addr int64) (int, error) {
	const tail = 8
	head := max(len(b)-tail, 0)
	pieces := [2][]byte{b[:head], b[head:]}
	n, err := unix.Pwritev(int(f.Fd()), pieces[:], addr)
	if err == nil && n < len(b) {
		err = io.ErrShortWrite
	}
	return max(n, 0), err
}
