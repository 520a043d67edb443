package rxe

import (
	"encoding/binary"

	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// bounceSize is the most that one call copies to or from a [Memory]. Such a call
// is a system call, which costs about as much as copying 16 KiB.
const bounceSize = 64 << 10

// bounceBuffer holds bytes on their way to or from a [Memory].
type bounceBuffer struct {
	key    uint32
	addr   uint64
	access transport.Access
	data   []byte
}

func (s *bounceBuffer) restart(key uint32, addr uint64, access transport.Access) {
	if s.data == nil {
		s.data = make([]byte, 0, bounceSize)
	}
	s.key, s.addr, s.access, s.data = key, addr, access, s.data[:0]
}

// lockedMR keeps a region of Go memory locked from one packet of a message to the
// next, which then needs only its range checked. It is unlocked before any other
// region is locked, before packets are sent, and at the end of the burst.
type lockedMR struct {
	region *region
	key    uint32
	access transport.Access
	write  bool
}

// bytes returns the locked memory that an access names, or nil.
func (g *lockedMR) bytes(key uint32, addr uint64, n int, access transport.Access) []byte {
	r := g.region
	if r == nil || key != g.key || access != g.access || !r.contains(addr, uint64(n)) {
		return nil
	}
	return r.bytes[addr-r.addr:][:n]
}

func (g *lockedMR) release() {
	if g.region != nil {
		g.region.unlock(g.write)
		g.region = nil
	}
}

// keep holds on to a region from lock, unless that came through a window, whose range is narrower.
func (m *qpMemory) keep(g lockedMR) {
	if m.burst.locked = g; g.region != m.lastRegion {
		m.burst.locked.release()
	}
}

func (m *qpMemory) Read(dst []byte, key uint32, addr uint64, ahead int, access transport.Access) error {
	if src := m.burst.locked.bytes(key, addr, len(dst), access); src != nil {
		copy(dst, src)
		return nil
	}
	s := &m.burst.read
	if at := addr - s.addr; at < uint64(len(s.data)) && len(dst) <= len(s.data[at:]) && key == s.key && access == s.access {
		copy(dst, s.data[at:])
		return nil
	}
	ahead = min(ahead, bounceSize)
	r, offset, err := m.lock(key, addr, ahead, access, false)
	if err != nil {
		return err
	}
	if r.mem == nil {
		defer m.keep(lockedMR{r, key, access, false})
		return r.copyLocked(dst, offset, false)
	}
	defer r.unlock(false)
	if ahead == len(dst) {
		return r.copyLocked(dst, offset, false)
	}
	s.restart(key, addr, access)
	if err := r.copyLocked(s.data[:ahead], offset, false); err != nil {
		return err
	}
	s.data = s.data[:ahead]
	copy(dst, s.data)
	return nil
}

func (m *qpMemory) Write(src []byte, key uint32, addr uint64, access transport.Access) error {
	t := m.burst
	if dst := t.locked.bytes(key, addr, len(src), access); dst != nil {
		copy(dst, src)
		return nil
	}
	t.read.data = t.read.data[:0]
	s := &t.write
	if n := len(s.data); n > 0 {
		if key == s.key && access == s.access && addr == s.addr+uint64(n) && n+len(src) <= bounceSize {
			s.data = append(s.data, src...)
			return nil
		}
		if err := m.Commit(); err != nil {
			return err
		}
	}
	r, offset, err := m.lock(key, addr, len(src), access, true)
	if err != nil {
		return err
	}
	if r.mem == nil {
		defer m.keep(lockedMR{r, key, access, true})
		return r.copyLocked(src, offset, true)
	}
	defer r.unlock(true)
	s.restart(key, addr, access)
	s.data = append(s.data, src...)
	return nil
}

func (m *qpMemory) Commit() error {
	m.burst.locked.release()
	s := &m.burst.write
	data := s.data
	if len(data) == 0 {
		return nil
	}
	s.data = data[:0]
	r, offset, err := m.lock(s.key, s.addr, len(data), s.access, true)
	if err != nil {
		return err
	}
	defer r.unlock(true)
	return r.copyLocked(data, offset, true)
}

// Atomic is atomic among the device's QPs because they all respond under Device.rx,
// and among the engines on a daemon's device by a lock.
func (m *qpMemory) Atomic(op transport.Op, key uint32, addr, compare, swapAdd uint64) (uint64, error) {
	word := m.word[:]
	m.burst.read.data = m.burst.read.data[:0]
	r, offset, err := m.lock(key, addr, len(word), transport.RemoteAtomic, true)
	if err != nil {
		return 0, err
	}
	defer r.unlock(true)
	if shared := m.dev.member; shared != nil {
		at := r.pageOffset(offset)
		if !shared.LockWord(at) {
			return 0, transport.ErrWordBusy
		}
		defer shared.UnlockWord(at)
	}
	if err := r.copyLocked(word, offset, false); err != nil {
		return 0, err
	}
	old := binary.NativeEndian.Uint64(word)
	switch {
	case op == transport.OpFetchAdd:
		swapAdd += old
	case old != compare:
		return old, nil
	}
	binary.NativeEndian.PutUint64(word, swapAdd)
	return old, r.copyLocked(word, offset, true)
}
