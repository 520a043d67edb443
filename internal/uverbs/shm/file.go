package shm

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// RingSpace is the size of a context's memory file when it is new. The file is
// sparse, and no offset in it is used twice, so the program cannot reach a new ring
// through a mapping that it kept. Doorbells are appended after it.
const RingSpace = 1 << 58

// windowSize is how much of the file is mapped at once. Small rings share a mapping,
// since Linux gives a process 65,530 and all programs together may have more rings.
const windowSize = 4 << 20

// ErrFull reports that no further ring can be made.
var ErrFull = errors.New("no room for a queue")

// File is a context's memory file. It is not safe for concurrent use.
type File struct {
	file     *os.File
	fd       int
	mappings *atomic.Int64 // how many more this process may make
	next     uint64        // the lowest offset that a ring has had
	newest   *window

	read, erased int64 // how far the doorbells have been
}

// window is a mapped part of the file, which lasts as long as a ring in it.
type window struct {
	offset uint64
	mem    []byte
	rings  int
}

// NewFile takes over f. Each mapping takes one from mappings while it lasts.
func NewFile(f *os.File, mappings *atomic.Int64) *File {
	return &File{file: f, fd: int(f.Fd()), mappings: mappings, next: RingSpace, read: RingSpace, erased: RingSpace}
}

// Close closes the file. Rings stay until they are freed.
func (f *File) Close() { _ = f.file.Close() }

// Ring is a ring in a memory file. It must not be used after it is freed.
type Ring struct {
	abi.Ring
	Mapping abi.Mapping
	window  *window
}

// NewRing makes a ring in a part of the file that was never used. Offsets go down, as
// the addresses from mmap do, so Linux joins the program's mappings of rings into one if
// it maps them in the order of their making. That keeps /proc/PID/maps short, which
// each registration has to read before Linux 6.11.
func (f *File) NewRing(g abi.Geometry) (*Ring, error) {
	page := os.Getpagesize()
	span := (g.Size() + page - 1) / page * page
	w := f.newest
	if w == nil || f.next-w.offset < uint64(span) {
		var err error
		if w, err = f.mapWindow(max(span, windowSize)); err != nil {
			return nil, err
		}
	}
	f.next, f.newest = f.next-uint64(span), w
	r := &Ring{abi.OpenRing(w.mem[f.next-w.offset:], g), abi.Mapping{Offset: f.next, Size: uint32(span)}, w}
	w.rings++
	r.Announce()
	return r, nil
}

func (f *File) mapWindow(size int) (*window, error) {
	if uint64(size) > f.next {
		return nil, fmt.Errorf("%w: the context has used up its file; open the device again", ErrFull)
	}
	if f.mappings.Add(-1) < 0 {
		f.mappings.Add(1)
		return nil, fmt.Errorf("%w: the queues of all programs together fill the mappings that a process may have; destroy some", ErrFull)
	}
	offset := f.next - uint64(size)
	mem, err := mapFile(f.fd, offset, size)
	if err != nil {
		f.mappings.Add(1)
		return nil, fmt.Errorf("map a queue: %w", err)
	}
	return &window{offset: offset, mem: mem}, nil
}

// Free ends a ring, which may be nil. With erase its pages go back to the system at
// once, and otherwise with the file.
func (f *File) Free(r *Ring, erase bool) {
	if r == nil {
		return
	}
	if erase {
		punch(f.fd, int64(r.Mapping.Offset), int64(r.Mapping.Size))
	}
	if r.window.rings--; r.window.rings > 0 {
		return
	}
	unmap(r.window.mem)
	f.mappings.Add(1)
	if f.newest == r.window {
		f.newest = nil
	}
}

// Appended copies into b what the program has written and [File.Consume] has not
// passed. Each write shows whole or not at all, unless b ends within it.
func (f *File) Appended(b []byte) []byte { return b[:readAt(f.fd, b, f.read)] }

// Consume passes n appended bytes, and from time to time frees the memory of those behind.
func (f *File) Consume(n int) {
	const chunk = 256 << 10
	f.read += int64(n)
	if behind := (f.read - f.erased) / chunk * chunk; behind > 0 {
		punch(f.fd, f.erased, behind)
		f.erased += behind
	}
}
