package rxe

import (
	"errors"
	"fmt"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// Placement is a set of guarantees that an [OpFlush] asks for.
type Placement uint8

// The placement types. The peer's QP and region need the right of the same name.
const (
	// FlushGlobal makes the data visible to every reader of the peer's memory.
	FlushGlobal Placement = roce.FlushGlobal
	// FlushPersistent makes the data survive the peer's loss of power.
	FlushPersistent Placement = roce.FlushPersistent
)

// Flush is what an [OpFlush] request asks for. Its completion says that the QP's
// earlier writes to the range have that placement. A gorxe peer executes no later
// request before then.
//
// A FLUSH counts against the depth for READs and atomics. [QP.Connect] gives a QP both rights
// to flush, and so does the connection manager if the QP has responder resources. A gorxe peer
// answers [FlushGlobal] at once. For [FlushPersistent] it first calls [PersistentMemory.Sync],
// so the QP's timeout must outlast that. If Sync fails, the status is REM_OP_ERR.
type Flush struct {
	// Length is the size of the range, which starts at [SendWR.Remote].
	Length uint32
	// Placement has one or both types.
	Placement Placement
	// WholeRegion flushes all that the key names, whatever the range.
	WholeRegion bool
}

func (f Flush) check() error {
	switch {
	case f.Placement == 0 || f.Placement&^(FlushGlobal|FlushPersistent) != 0:
		return fmt.Errorf("a FLUSH needs the placement type FlushGlobal, FlushPersistent or both, not %#x", uint8(f.Placement))
	case int64(f.Length) > MaxMessage:
		return lengthError("the FLUSH is for %d bytes, and at most %d are allowed: flush the whole region", f.Length, MaxMessage)
	}
	return nil
}

// feth returns the request's FLUSH extended transport header.
func (f Flush) feth() uint32 {
	if f.WholeRegion {
		return uint32(f.Placement) | roce.FlushRegion
	}
	return uint32(f.Placement)
}

// PersistentMemory is a [Memory] that can make its contents survive a loss of power,
// such as an [os.File]. Only this kind can be registered with [AccessFlushPersistent].
type PersistentMemory interface {
	Memory
	// Sync returns once all that was written is persistent. The device receives
	// nothing meanwhile, and makes no other call for the same MR. After an error,
	// every later FLUSH of the MR for persistence fails too.
	Sync() error
}

// checkPersistent checks that the storage can honour access.
func (e *extent) checkPersistent(access Access) error {
	if _, ok := e.mem.(PersistentMemory); !ok && access&AccessFlushPersistent != 0 {
		return errors.New("the memory is not persistent, so it cannot allow FlushPersistent: that needs a PersistentMemory, such as a file")
	}
	return nil
}

// Flush has nothing to do for global visibility. Each message was committed to
// memory before the next was looked at.
func (m *qpMemory) Flush(key uint32, addr uint64, length int, access transport.Access) error {
	persist := access&transport.FlushPersistent != 0
	r, _, err := m.lock(key, addr, length, access, persist)
	if err != nil {
		return err
	}
	defer r.unlock(persist)
	if !persist {
		return nil
	}
	// A file reports a failed write-back once, and later calls succeed without the data.
	if r.syncErr == nil {
		r.syncErr = r.mem.(PersistentMemory).Sync() // registration and bind have checked the type
	}
	if r.syncErr != nil {
		return fmt.Errorf("%w: %w", transport.ErrNotPersisted, r.syncErr)
	}
	return nil
}
