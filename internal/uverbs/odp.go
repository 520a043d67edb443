package uverbs

import (
	"syscall"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

// onDemandCaps are those of Linux's rxe, and implicit regions besides.
var onDemandCaps = abi.OnDemandCaps{
	General: abi.OnDemandExplicit | abi.OnDemandImplicit,
	RC: abi.OnDemandSend | abi.OnDemandRecv | abi.OnDemandSRQRecv |
		abi.OnDemandWrite | abi.OnDemandRead | abi.OnDemandAtomic | abi.OnDemandFlush | abi.OnDemandAtomicWrite,
	UD: abi.OnDemandSend | abi.OnDemandRecv | abi.OnDemandSRQRecv,
}

// The advice of ibv_advise_mr, and its one flag, which makes it wait.
const (
	advisePrefetch = iota
	advisePrefetchWrite
	adviseNoFault

	adviseFlush = 1
)

// adviseMR checks the ranges to prefetch. The device has no page table to fill, so only a
// request that waits does anything: it faults the pages in, and reports those that it cannot.
func (c *verbsContext) adviseMR(_ command, r abi.AdviseMRRequest) (Reply, error) {
	pd, _, err := find[*rxe.PD](c, r.PD)
	switch {
	case err != nil:
		return Reply{}, err
	case r.Flags&^adviseFlush != 0:
		return Reply{}, failf(syscall.EINVAL, "the flags %#x are unknown", r.Flags&^adviseFlush)
	case r.Advice > adviseNoFault && len(r.SGL) > 0:
		return Reply{}, failf(syscall.EOPNOTSUPP, "the advice %d is unknown", r.Advice)
	}
	for _, sge := range r.SGL {
		const needed = accessOnDemand | uint32(rxe.AccessLocalWrite)
		_, own := c.findMR(sge.LKey)
		if own == nil || own.pd != pd || own.access&needed != needed {
			return Reply{}, failf(syscall.EINVAL, "key %#x is no MR of the PD with IBV_ACCESS_ON_DEMAND and IBV_ACCESS_LOCAL_WRITE", sge.LKey)
		}
		if r.Flags == adviseFlush {
			if err := c.prefetch(own, sge, r.Advice); err != nil {
				return Reply{}, err
			}
		}
	}
	return Reply{}, nil
}

// prefetch lets go of the context's lock, since the pages may have to come from a disk.
func (c *verbsContext) prefetch(own *region, sge abi.SGE, advice uint64) error {
	e := own.extent
	offset, length := sge.Addr-e.IOVA, uint64(sge.Length)
	if offset > e.Length || length > e.Length-offset {
		return failf(syscall.EFAULT, "%d bytes at %#x are outside key %#x's %d at %#x", length, sge.Addr, sge.LKey, e.Length, e.IOVA)
	}
	if advice == adviseNoFault {
		return nil
	}
	pages := own.memory.Space().Follow(e.Start + offset)
	defer pages.Release()
	c.mu.Unlock()
	defer c.mu.Lock()
	return pages.Prefetch(length, advice == advisePrefetchWrite)
}
