package rxe

import (
	"cmp"
	"fmt"
	"io"
	"slices"
)

const (
	// bounceSize is the most that one ReadAt or WriteAt copies. Such a call may be a system
	// call, which costs about as much as copying 16 KiB.
	bounceSize = 64 << 10
	// maxParts is the most that one call of a [VectorMemory] gets, and Linux's IOV_MAX.
	maxParts = 1024
)

// MemoryPart is a range of a [VectorMemory], and the buffer to copy it to or from.
type MemoryPart struct {
	Offset int64
	Data   []byte
}

// VectorMemory is a [Memory] that copies many ranges in one call. The device then moves the
// payloads of a whole batch of packets at once, straight to or from the packets.
//
// Each method gets up to 1,024 parts, none of them empty, and copies them in order. It returns
// how many bytes it copied, and an error if that is not all. The rules of Memory apply.
type VectorMemory interface {
	Memory
	ReadParts(parts []MemoryPart) (n int, err error)
	WriteParts(parts []MemoryPart) (n int, err error)
}

// copyBytes fills p from the front of storage or, with write, the reverse.
func copyBytes(storage, p []byte, write bool) int {
	if write {
		return copy(storage, p)
	}
	return copy(p, storage)
}

// copyLocked moves bytes between p and an MR's storage.
func (r *region) copyLocked(p []byte, offset uint64, write bool) error {
	if n, err := r.copyAtLocked(p, int64(offset), write); n != len(p) {
		return r.inaccessible(int64(offset)+int64(n), err)
	}
	return nil
}

func (r *region) copyAtLocked(p []byte, offset int64, write bool) (n int, err error) {
	switch {
	case r.mem == nil:
		n = copyBytes(r.bytes[offset:], p, write)
	case write:
		n, err = r.mem.WriteAt(p, offset)
	default:
		n, err = r.mem.ReadAt(p, offset)
	}
	return min(max(n, 0), len(p)), err
}

func (r *region) inaccessible(offset int64, err error) error {
	return fmt.Errorf("registered memory at %#x is not accessible: %w", r.addr+uint64(offset), cmp.Or(err, io.ErrUnexpectedEOF))
}

// copyPartsLocked is copyLocked for many parts, in as few calls as the storage allows. It
// returns how many bytes it copied. bounce is scratch space.
func (r *region) copyPartsLocked(parts []MemoryPart, write bool, bounce *[]byte) (total int, err error) {
	vector, _ := r.mem.(VectorMemory)
	for len(parts) > 0 {
		var n int
		count := min(len(parts), maxParts)
		switch {
		case vector == nil:
			count, n, err = r.bounceLocked(parts, write, bounce)
		case write:
			n, err = vector.WriteParts(parts[:count])
		default:
			n, err = vector.ReadParts(parts[:count])
		}
		for _, part := range parts[:count] {
			if n = max(n, 0); n < len(part.Data) {
				return total + n, r.inaccessible(part.Offset+int64(n), err)
			}
			total, n = total+len(part.Data), n-len(part.Data)
		}
		parts = parts[count:]
	}
	return total, nil
}

// bounceLocked copies the adjacent parts at the front with one call. It returns their
// number, and how many bytes it copied.
func (r *region) bounceLocked(parts []MemoryPart, write bool, bounce *[]byte) (count, n int, err error) {
	offset, size := parts[0].Offset, len(parts[0].Data)
	for count = 1; count < len(parts) && parts[count].Offset == offset+int64(size) && size+len(parts[count].Data) <= bounceSize; count++ {
		size += len(parts[count].Data)
	}
	if count == 1 {
		n, err = r.copyAtLocked(parts[0].Data, offset, write)
		return count, n, err
	}
	*bounce = slices.Grow((*bounce)[:0], size)[:size]
	if !write {
		n, err = r.copyAtLocked(*bounce, offset, false)
	}
	rest := *bounce
	for _, part := range parts[:count] {
		rest = rest[copyBytes(rest, part.Data, write):]
	}
	if write {
		n, err = r.copyAtLocked(*bounce, offset, true)
	}
	return count, n, err
}
