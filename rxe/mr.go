package rxe

import (
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/gorxe/gorxe/rxe/trace"
)

// MR is a memory region. Its key serves for both local and remote access.
// [PD.RegisterMR], [PD.RegisterMemory] and [PD.AllocMR] make one. It is safe for
// concurrent use.
//
// A completion orders the device's access to a buffer with the program's. Where
// there is none, as when polling memory that a peer writes, use ReadAt and WriteAt.
//
//	remote := mr.Remote(4) // which a program would send to its peer
//	...
//	err := qp.PostSend(rxe.SendWR{Op: rxe.OpRead, SGL: []rxe.SGE{local.SGE(0, 3)}, Remote: remote})
type MR struct {
	region region
}

// RegisterMR registers buf, which the device may touch until [MR.Close] returns.
// The region's address is random, not that of buf, and a multiple of 4096.
func (pd *PD) RegisterMR(buf []byte, access Access) (*MR, error) {
	return pd.register(sliceExtent(buf, access))
}

// RegisterMemory registers length bytes of mem under the addresses from addr on.
// The device may call mem until [MR.Close] returns.
func (pd *PD) RegisterMemory(mem Memory, addr, length uint64, access Access) (*MR, error) {
	if mem == nil {
		return nil, invalid(errors.New("RegisterMemory needs a Memory"))
	}
	return pd.register(extent{valid: true, addr: addr, length: length, access: access, mem: mem})
}

func sliceExtent(buf []byte, access Access) extent {
	const base, span = 1 << 46, 1<<46 - 4096 // a plausible address in user space
	return extent{valid: true, addr: base | random()&span, length: uint64(len(buf)), access: access, bytes: buf}
}

func (pd *PD) register(e extent) (*MR, error) {
	if err := e.prepare(); err != nil {
		return nil, err
	}
	if err := pd.pin(&e); err != nil {
		return nil, err
	}
	mr, err := pd.addMR(&MR{region{extent: e}})
	if err != nil {
		e.releasePin()
	}
	return mr, err
}

// AllocMR makes a region for fast registration. It covers nothing until an
// [OpRegisterMR] request has run, and again after an invalidation.
func (pd *PD) AllocMR() (*MR, error) { return pd.addMR(&MR{region{revocable: true}}) }

func (pd *PD) addMR(mr *MR) (*MR, error) {
	if err := pd.addRegion(&mr.region, trace.KindMR, mr); err != nil {
		return nil, err
	}
	return mr, nil
}

// prepare checks the extent of an MR, and applies AccessZeroBased.
func (e *extent) prepare() error {
	if e.access&AccessZeroBased != 0 {
		e.addr = 0
	}
	switch {
	case e.access&^accessKnown != 0:
		return invalid(fmt.Errorf("unknown access flags %v", e.access&^accessKnown))
	case e.access&accessChanges != 0 && e.access&AccessLocalWrite == 0:
		return invalid(fmt.Errorf("access %v needs AccessLocalWrite too", e.access&accessChanges))
	case e.length > math.MaxInt64 || e.addr+e.length < e.addr:
		return invalid(fmt.Errorf("%d bytes at %#x pass the end of the address space", e.length, e.addr))
	}
	if err := e.checkPersistent(e.access); err != nil {
		return invalid(err)
	}
	return nil
}

// Key returns the region's local and remote key.
func (mr *MR) Key() uint32 { return mr.region.currentKey() }

// Addr returns the address of the region's first byte.
func (mr *MR) Addr() uint64 { return mr.Remote(0).Addr }

// Len returns the region's size in bytes.
func (mr *MR) Len() int {
	mr.region.mu.RLock()
	defer mr.region.mu.RUnlock()
	return int(mr.region.length)
}

// SGE names length bytes from offset on. A range that is not within the region
// fails the request that uses it.
func (mr *MR) SGE(offset, length int) SGE {
	at := mr.Remote(offset)
	if length < 0 || int64(length) > math.MaxUint32 {
		return SGE{Addr: at.Addr, Length: math.MaxUint32, LKey: at.RKey} // longer than any message
	}
	return SGE{Addr: at.Addr, Length: uint32(length), LKey: at.RKey}
}

// Remote returns what a peer needs to reach the byte at offset.
func (mr *MR) Remote(offset int) Remote {
	mr.region.mu.RLock()
	defer mr.region.mu.RUnlock()
	return Remote{Addr: mr.region.addr + uint64(offset), RKey: mr.region.key}
}

// ReadAt copies from the region, and never sees part of a packet or an atomic.
func (mr *MR) ReadAt(p []byte, offset int64) (int, error) {
	mr.region.mu.RLock()
	defer mr.region.mu.RUnlock()
	return mr.copyLocked(p, offset, false)
}

// WriteAt copies to the region, whatever its rights. No packet sees part of it.
func (mr *MR) WriteAt(p []byte, offset int64) (int, error) {
	mr.region.mu.Lock()
	defer mr.region.mu.Unlock()
	return mr.copyLocked(p, offset, true)
}

func (mr *MR) copyLocked(p []byte, offset int64, write bool) (int, error) {
	r := &mr.region
	switch {
	case r.gone:
		return 0, closedError("the MR")
	case offset < 0 || write && !r.contains(r.addr+uint64(offset), uint64(len(p))):
		return 0, invalid(fmt.Errorf("%d bytes at offset %d are outside the MR's %d", len(p), offset, r.length))
	case uint64(offset) > r.length:
		return 0, io.EOF
	}
	n := int(min(uint64(len(p)), r.length-uint64(offset)))
	if err := r.copyLocked(p[:n], uint64(offset), write); err != nil {
		return 0, err
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// MRChange lists what [MR.Reregister] changes. Nil fields stay as they are.
type MRChange struct {
	PD     *PD
	Access *Access
	// Buf, or else Memory with Addr and Length, replaces the region's memory. Once
	// Reregister returns, the device may touch the new memory and never the old.
	Buf          []byte
	Memory       Memory
	Addr, Length uint64
}

// Reregister changes a region and keeps its key. If it fails, nothing has changed.
func (mr *MR) Reregister(c MRChange) error {
	r := &mr.region
	r.mu.Lock()
	defer r.mu.Unlock()
	e := r.extent
	switch {
	case r.gone:
		return closedError("the MR")
	case r.revocable:
		return invalid(errors.New("an MR from AllocMR changes through OpRegisterMR, not Reregister"))
	case r.windows > 0:
		return r.boundErrorLocked()
	case c.Buf != nil:
		e = sliceExtent(c.Buf, e.access)
	case c.Memory != nil:
		e = extent{valid: true, addr: c.Addr, length: c.Length, access: e.access, mem: c.Memory}
	}
	if c.Access != nil {
		e.access = *c.Access
	}
	if err := e.prepare(); err != nil {
		return err
	}
	if c.Buf != nil || c.Memory != nil {
		if err := r.pd.pin(&e); err != nil {
			return err
		}
		defer func() { e.releasePin() }() // by then that of the extent that is not in force
	}
	if c.PD != nil {
		if err := r.moveLocked(c.PD); err != nil {
			return err
		}
	}
	r.extent, e = e, r.extent
	return nil
}

func (r *region) moveLocked(pd *PD) error {
	d := r.obj.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkUsableLocked(&pd.obj); err != nil {
		return err
	}
	r.pd.obj.users--
	pd.obj.users++
	r.pd, r.obj.uses = pd, []*object{&pd.obj}
	return nil
}

// Close deregisters the region. Once it returns, the device never touches the
// memory again. It fails with [ErrBusy] while windows are bound to the region.
func (mr *MR) Close() error { return mr.region.close() }

// Registration is what an [OpRegisterMR] request does.
type Registration struct {
	// MR comes from [PD.AllocMR], and covers nothing when the request runs.
	MR *MR
	// Buf is not copied. The device may touch it until the key is invalidated or the
	// MR is closed.
	Buf []byte
	// Addr is the address that the first byte of Buf gets.
	Addr   uint64
	Access Access
	// Key is the MR's new key, which may differ from the old in its low byte only.
	// See [NextKey].
	Key uint32
}

// registerOp is a Registration in a send queue.
type registerOp struct {
	Registration
	pd *PD
}

func (op *registerOp) Run() error {
	r := &op.MR.region
	e := extent{valid: true, addr: op.Addr, length: uint64(len(op.Buf)), access: op.Access, bytes: op.Buf}
	if err := e.prepare(); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.revocable {
		return errors.New("fast registration needs an MR from AllocMR")
	}
	if err := r.checkRekeyLocked(op.pd, op.Key); err != nil {
		return err
	}
	r.extent, r.key = e, op.Key
	return nil
}

// checkRekeyLocked checks that a QP of pd may give the region a new meaning.
func (r *region) checkRekeyLocked(pd *PD, key uint32) error {
	kind := r.obj.id.Kind
	switch {
	case r.gone:
		return closedError("the " + string(kind))
	case r.pd != pd:
		return fmt.Errorf("the %s and the QP are in different PDs", kind)
	case r.revocable && r.valid:
		return fmt.Errorf("the %s's key %#x is still valid: invalidate it first", kind, r.key)
	case key>>8 != r.key>>8:
		return fmt.Errorf("the new key %#x must differ from %#x in its low byte only", key, r.key)
	}
	return nil
}
