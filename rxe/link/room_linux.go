package link

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/backlog"
	"github.com/gorxe/gorxe/roce"
)

// frameOverhead is about what the kernel charges for a frame besides its bytes.
const frameOverhead = 768

var _ Pacer = (*Socket)(nil)

// Room implements [Pacer], for the loop and for the interface's own queues.
func (s *Socket) Room(h roce.Header) (bytes int, retry time.Duration) {
	bytes, onWire := s.room(&h)
	if bytes <= 0 || !onWire {
		return bytes, 0
	}
	return min(bytes, s.sys.tx.backlog.Room()), backlog.Retry
}

// watchBacklog has the limit ask the kernel. A closed socket holds nothing back.
func (t *transmitter) watchBacklog() {
	var queued int64
	query := func(fd uintptr) { queued = queuedBytes(fd) }
	t.backlog.Queued = func() int64 {
		if t.raw.Control(query) != nil {
			return 0
		}
		return queued
	}
}

// queuedBytes returns the kernel's memory for a socket's frames that have not left.
func queuedBytes(fd uintptr) int64 {
	n, _ := unix.IoctlGetUint32(int(fd), unix.SIOCOUTQ) // a socket that cannot tell holds nothing back
	return int64(n)
}
