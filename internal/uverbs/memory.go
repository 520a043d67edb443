package uverbs

import (
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
	"github.com/gorxe/gorxe/rxe"
)

// addressSpace is a process's /proc/PID/mem, shared by its regions in one context.
type addressSpace struct {
	file *os.File
	refs int // guarded by the context's lock
}

func (a *addressSpace) release() {
	if a == nil {
		return
	}
	a.refs--
	if a.refs == 0 {
		_ = a.file.Close()
	}
}

// programMemory is registered memory of a program.
type programMemory struct {
	space    *addressSpace
	start    int64
	writable bool
}

var _ rxe.Memory = programMemory{}

func (m programMemory) ReadAt(b []byte, offset int64) (int, error) {
	n, err := m.space.file.ReadAt(b, m.start+offset)
	return n, m.explain(err, offset+int64(n))
}

func (m programMemory) WriteAt(b []byte, offset int64) (int, error) {
	n, err := shm.WriteOrdered(m.space.file, b, m.start+offset)
	return n, m.explain(err, offset+int64(n))
}

func (m programMemory) explain(err error, offset int64) error {
	if err == nil {
		return nil
	}
	// A process loses its memory before its files are closed. The whole of
	// /proc/PID/mem is empty from then on, whereas an unmapped page gives EIO.
	if _, probe := m.space.file.ReadAt(make([]byte, 1), m.start); errors.Is(probe, io.EOF) {
		return fmt.Errorf("the memory at %#x is gone: %w", m.start+offset, rxe.ErrOwnerGone)
	}
	return fmt.Errorf("the memory at %#x was unmapped while it was registered (%w)", m.start+offset, err)
}

// region is the driverData of an MR, or of an MW, which has no memory.
type region struct {
	c      *verbsContext
	index  uint32 // the part of the key that never changes
	memory programMemory
	access uint32
}

func keyIndex(key uint32) uint32 { return key >> 8 }

func (r *region) free(bool) {
	delete(r.c.keys, r.index)
	r.memory.space.release()
}

// takeMemory returns the memory that a registration names. The caller releases its space.
func (c *verbsContext) takeMemory(r abi.Range, request *Request) (programMemory, error) {
	if f := request.Descriptor; f != nil {
		c.space.release()
		c.space, request.Descriptor = &addressSpace{file: f, refs: 1}, nil
	}
	switch page := uint64(os.Getpagesize()); {
	case c.space == nil:
		return programMemory{}, failf(syscall.EINVAL, "the registration came without the program's memory")
	case r.Length == 0 || r.Start>>62 != 0 || r.Length>>62 != 0:
		return programMemory{}, failf(syscall.EINVAL, "%d bytes at %#x cannot be registered", r.Length, r.Start)
	case r.Start%page != r.IOVA%page:
		return programMemory{}, failf(syscall.EINVAL, "the address %#x and the IOVA %#x differ within a page", r.Start, r.IOVA)
	}
	c.space.refs++
	return programMemory{c.space, int64(r.Start), request.Writable}, nil
}

// accessHints are the access flags that a device may ignore: that for huge pages, and
// the optional ones, such as relaxed ordering.
const accessHints = 1<<7 | 0x3ff<<20

// decodeAccess returns the engine's flags for those of a registration.
func decodeAccess(flags uint32, m programMemory) (rxe.Access, error) {
	const onDemand = 1 << 6
	switch {
	case flags&onDemand != 0:
		return 0, failf(syscall.EOPNOTSUPP, "the device has no on-demand paging")
	case rxe.Access(flags)&rxe.AccessFlushPersistent != 0:
		return 0, failf(syscall.EINVAL, "IBV_ACCESS_FLUSH_PERSISTENT needs persistent memory, and the device cannot make a program's so")
	case flags&abi.AccessWrites != 0 && !m.writable:
		return 0, failf(syscall.EFAULT, "the memory at %#x is not all writable, which the access flags need", m.start)
	}
	return rxe.Access(flags &^ accessHints), nil
}

func (c *verbsContext) regMR(cmd command, r abi.RegMRRequest) (Reply, error) {
	pd, _, err := find[*rxe.PD](c, r.PD)
	if err != nil {
		return Reply{}, err
	}
	memory, err := c.takeMemory(r.Range, cmd.request)
	if err != nil {
		return Reply{}, err
	}
	var mr *rxe.MR
	access, err := decodeAccess(r.Access, memory)
	if err == nil {
		mr, err = pd.RegisterMemory(memory, r.IOVA, r.Length, access)
	}
	if err != nil {
		memory.space.release()
		return Reply{}, err
	}
	o := c.addRegion(mr, mr.Key(), &region{memory: memory, access: r.Access})
	return Reply{Data: abi.Encode(abi.RegMRReply{Handle: o.handle, LKey: mr.Key(), RKey: mr.Key()})}, nil
}

func (c *verbsContext) addRegion(engine io.Closer, key uint32, own *region) *object {
	own.c, own.index = c, keyIndex(key)
	o := c.add(engine, own, 0)
	c.keys[own.index] = o
	return o
}

func (c *verbsContext) reregMR(cmd command, r abi.ReregMRRequest) (Reply, error) {
	mr, o, err := find[*rxe.MR](c, r.Handle)
	if err != nil {
		return Reply{}, err
	}
	if r.Flags == 0 || r.Flags&^(abi.ReregRange|abi.ReregPD|abi.ReregAccess) != 0 {
		return Reply{}, failf(syscall.EINVAL, "the flags %#x name no change that is possible", r.Flags)
	}
	var change rxe.MRChange
	if r.Flags&abi.ReregPD != 0 {
		if change.PD, _, err = find[*rxe.PD](c, r.PD); err != nil {
			return Reply{}, err
		}
	}
	own, _ := o.own.(*region)
	next := *own
	if r.Flags&abi.ReregAccess != 0 {
		next.access = r.Access
	}
	if r.Flags&abi.ReregRange == 0 {
		next.memory.space.refs++
	} else {
		if next.memory, err = c.takeMemory(r.Range, cmd.request); err != nil {
			return Reply{}, err
		}
		change.Memory, change.Addr, change.Length = next.memory, r.IOVA, r.Length
	}
	access, err := decodeAccess(next.access, next.memory)
	change.Access = &access
	if err == nil {
		err = mr.Reregister(change)
	}
	if err == nil {
		*own, next = next, *own
	}
	// Whichever of the two registrations is not in force gives up its address space.
	next.memory.space.release()
	return Reply{Data: abi.Encode([]uint32{mr.Key(), mr.Key()})}, err
}

func (c *verbsContext) allocMW(_ command, r abi.AllocMWRequest) (Reply, error) {
	pd, _, err := find[*rxe.PD](c, r.PD)
	if err != nil {
		return Reply{}, err
	}
	mw, err := pd.AllocMW(rxe.MWType(r.Type))
	if err != nil {
		return Reply{}, err
	}
	o := c.addRegion(mw, mw.Key(), new(region))
	return Reply{Data: abi.Encode([]uint32{o.handle, mw.Key()})}, nil
}
