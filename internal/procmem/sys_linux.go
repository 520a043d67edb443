package procmem

import (
	"errors"
	"io"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// alive reports whether the address space still exists. Once it does not, the whole
// of /proc/PID/mem is empty, whereas an unmapped page gives EIO.
func (s *Space) alive() bool {
	var b [1]byte
	_, err := s.mem.ReadAt(b[:], 0)
	return !errors.Is(err, io.EOF) && !errors.Is(err, os.ErrClosed)
}

func isThread(pid, tid int) bool {
	err := unix.Tgkill(pid, tid, 0)
	return err == nil || errors.Is(err, unix.EPERM)
}

// hasMemory reports whether a thread has yet to exit.
func hasMemory(tid int) bool {
	_, err := copyVectored(tid, []Piece{{Region: new(Region), Data: make([]byte, 1)}}, false)
	return !errors.Is(err, unix.ESRCH)
}

type vectors struct {
	local  []unix.Iovec
	remote []unix.RemoteIovec
}

var spareVectors = sync.Pool{New: func() any { return new(vectors) }}

func (v *vectors) addLocal(b []byte) {
	if len(b) > 0 {
		buffer := unix.Iovec{Base: &b[0]}
		buffer.SetLen(len(b))
		v.local = append(v.local, buffer)
	}
}

// addRemote joins adjacent pieces, since the kernel looks up the pages of each range anew.
func (v *vectors) addRemote(addr uintptr, n int) {
	if last := len(v.remote) - 1; last >= 0 && v.remote[last].Base+uintptr(v.remote[last].Len) == addr {
		v.remote[last].Len += n
	} else {
		v.remote = append(v.remote, unix.RemoteIovec{Base: addr, Len: n})
	}
}

// copyVectored returns how many bytes one system call has copied.
func copyVectored(tid int, pieces []Piece, write bool) (int, error) {
	v, _ := spareVectors.Get().(*vectors)
	for _, p := range pieces {
		head := 0
		if write {
			head = max(len(p.Data)-tailSize, 0)
		}
		v.addLocal(p.Data[:head])
		v.addLocal(p.Data[head:])
		v.addRemote(uintptr(p.span().start), len(p.Data))
	}
	move := unix.ProcessVMReadv
	if write {
		move = unix.ProcessVMWritev
	}
	n, err := move(tid, v.local, v.remote, 0)
	clear(v.local)
	v.local, v.remote = v.local[:0], v.remote[:0]
	spareVectors.Put(v)
	return max(n, 0), err
}

// mappingFrom returns the mapping that has addr or else the next one, without its path.
func mappingFrom(maps *os.File, addr uint64) (Mapping, error) {
	const (
		procmapQuery                           = 0xc0686611
		readable, writable, executable, shared = 1, 2, 4, 8
		coveringOrNext                         = 0x10
	)
	var q struct {
		size, flags, addr                          uint64
		start, end, perms, pageSize, offset, inode uint64
		major, minor                               uint32
		_                                          [3]uint64 // the name and the build ID
	}
	q.size, q.flags, q.addr = uint64(unsafe.Sizeof(q)), coveringOrNext, addr
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, maps.Fd(), procmapQuery, uintptr(unsafe.Pointer(&q))); errno != 0 {
		return Mapping{}, errno
	}
	return Mapping{
		Start: q.start, End: q.end,
		Read: q.perms&readable != 0, Write: q.perms&writable != 0, Exec: q.perms&executable != 0, Shared: q.perms&shared != 0,
		Offset: q.offset, Device: uint64(q.major)<<32 | uint64(q.minor), Inode: q.inode,
	}, nil
}
