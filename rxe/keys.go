package rxe

import (
	"fmt"

	"github.com/gorxe/gorxe/rxe/internal/transport"
	"github.com/gorxe/gorxe/rxe/trace"
)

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
	return m.lockRange(key, addr, uint64(n), access, write)
}

func (m *qpMemory) lockRange(key uint32, addr, n uint64, access transport.Access, write bool) (*region, uint64, error) {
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
		return m.lockRange(key, addr, n, access, write)
	}
	if err := m.permitLocked(r, key, addr, n, access); err != nil {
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

func (m *qpMemory) Invalidate(key uint32) error {
	m.lastRegion = nil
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
