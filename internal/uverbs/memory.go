package uverbs

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/procmem"
	"github.com/gorxe/gorxe/rxe"
)

// programMemory is registered memory of a program.
type programMemory struct {
	*procmem.Region
	dev   *rxe.Device
	mr    atomic.Pointer[rxe.MR] // once it is registered
	unpin func()
}

func (m *programMemory) Release() {
	m.unpin()
	m.Region.Release()
}

var _ rxe.VectorMemory = (*programMemory)(nil)

func (m *programMemory) ReadAt(b []byte, offset int64) (int, error) {
	return m.ReadParts([]rxe.MemoryPart{{Offset: offset, Data: b}})
}

func (m *programMemory) WriteAt(b []byte, offset int64) (int, error) {
	return m.WriteParts([]rxe.MemoryPart{{Offset: offset, Data: b}})
}

func (m *programMemory) ReadParts(parts []rxe.MemoryPart) (int, error) {
	return m.copyParts(parts, (*procmem.Space).Read)
}

func (m *programMemory) WriteParts(parts []rxe.MemoryPart) (int, error) {
	return m.copyParts(parts, (*procmem.Space).Write)
}

var sparePieces = sync.Pool{New: func() any { return new([]procmem.Piece) }}

func (m *programMemory) copyParts(parts []rxe.MemoryPart, move func(*procmem.Space, []procmem.Piece) (int, error)) (n int, err error) {
	pieces, _ := sparePieces.Get().(*[]procmem.Piece)
	for _, part := range parts {
		*pieces = append(*pieces, procmem.Piece{Region: m.Region, Offset: uint64(part.Offset), Data: part.Data})
	}
	done, err := move(m.Space(), *pieces)
	clear(*pieces)
	*pieces = (*pieces)[:0]
	sparePieces.Put(pieces)
	for _, part := range parts[:done] {
		n += len(part.Data)
	}
	return n, m.explain(err)
}

// explain turns the failure of a copy into the engine's terms, and tells the checker of a stale key.
func (m *programMemory) explain(err error) error {
	switch {
	case err == nil:
	case errors.Is(err, procmem.ErrGone):
		return fmt.Errorf("the memory is gone: %w", rxe.ErrOwnerGone)
	case errors.Is(err, procmem.ErrLost):
		if mr := m.mr.Load(); mr != nil {
			private.Of(m.dev).TraceStale(mr, err)
		}
	}
	return err
}
