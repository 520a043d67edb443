package ulp

import (
	"bytes"
	"errors"
	"slices"
	"sync"

	"github.com/gorxe/gorxe/rxe"
)

// Window is memory that the peer writes its answers to. It knows which bytes were
// written, so that data which never came cannot pass for zeros.
type Window struct {
	mr *rxe.MR

	mu      sync.Mutex
	data    []byte
	written []bool
}

// NewWindow registers size bytes, until the channel closes.
func (c *Channel) NewWindow(size int) (w *Window, err error) {
	const addr = 1 << 32 // any but 0, which some targets take for "none"
	w = &Window{data: make([]byte, size), written: make([]bool, size)}
	if w.mr, err = c.conn.PD().RegisterMemory(w, addr, uint64(size), rxe.AccessLocalWrite|rxe.AccessRemoteWrite); err != nil {
		return nil, err
	}
	c.windows = append(c.windows, w)
	return w, nil
}

// Remote returns the address and key of the first byte.
func (w *Window) Remote() rxe.Remote { return w.mr.Remote(0) }

// Take returns what the peer has written since the last call, up to the first gap
// and at most limit bytes.
func (w *Window) Take(limit int) []byte {
	w.mu.Lock()
	defer w.mu.Unlock()
	if gap := slices.Index(w.written[:limit], false); gap >= 0 {
		limit = gap
	}
	clear(w.written)
	return bytes.Clone(w.data[:limit])
}

// WriteAt is for the device.
func (w *Window) WriteAt(p []byte, offset int64) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for i := range p {
		w.written[int(offset)+i] = true
	}
	return copy(w.data[offset:], p), nil
}

// ReadAt is for the device, which the window's rights give no cause to call it.
func (w *Window) ReadAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }
