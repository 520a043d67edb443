package perf

import (
	"io"
	"slices"

	"github.com/gorxe/gorxe/internal/osmem"
	"github.com/gorxe/gorxe/rxe"
)

// buffers is what the connections of a run share at one end.
type buffers struct {
	pd  *rxe.PD
	cq  *rxe.CQ
	mr  *rxe.MR
	buf []byte

	closers []io.Closer
}

func (b *buffers) open(dev *rxe.Device, size int, access rxe.Access) (err error) {
	if b.pd, err = dev.AllocPD(); err != nil {
		return err
	}
	b.closers = append(b.closers, b.pd)
	if b.cq, err = dev.CreateCQ(rxe.MaxDepth); err != nil {
		return err
	}
	b.closers = append(b.closers, b.cq)
	memory, err := osmem.Alloc(size)
	if err != nil {
		return err
	}
	b.closers, b.buf = append(b.closers, memory), memory.Bytes
	// Pages that were never written all map the kernel's one page of zeros, which
	// would be read from the processor's cache and flatter the result.
	// One long copy could not be preempted, and would stall the device.
	fill := slices.Repeat([]byte{0xa5}, min(size, patternLen))
	for part := range slices.Chunk(b.buf, len(fill)) {
		copy(part, fill)
	}
	if b.mr, err = b.pd.RegisterMR(b.buf, access); err != nil {
		return err
	}
	b.closers = append(b.closers, b.mr)
	return nil
}

// close closes the latest first, so that nothing is in use when its turn comes.
func (b *buffers) close() {
	for _, c := range slices.Backward(b.closers) {
		_ = c.Close()
	}
	osmem.Trim()
}
