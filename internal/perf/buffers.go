package perf

import (
	"io"
	"slices"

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
	// Pages that were never written all map the kernel's one page of zeros, which
	// would be read from the processor's cache and flatter the result.
	b.buf = slices.Repeat([]byte{0xa5}, size)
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
}
