package attach

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/spin"
)

// Bell is one end of a socket pair, by which the writer of a ring wakes its reader.
// One goroutine waits on it at a time.
type Bell struct {
	conn *net.UnixConn
	raw  syscall.RawConn
	ring func(fd uintptr) // bound once, so as not to allocate
	buf  [64]byte

	parked, woken atomic.Bool
	wakes         chan struct{}
	closed        chan struct{}

	spins spin.Budget
}

// newBell takes the socket from f, and closes that.
func newBell(f *os.File) (*Bell, error) {
	defer f.Close()
	conn, err := net.FileConn(f)
	if err != nil {
		return nil, err
	}
	b := &Bell{ring: ringBell, wakes: make(chan struct{}, 1), closed: make(chan struct{})}
	if b.conn, _ = conn.(*net.UnixConn); b.conn == nil {
		return nil, errors.Join(errors.New("the doorbell is no Unix socket"), conn.Close())
	}
	b.raw, err = b.conn.SyscallConn()
	return b, err
}

// Ring wakes the other end. It never waits: a full socket is wake-up enough.
func (b *Bell) Ring() { _ = b.raw.Control(b.ring) }

// Await waits for the other end to ring, or for Wake. It reports false if either end is closed.
// Each side sets its own flag before it reads the other's, so no wake-up is lost.
func (b *Bell) Await() bool {
	b.parked.Store(true)
	defer b.parked.Store(false)
	for !b.woken.Swap(false) {
		if _, err := b.conn.Read(b.buf[:]); !errors.Is(err, os.ErrDeadlineExceeded) {
			return err == nil
		}
		_ = b.conn.SetReadDeadline(time.Time{}) // fails only after Close
	}
	return true
}

// AwaitWake waits for Wake or Close alone.
func (b *Bell) AwaitWake() {
	select {
	case <-b.wakes:
	case <-b.closed:
	}
}

// Wake ends the current wait, or the next one.
func (b *Bell) Wake() {
	if !b.woken.Swap(true) && b.parked.Load() {
		_ = b.conn.SetReadDeadline(time.Unix(1, 0)) // fails only after Close
	}
	chans.Signal(b.wakes)
}

// Spin offers the processor to other threads, and reports whether a reader whose try
// has failed should try again before it waits.
func (b *Bell) Spin(try int) bool {
	if !b.spins.Allows(try) {
		return false
	}
	b.spins.Yield()
	return true
}

// Close must be called once.
func (b *Bell) Close() error {
	close(b.closed)
	return b.conn.Close()
}
