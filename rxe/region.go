package rxe

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"io"
	"strings"
	"sync"
	"unsafe"

	"github.com/gorxe/gorxe/rxe/trace"
)

// Access is a set of rights to memory. Reading it locally needs none.
type Access uint32

// The rights. In an MR, AccessRemoteWrite and AccessRemoteAtomic need AccessLocalWrite.
const (
	AccessLocalWrite   Access = 1 << 0
	AccessRemoteWrite  Access = 1 << 1
	AccessRemoteRead   Access = 1 << 2
	AccessRemoteAtomic Access = 1 << 3
	// AccessBindMW allows memory windows to be bound to an MR.
	AccessBindMW Access = 1 << 4
	// AccessZeroBased gives the first byte the address 0.
	AccessZeroBased Access = 1 << 5
	// AccessFlushGlobal and AccessFlushPersistent allow a peer's [OpFlush] with that
	// placement type. In an MR or MW, the second needs a [PersistentMemory].
	AccessFlushGlobal     Access = 1 << 8
	AccessFlushPersistent Access = 1 << 9

	// AccessRemote is every kind of remote access to data. It has neither right to flush.
	AccessRemote = AccessRemoteWrite | AccessRemoteRead | AccessRemoteAtomic
)

const (
	accessFlush   = AccessFlushGlobal | AccessFlushPersistent
	accessOfPeers = AccessRemote | accessFlush
	accessKnown   = AccessLocalWrite | AccessBindMW | AccessZeroBased | accessOfPeers
	accessChanges = AccessRemoteWrite | AccessRemoteAtomic
)

// String returns the names of the rights, such as "LocalWrite|RemoteRead".
func (a Access) String() string {
	if a == 0 {
		return "LocalRead"
	}
	return strings.Join(flagNames(uint32(a), []string{
		"LocalWrite", "RemoteWrite", "RemoteRead", "RemoteAtomic", "BindMW", "ZeroBased", 8: "FlushGlobal", "FlushPersistent",
	}), "|")
}

// Memory is registered memory that is not a Go slice, such as another process's.
// Offsets count from the start of the registration. The device copies up to
// 64 KiB at a time, under its locks, so the methods must not call it or keep the
// slice. Reads may overlap each other, and a write overlaps no other call for the same
// MR. An error fails the request that needed the bytes. See also [VectorMemory].
type Memory interface {
	io.ReaderAt
	io.WriterAt
}

// NextKey returns key with its low byte, which the program chooses, counted up.
// It makes the key for the next bind or fast registration.
func NextKey(key uint32) uint32 { return key&^0xff | (key+1)&0xff }

// region is what a key names: an MR, or a window into one.
type region struct {
	obj object
	// revocable says that an invalidation applies: a type 2 window or a fast registration.
	revocable bool
	isWindow  bool

	mu      sync.RWMutex
	pd      *PD
	key     uint32
	gone    bool // closed
	extent       // zero while the key gives access to nothing
	windows int  // bound to this MR

	// A bound window starts at offset in target. One of type 2 serves only qp.
	target *region
	offset uint64
	qp     *QP
}

// extent is a range of addresses, the rights to it and, in an MR, its storage.
type extent struct {
	valid  bool
	addr   uint64
	length uint64
	access Access
	bytes  []byte
	mem    Memory // in place of bytes
	// syncErr is the first failure to make mem persistent.
	syncErr error
	unpin   func() // set while bytes count against RLIMIT_MEMLOCK
}

// programAddr returns the address that one of the extent's bytes has in its program.
func (e *extent) programAddr(offset uint64) uint64 {
	if e.mem == nil {
		return uint64(uintptr(unsafe.Pointer(&e.bytes[offset])))
	}
	return e.addr + offset
}

func (e *extent) contains(addr, n uint64) bool {
	return addr >= e.addr && n <= e.length && addr-e.addr <= e.length-n
}

// addRegion gives r an unpredictable key and makes it an object of pd.
func (pd *PD) addRegion(r *region, kind trace.Kind, owner io.Closer) error {
	d := pd.Device()
	d.mu.Lock()
	err := d.adoptLocked(&r.obj, kind, owner, &pd.obj)
	if err == nil {
		for r.pd = pd; r.key>>8 == 0 || d.regions[r.key>>8] != nil; {
			r.key = uint32(random())
		}
		d.regions[r.key>>8] = r
	}
	key := r.key
	d.mu.Unlock()
	if err == nil {
		r.obj.traceCall(trace.Event{Name: trace.ObjectCreate, Key: key})
	}
	return err
}

func random() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // it cannot fail
	return binary.LittleEndian.Uint64(b[:])
}

func (r *region) close() error {
	r.mu.Lock()
	if r.windows > 0 {
		defer r.mu.Unlock()
		return r.boundErrorLocked()
	}
	first, key := !r.gone, r.key
	r.revokeLocked()
	r.gone = true
	r.mu.Unlock()
	if !first {
		return nil
	}
	d := r.obj.dev
	d.mu.Lock()
	delete(d.regions, key>>8)
	d.mu.Unlock()
	_, err := r.obj.release()
	r.obj.traceCall(trace.Event{Name: trace.ObjectDestroy, Key: key})
	return err
}

func (r *region) boundErrorLocked() error {
	return errorOf(ErrBusy, fmt.Errorf("%d memory windows are bound to the MR: unbind or close them first", r.windows))
}

// revokeLocked ends all access through the key.
func (r *region) revokeLocked() {
	if t := r.target; t != nil {
		t.mu.Lock() // which also waits for a copy through the window
		t.windows--
		t.mu.Unlock()
	}
	r.releasePin()
	r.extent, r.target, r.offset, r.qp = extent{}, nil, 0, nil
}

func (r *region) currentKey() uint32 {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.key
}
