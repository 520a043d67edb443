package rxe

import (
	"encoding/binary"
	"fmt"

	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/trace"
)

// stageSize is the most that one call copies to or from a [Memory]. Such a call
// is a system call, which costs about as much as copying 16 KiB.
const stageSize = 64 << 10

// stage holds bytes on their way to or from a [Memory].
type stage struct {
	key    uint32
	addr   uint64
	access transport.Access
	data   []byte
}

func (s *stage) restart(key uint32, addr uint64, access transport.Access) {
	if s.data == nil {
		s.data = make([]byte, 0, stageSize)
	}
	s.key, s.addr, s.access, s.data = key, addr, access, s.data[:0]
}

// grip keeps a region of Go memory locked from one packet of a message to the
// next, which then needs only its range checked. It is let go before any other
// region is locked, before packets are sent, and at the end of the turn.
type grip struct {
	region *region
	key    uint32
	access transport.Access
	write  bool
}

// bytes returns the gripped memory that an access names, or nil.
func (g *grip) bytes(key uint32, addr uint64, n int, access transport.Access) []byte {
	r := g.region
	if r == nil || key != g.key || access != g.access || !r.contains(addr, uint64(n)) {
		return nil
	}
	return r.bytes[addr-r.addr:][:n]
}

func (g *grip) release() {
	if g.region != nil {
		g.region.unlock(g.write)
		g.region = nil
	}
}

// keep grips a region from lock, unless that came through a window, whose range is narrower.
func (m *qpMemory) keep(g grip) {
	if m.turn.grip = g; g.region != m.lastRegion {
		m.turn.grip.release()
	}
}

// qpMemory is the registered memory as one QP may reach it. Every byte that
// the device moves passes the checks in lock. Its methods run under QP.mu.
type qpMemory QP

var _ transport.Memory = (*qpMemory)(nil)

// find returns the region with key's index.
func (m *qpMemory) find(key uint32) *region {
	if m.lastRegion == nil || m.lastIndex != key>>8 {
		m.dev.mu.RLock()
		m.lastRegion, m.lastIndex = m.dev.regions[key>>8], key>>8
		m.dev.mu.RUnlock()
	}
	return m.lastRegion
}

// lock checks an access, and returns the MR, locked, and the offset in it.
func (m *qpMemory) lock(key uint32, addr uint64, n int, access transport.Access, write bool) (*region, uint64, error) {
	m.turn.grip.release()
	r := m.find(key)
	if r == nil {
		return nil, 0, m.unknownKey(key, access)
	}
	exclusive := write && !r.isWindow
	r.lock(exclusive)
	if r.gone { // and its index may belong to another by now
		r.unlock(exclusive)
		if m.lastRegion = nil; m.find(key) == r {
			return nil, 0, m.unknownKey(key, access)
		}
		return m.lock(key, addr, n, access, write)
	}
	if err := m.permitLocked(r, key, addr, uint64(n), access); err != nil {
		r.unlock(exclusive)
		return nil, 0, err
	}
	if !r.isWindow {
		return r, addr - r.addr, nil
	}
	defer r.unlock(exclusive)
	r.target.lock(write)
	return r.target, r.offset + addr - r.addr, nil
}

func (r *region) lock(write bool) {
	if write {
		r.mu.Lock()
	} else {
		r.mu.RLock()
	}
}

func (r *region) unlock(write bool) {
	if write {
		r.mu.Unlock()
	} else {
		r.mu.RUnlock()
	}
}

func (m *qpMemory) permitLocked(r *region, key uint32, addr, n uint64, access transport.Access) error {
	pd, need := m.pd, Access(access&^(transport.ForRecv|transport.AnyRange))
	if access&transport.ForRecv != 0 && m.cfg.SRQ != nil {
		pd = m.cfg.SRQ.pd
	}
	switch {
	case r.key != key || r.isWindow && need&accessOfPeers == 0:
		return m.unknownKey(key, access)
	case !r.valid:
		return fmt.Errorf("key %#x was invalidated, or has yet to be bound or registered", key)
	case r.pd != pd:
		return fmt.Errorf("key %#x belongs to another PD", key)
	case r.qp != nil && r.qp != (*QP)(m):
		return fmt.Errorf("key %#x is a window that QP %d bound", key, r.qp.num)
	case r.access&need != need:
		return fmt.Errorf("key %#x allows %v, not %v", key, r.access, need)
	case !r.contains(addr, n) && access&transport.AnyRange == 0:
		return fmt.Errorf("%d bytes at %#x are outside key %#x's %d at %#x", n, addr, key, r.length, r.addr)
	}
	return nil
}

func (m *qpMemory) unknownKey(key uint32, access transport.Access) error {
	if Access(access)&accessOfPeers == 0 {
		(*QP)(m).trace(trace.Event{Name: trace.LocalKeyError, Key: key})
	}
	return fmt.Errorf("key %#x is not registered, or its MR was closed", key)
}

func (m *qpMemory) Check(key uint32, addr uint64, length int, access transport.Access) error {
	r, _, err := m.lock(key, addr, length, access, false)
	if err == nil {
		r.unlock(false)
	}
	return err
}

func (m *qpMemory) Read(dst []byte, key uint32, addr uint64, ahead int, access transport.Access) error {
	if src := m.turn.grip.bytes(key, addr, len(dst), access); src != nil {
		copy(dst, src)
		return nil
	}
	s := &m.turn.read
	if at := addr - s.addr; at < uint64(len(s.data)) && len(dst) <= len(s.data[at:]) && key == s.key && access == s.access {
		copy(dst, s.data[at:])
		return nil
	}
	ahead = min(ahead, stageSize)
	r, offset, err := m.lock(key, addr, ahead, access, false)
	if err != nil {
		return err
	}
	if r.mem == nil {
		defer m.keep(grip{r, key, access, false})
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
	t := m.turn
	if dst := t.grip.bytes(key, addr, len(src), access); dst != nil {
		copy(dst, src)
		return nil
	}
	t.read.data = t.read.data[:0]
	s := &t.write
	if n := len(s.data); n > 0 {
		if key == s.key && access == s.access && addr == s.addr+uint64(n) && n+len(src) <= stageSize {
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
		defer m.keep(grip{r, key, access, true})
		return r.copyLocked(src, offset, true)
	}
	defer r.unlock(true)
	s.restart(key, addr, access)
	s.data = append(s.data, src...)
	return nil
}

func (m *qpMemory) Commit() error {
	m.turn.grip.release()
	s := &m.turn.write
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
	m.turn.read.data = m.turn.read.data[:0]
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

func (m *qpMemory) Invalidate(key uint32) error {
	m.turn.grip.release()
	m.lastRegion = nil
	m.turn.read.data = m.turn.read.data[:0]
	r := m.find(key)
	if r == nil {
		return fmt.Errorf("cannot invalidate key %#x: it is not registered", key)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	var why string
	switch {
	case r.gone || r.key != key:
		why = "it is not registered"
	case r.pd != m.pd:
		why = "it belongs to another PD"
	case !r.revocable:
		why = "only type 2 windows and fast registrations can be invalidated"
	case r.isWindow && !r.valid:
		why = "the window is not bound"
	case r.isWindow && r.qp != (*QP)(m):
		why = fmt.Sprintf("it is a window that QP %d bound", r.qp.num)
	case r.windows > 0:
		why = "windows are bound to it"
	default:
		r.revokeLocked()
		return nil
	}
	return fmt.Errorf("cannot invalidate key %#x: %s", key, why)
}
