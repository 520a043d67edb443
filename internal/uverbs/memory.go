package uverbs

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/procmem"
	"github.com/gorxe/gorxe/rxe"
)

// programMemory is registered memory of a program.
type programMemory struct {
	*procmem.Region
	dev *rxe.Device
	mr  atomic.Pointer[rxe.MR] // once it is registered
}

var _ rxe.Memory = (*programMemory)(nil)

func (m *programMemory) ReadAt(b []byte, offset int64) (int, error) {
	n, err := m.Space().Read([]procmem.Piece{{Region: m.Region, Offset: uint64(offset), Data: b}})
	return n * len(b), m.explain(err)
}

func (m *programMemory) WriteAt(b []byte, offset int64) (int, error) {
	n, err := m.Space().Write([]procmem.Piece{{Region: m.Region, Offset: uint64(offset), Data: b}})
	return n * len(b), m.explain(err)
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
