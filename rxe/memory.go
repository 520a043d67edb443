package rxe

import (
	"encoding/binary"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// queuedCopy is a call of Copy that waits for Commit. Its parts end at end in the queue's
// list, and their offsets are still addresses.
type queuedCopy struct {
	key    uint32
	access transport.Access
	addr   uint64
	length int
	end    int
}

// copyQueue collects the copies to or from a [Memory], whose every call may be a system call.
type copyQueue struct {
	copies []queuedCopy
	parts  []MemoryPart
	store  bool
	bounce []byte
}

func (m *qpMemory) Copy(parts [][]byte, key uint32, addr uint64, access transport.Access, store bool) (queued bool, err error) {
	length := 0
	for _, part := range parts {
		length += len(part)
	}
	r, offset, err := m.lock(key, addr, length, access, store)
	if err != nil {
		return false, err
	}
	defer r.unlock(store)
	q := &m.burst.queue
	if r.mem == nil && len(q.copies) == 0 { // so it passes no other
		bytes := r.bytes[offset:]
		for _, part := range parts {
			bytes = bytes[copyBytes(bytes, part, store):]
		}
		return false, nil
	}
	at := addr
	for _, part := range parts {
		q.parts = append(q.parts, MemoryPart{Offset: int64(at), Data: part})
		at += uint64(len(part))
	}
	q.copies, q.store = append(q.copies, queuedCopy{key, access, addr, length, len(q.parts)}), store
	return true, nil
}

// Fill takes only Go slices, and leaves it to Copy to explain a bad access.
func (m *qpMemory) Fill(run roce.Run, h *roce.Header, key uint32, addr uint64, length int, access transport.Access) bool {
	r, offset, err := m.lock(key, addr, length, access, false)
	if err != nil {
		return false
	}
	defer r.unlock(false)
	if r.mem == nil {
		run.Fill(h, r.bytes[offset:][:length])
	}
	return r.mem == nil
}

func (m *qpMemory) Commit() (done int, err error) {
	q := &m.burst.queue
	for start := 0; done < len(q.copies) && err == nil; {
		same := q.copies[done:]
		n := 1
		for n < len(same) && same[n].key == same[0].key && same[n].access == same[0].access {
			n++
		}
		end := same[n-1].end
		n, err = m.runCopies(same[:n], q.parts[start:end])
		done, start = done+n, end
	}
	q.copies, q.parts = q.copies[:0], q.parts[:0]
	return done, err
}

// runCopies runs copies with one key, and returns how many succeeded. It checks the key
// again, as the MR may have been closed since.
func (m *qpMemory) runCopies(copies []queuedCopy, parts []MemoryPart) (done int, err error) {
	q, first := &m.burst.queue, &copies[0]
	low, last := first.addr, first.addr
	for _, c := range copies {
		low, last = min(low, c.addr), max(last, c.addr+uint64(c.length)-1)
	}
	r, offset, err := m.lockRange(first.key, low, last-low+1, first.access, q.store)
	if err != nil {
		return 0, err
	}
	defer r.unlock(q.store)
	for i := range parts {
		parts[i].Offset += int64(offset - low)
	}
	n, err := r.copyPartsLocked(parts, q.store, &q.bounce)
	for ; done < len(copies) && n >= copies[done].length; done++ {
		n -= copies[done].length
	}
	return done, err
}

// Atomic is atomic among the device's QPs because they all respond under Device.rx,
// and among the engines on a daemon's device by a lock.
func (m *qpMemory) Atomic(op transport.Op, key uint32, addr, compare, swapAdd uint64) (uint64, error) {
	word := m.word[:]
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
