package rxe

import (
	"io"
	"maps"
	"sync"
)

// lingering has the streams of package rsocket that were closed and are still sending. No
// kernel does that for them, so the device and its connection manager wait before they close.
type lingering struct {
	mu    sync.Mutex
	conns map[io.Closer]chan struct{} // closed when the connection is
}

func (l *lingering) snapshot() map[io.Closer]chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.conns)
}

// Linger calls finish and then closes conn, in a goroutine. finish must return in bounded
// time, and at once when conn has ended.
func (d *privateDevice) Linger(conn io.Closer, finish func()) {
	l, closed := &d.lingering, make(chan struct{})
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conns == nil {
		l.conns = map[io.Closer]chan struct{}{}
	}
	l.conns[conn] = closed
	go func() {
		defer close(closed)
		finish()
		_ = conn.Close() // nobody is left to tell
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.conns, conn)
	}()
}

// AwaitLingering returns when those connections are closed.
func (d *privateDevice) AwaitLingering() {
	for _, closed := range d.lingering.snapshot() {
		<-closed
	}
}

// StopLingering closes them without waiting for their peers.
func (d *privateDevice) StopLingering() {
	for conn := range d.lingering.snapshot() {
		_ = conn.Close() // as in Linger
	}
}
