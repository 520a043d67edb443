//go:build linux && (amd64 || arm64)

// Package patch edits the private memory of a running process: it finds the
// loaded objects with their symbols, imports and constants, places code in the
// padding after their text, and points imports at that code. No file changes.
//
// The package remembers nothing about a process. What it has done can be read
// from the process itself, so an edit may be repeated, a forked child inherits
// it, and execve ends it.
package patch

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/gorxe/gorxe/internal/procmem"
)

// Range is the addresses from Start up to but not including End.
type Range struct{ Start, End uint64 }

func (r Range) contains(addr uint64) bool { return r.Start <= addr && addr < r.End }

// Process is a process that is open for editing.
type Process struct {
	// Objects are the program, the loader and the libraries, in order of address.
	Objects []*Object

	mem        *os.File
	executable []Range // the private mappings that may be executed
}

// editing keeps two threads of one process from being given the same padding.
var editing sync.Mutex

// Open reads which objects a thread's process has loaded. It waits until every
// other Process is closed.
func Open(tid int) (*Process, error) {
	maps, err := procmem.Mappings(tid)
	if err != nil {
		return nil, err
	}
	p := new(Process)
	var candidates []*Object
	for _, m := range maps {
		if m.Exec && !m.Shared {
			p.executable = append(p.executable, Range{m.Start, m.End})
		}
		if m.Read && !m.Shared && m.Inode != 0 && m.Offset == 0 {
			candidates = append(candidates, &Object{Path: m.Path, File: FileID{m.Device, m.Inode}, process: p, header: m.Start})
		}
	}
	if p.mem, err = os.OpenFile("/proc/"+strconv.Itoa(tid)+"/mem", os.O_RDWR, 0); err != nil {
		return nil, err
	}
	editing.Lock()
	p.Objects = slices.DeleteFunc(candidates, func(o *Object) bool { return !o.load() })
	return p, nil
}

// Close ends the editing. Call it once.
func (p *Process) Close() {
	_ = p.mem.Close()
	editing.Unlock()
}

// Read fills b from addr.
func (p *Process) Read(addr uint64, b []byte) error {
	_, err := p.mem.ReadAt(b, int64(addr))
	return err
}

// Write stores b at addr, even in memory that the process itself cannot write.
func (p *Process) Write(addr uint64, b []byte) error {
	if _, err := p.mem.WriteAt(b, int64(addr)); err != nil {
		return fmt.Errorf("cannot change the process's memory at %#x: %w", addr, err)
	}
	return nil
}

// readArray returns nil unless there are n values at addr.
func readArray[T any](p *Process, addr, n uint64) []T {
	const most = 64 << 20 // bytes; the counts come from the process
	size := uint64(binary.Size(*new(T)))
	if n > most/size {
		return nil
	}
	raw, values := make([]byte, n*size), make([]T, n)
	if p.Read(addr, raw) != nil {
		return nil
	}
	_, _ = binary.Decode(raw, binary.LittleEndian, values)
	return values
}

func readValue[T any](p *Process, addr uint64) (value T, ok bool) {
	if values := readArray[T](p, addr, 1); values != nil {
		return values[0], true
	}
	return value, false
}

func (p *Process) isExecutable(addr uint64) bool {
	i, _ := slices.BinarySearchFunc(p.executable, addr, func(r Range, addr uint64) int { return cmp.Compare(r.End-1, addr) })
	return i < len(p.executable) && p.executable[i].contains(addr)
}

// Libc returns the C library, or nil if the process has none as an object of its own.
func (p *Process) Libc() *Object {
	for _, o := range p.Objects {
		if strings.HasPrefix(o.soname, "libc.") || strings.Contains(o.Path, "/ld-musl-") {
			return o
		}
	}
	return nil
}
