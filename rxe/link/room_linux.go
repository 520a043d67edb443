package link

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/roce"
)

const (
	// frameOverhead is about what the kernel charges for a frame besides its bytes.
	frameOverhead = 768

	minBacklog = 16 << 10
	maxBacklog = sendBuffer / 2
	// A sender that is held back asks again after backlogRetry.
	backlogRetry = time.Millisecond
)

// backlog bounds the bytes that wait in the interface's queues to what leaves in a
// few milliseconds. The limit doubles when the queues ran empty with a sender
// waiting or busy, and shrinks when they hardly moved.
type backlog struct {
	// credit is what may be sent before the kernel is asked again, which is once
	// half the limit has been used.
	credit, limit atomic.Int64

	mu      sync.Mutex
	askedAt time.Time
	held    bool
	queued  int64
	query   func(fd uintptr) // sets queued; bound once so as not to allocate
}

var _ Pacer = (*Socket)(nil)

// Room implements [Pacer], for the loop and for the interface's own queues.
func (s *Socket) Room(h roce.Header) (bytes int, retry time.Duration) {
	bytes, onWire := s.core.room(&h)
	if bytes <= 0 || !onWire {
		return bytes, 0
	}
	return min(bytes, s.sys.tx.room()), backlogRetry
}

func (t *transmitter) room() int {
	b := &t.backlog
	if credit := b.credit.Load(); credit > b.limit.Load()/2 {
		return int(credit)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.query == nil {
		b.query = func(fd uintptr) { b.queued = queuedBytes(fd) }
	}
	if t.raw.Control(b.query) != nil {
		return unlimited // Send has the error
	}
	now, limit := time.Now(), max(b.limit.Load(), minBacklog)
	switch waited := now.Sub(b.askedAt); {
	case b.queued == 0 && (b.held || waited < backlogRetry):
		limit = min(2*limit, maxBacklog)
	case b.held && waited >= backlogRetry && b.queued > limit*3/4:
		limit = max(limit*7/8, minBacklog)
	}
	b.askedAt, b.held = now, b.queued >= limit
	b.limit.Store(limit)
	b.credit.Store(limit - b.queued)
	return int(limit - b.queued)
}

// queuedBytes returns the kernel's memory for a socket's frames that have not left.
func queuedBytes(fd uintptr) int64 {
	n, _ := unix.IoctlGetUint32(int(fd), unix.SIOCOUTQ) // a socket that cannot tell holds nothing back
	return int64(n)
}
