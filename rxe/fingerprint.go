package rxe

import (
	"hash/maphash"
	"sync"

	"github.com/gorxe/gorxe/rxe/internal/transport"
)

const (
	// Of a longer buffer, a fingerprint covers that many bytes at each end.
	fingerprintEnd = 128 << 10
	// storesKept is the length of a storeLog.
	storesKept = 4096
)

var (
	fingerprintSeed    = maphash.MakeSeed()
	fingerprintScratch = sync.Pool{New: func() any { return new([fingerprintEnd]byte) }}
)

// fingerprint is what a send buffer held when its request was posted.
type fingerprint struct {
	sge    transport.SGE
	sum    uint64
	span   span
	stores uint64 // how many the device had made
}

// span is a range of the program's addresses, which is the same through every key.
type span struct{ start, end uint64 }

// fingerprint reports false for a buffer that cannot be read now. Its request finds out why.
func (m *qpMemory) fingerprint(sge transport.SGE) (f fingerprint, ok bool) {
	r, length := m.find(sge.LKey), uint64(sge.Length)
	if r == nil || length == 0 {
		return f, false
	}
	f = fingerprint{sge: sge, stores: m.dev.stores.count()}
	r.mu.RLock()
	defer r.mu.RUnlock()
	if !r.valid || r.isWindow || r.key != sge.LKey || r.pd != m.pd || !r.contains(sge.Addr, length) {
		return f, false
	}
	scratch, _ := fingerprintScratch.Get().(*[fingerprintEnd]byte)
	defer fingerprintScratch.Put(scratch)
	var hash maphash.Hash
	hash.SetSeed(fingerprintSeed)
	offset := sge.Addr - r.addr
	for at := uint64(0); at < length; {
		part := scratch[:min(length-at, fingerprintEnd)]
		if r.copyLocked(part, offset+at, false) != nil {
			return f, false
		}
		_, _ = hash.Write(part) // it cannot fail
		at += max(fingerprintEnd, length-at-min(length-at, fingerprintEnd))
	}
	f.sum, f.span = hash.Sum64(), r.span(offset, length)
	return f, true
}

// changed reports whether the program has written to a buffer. If the device has too, as
// for a READ before a fenced SEND, there is no telling.
func (m *qpMemory) changed(was fingerprint) bool {
	now, ok := m.fingerprint(was.sge)
	return ok && now.span == was.span && now.sum != was.sum && !m.dev.stores.mayOverlap(was.span, was.stores)
}

func (r *region) span(offset, length uint64) span {
	start := r.programAddr(offset)
	return span{start, start + length}
}

// storeLog is the latest writes of a strict device to registered memory.
type storeLog struct {
	mu    sync.Mutex
	total uint64
	spans [storesKept]span
}

func (l *storeLog) add(s span) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.spans[l.total%storesKept] = s
	l.total++
}

func (l *storeLog) count() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.total
}

// mayOverlap reports whether any but the first few writes may have touched s.
func (l *storeLog) mayOverlap(s span, first uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.total-first > storesKept {
		return true
	}
	for i := first; i < l.total; i++ {
		if other := l.spans[i%storesKept]; other.start < s.end && s.start < other.end {
			return true
		}
	}
	return false
}

// loggedMemory enters each write in the device's storeLog, once it has been made.
type loggedMemory struct{ *qpMemory }

func (m loggedMemory) Copy(parts [][]byte, key uint32, addr uint64, access transport.Access, store bool) (queued bool, err error) {
	if queued, err = m.qpMemory.Copy(parts, key, addr, access, store); !store || err != nil {
		return queued, err
	}
	if _, err = m.Commit(); err == nil {
		length := 0
		for _, part := range parts {
			length += len(part)
		}
		m.log(key, addr, length, access)
	}
	return false, err
}

func (m loggedMemory) Atomic(op transport.Op, key uint32, addr, compare, swapAdd uint64) (old uint64, err error) {
	if old, err = m.qpMemory.Atomic(op, key, addr, compare, swapAdd); err == nil {
		m.log(key, addr, len(m.word), transport.RemoteAtomic)
	}
	return old, err
}

func (m loggedMemory) log(key uint32, addr uint64, length int, access transport.Access) {
	if r, offset, err := m.lock(key, addr, length, access, false); err == nil {
		if length > 0 {
			m.dev.stores.add(r.span(offset, uint64(length)))
		}
		r.unlock(false)
	}
}
