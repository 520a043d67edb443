package uverbs

import (
	"cmp"
	"io"
	"math"
	"os"
	"syscall"

	"github.com/gorxe/gorxe/internal/procmem"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

// region is the driverData of an MR, or of an MW, which has nothing but its index.
type region struct {
	c      *verbsContext
	index  uint32 // the part of the key that never changes
	memory *programMemory
	pd     *rxe.PD
	extent abi.Range
	access uint32
}

func keyIndex(key uint32) uint32 { return key >> 8 }

func (r *region) free(bool) {
	delete(r.c.keys, r.index)
	if r.memory != nil {
		r.memory.Release()
	}
}

// The access flags that the engine does not have.
const (
	accessOnDemand = 1 << 6
	accessHugeTLB  = 1 << 7
	accessOptional = 0x3ff << 20 // those that a device may ignore, such as relaxed ordering

	// accessHints mean nothing in the flags of a QP or a window, which may have them all the same.
	accessHints = accessOnDemand | accessHugeTLB | accessOptional
)

// decodeAccess returns the engine's flags for those of a registration.
func decodeAccess(flags uint32) (rxe.Access, error) {
	const known = 1<<10 - 1 | accessOptional
	access := rxe.Access(flags &^ accessHints)
	switch {
	case flags&^known != 0:
		return 0, failf(syscall.EINVAL, "the access flags %#x are unknown", flags&^known)
	case access&(rxe.AccessRemoteWrite|rxe.AccessRemoteAtomic) != 0 && access&rxe.AccessLocalWrite == 0:
		return 0, failf(syscall.EINVAL, "remote writes and atomics need IBV_ACCESS_LOCAL_WRITE too")
	case access&rxe.AccessZeroBased != 0:
		return 0, failf(syscall.EOPNOTSUPP, "IBV_ACCESS_ZERO_BASED is for windows: give ibv_reg_mr_iova the address 0 instead")
	case flags&(accessHugeTLB|accessOnDemand) == accessHugeTLB:
		return 0, failf(syscall.EOPNOTSUPP, "IBV_ACCESS_HUGETLB is only for regions with IBV_ACCESS_ON_DEMAND")
	}
	return access, nil
}

// checkPlacement follows the taking of the memory, as it does in the kernel.
func checkPlacement(access rxe.Access) error {
	if access&rxe.AccessFlushPersistent != 0 {
		return failf(syscall.EINVAL, "IBV_ACCESS_FLUSH_PERSISTENT needs persistent memory, and the device cannot make a program's so")
	}
	return nil
}

func checkIOVA(e abi.Range) error {
	if page := uint64(os.Getpagesize()); e.Start%page != e.IOVA%page {
		return failf(syscall.EINVAL, "the address %#x and the IOVA %#x differ within a page", e.Start, e.IOVA)
	}
	return nil
}

// takeMemory gives the region the memory of an extent, which the caller releases.
func (r *region) takeMemory(request *Request, e abi.Range) (err error) {
	space := request.Memory
	page, onDemand := uint64(os.Getpagesize()), r.access&accessOnDemand != 0
	if onDemand && e == (abi.Range{Length: math.MaxUint64}) { // implicit: the whole address space
		e.Length = math.MaxInt64
	}
	var taken *procmem.Region
	switch end := e.Start + e.Length; {
	case space == nil:
		return failf(syscall.EINVAL, "the registration came without the program's memory")
	case end < e.Start || end+page-1 < end:
		errno := syscall.EINVAL
		if onDemand {
			errno = syscall.EOVERFLOW
		}
		return failf(errno, "%d bytes at %#x wrap around the address space", e.Length, e.Start)
	case e.Length == 0 && e.Start%page == 0:
		return failf(syscall.EINVAL, "an empty region at the start of a page, %#x, has no page", e.Start)
	case onDemand:
		taken = space.Follow(e.Start)
	case e.Length/page > math.MaxUint32:
		return failf(syscall.EINVAL, "%d bytes are too many to register without IBV_ACCESS_ON_DEMAND", e.Length)
	default:
		if taken, err = space.Pin(e.Start, e.Length, r.access&abi.AccessWrites != 0); err != nil {
			return err
		}
	}
	unpin, err := r.pin(e.Start, e.Length, request)
	if err != nil {
		taken.Release()
		return err
	}
	r.memory, r.extent = &programMemory{Region: taken, dev: r.c.dev, unpin: unpin}, e
	return nil
}

func (c *verbsContext) regMR(cmd command, r abi.RegMRRequest) (Reply, error) {
	pd, _, pdErr := find[*rxe.PD](c, r.PD)
	access, err := decodeAccess(r.Access)
	if err = cmp.Or(checkIOVA(r.Range), pdErr, err); err != nil {
		return Reply{}, err
	}
	own := &region{c: c, pd: pd, access: r.Access}
	if err := own.takeMemory(cmd.request, r.Range); err != nil {
		return Reply{}, err
	}
	var mr *rxe.MR
	if err = checkPlacement(access); err == nil {
		mr, err = pd.RegisterMemory(own.memory, own.extent.IOVA, own.extent.Length, access)
	}
	if err != nil {
		own.memory.Release()
		return Reply{}, err
	}
	own.memory.mr.Store(mr)
	o := c.addRegion(mr, mr.Key(), own)
	return Reply{Data: abi.Encode(abi.RegMRReply{Handle: o.handle, LKey: mr.Key(), RKey: mr.Key()})}, nil
}

func (c *verbsContext) addRegion(engine io.Closer, key uint32, own *region) *object {
	own.c, own.index = c, keyIndex(key)
	o := c.add(engine, own, 0)
	c.keys[own.index] = o
	return o
}

// findMR returns nil unless key is that of an MR.
func (c *verbsContext) findMR(key uint32) (*rxe.MR, *region) {
	if o := c.keys[keyIndex(key)]; o != nil {
		if mr, ok := o.engine.(*rxe.MR); ok && mr.Key() == key {
			own, _ := o.own.(*region)
			return mr, own
		}
	}
	return nil, nil
}

func (c *verbsContext) reregMR(cmd command, r abi.ReregMRRequest) (Reply, error) {
	mr, o, err := find[*rxe.MR](c, r.Handle)
	if err != nil {
		return Reply{}, err
	}
	if r.Flags == 0 || r.Flags&^(abi.ReregRange|abi.ReregPD|abi.ReregAccess) != 0 {
		return Reply{}, failf(syscall.EINVAL, "the flags %#x name no change that is possible", r.Flags)
	}
	own, _ := o.own.(*region)
	next := *own
	if r.Flags&abi.ReregPD != 0 {
		if next.pd, _, err = find[*rxe.PD](c, r.PD); err != nil {
			return Reply{}, err
		}
	}
	if r.Flags&abi.ReregAccess != 0 {
		next.access = r.Access
	}
	access, err := decodeAccess(next.access)
	if err == nil {
		err = checkPlacement(access)
	}
	change := rxe.MRChange{PD: next.pd, Access: &access}
	switch {
	case err != nil:
		return Reply{}, err
	case r.Flags&abi.ReregRange != 0:
		if err := checkIOVA(r.Range); err != nil {
			return Reply{}, err
		}
		if err := next.takeMemory(cmd.request, r.Range); err != nil {
			return Reply{}, err
		}
		next.memory.mr.Store(mr)
		change.Memory, change.Addr, change.Length = next.memory, next.extent.IOVA, next.extent.Length
		defer func() { next.memory.Release() }() // by then that of the registration that is not in force
	case (next.access^own.access)&accessOnDemand != 0:
		return Reply{}, failf(syscall.EINVAL, "IBV_ACCESS_ON_DEMAND can change only together with the memory")
	case next.access&abi.AccessWrites != 0 && !own.memory.Writable():
		return Reply{}, failf(syscall.EFAULT, "the memory at %#x is not all writable, which the access flags need", own.extent.Start)
	}
	if err := mr.Reregister(change); err != nil {
		return Reply{}, err
	}
	*own, next = next, *own
	return Reply{Data: abi.Encode([]uint32{mr.Key(), mr.Key()})}, nil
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
