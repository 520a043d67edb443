package shm

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// CheckRingFile returns the size of f if it is a memory file that cannot shrink.
// Touching a mapping of any other file could fault.
func CheckRingFile(f *os.File) (uint64, error) {
	var fs unix.Statfs_t
	seals, err := unix.FcntlInt(f.Fd(), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 || unix.Fstatfs(int(f.Fd()), &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return 0, errors.New("the descriptor for rings is no sealed memory file")
	}
	info, err := f.Stat()
	if err != nil {
		return 0, err
	}
	return uint64(info.Size()), nil
}

// Map maps the ring at offset, which must lie inside f.
func Map(f *os.File, offset uint64, g abi.Geometry) (*Ring, error) {
	mem, err := unix.Mmap(int(f.Fd()), int64(offset), Span(g), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map a ring: %w", err)
	}
	return &Ring{abi.OpenRing(mem, g), offset, mem}, nil
}

// Erase gives the ring's pages back to the system. They then read as zero.
func (r *Ring) Erase() { _ = unix.Madvise(r.mem, unix.MADV_REMOVE) }

// Unmap ends this process's view of the ring.
func (r *Ring) Unmap() { _ = unix.Munmap(r.mem) }

// CheckMemory fails unless f is a /proc/PID/mem.
func CheckMemory(f *os.File) error {
	var fs unix.Statfs_t
	name, err := os.Readlink("/proc/self/fd/" + strconv.Itoa(int(f.Fd())))
	name = strings.TrimSuffix(name, " (deleted)")
	if err != nil || !strings.HasSuffix(name, "/mem") || unix.Fstatfs(int(f.Fd()), &fs) != nil || fs.Type != unix.PROC_SUPER_MAGIC {
		return errors.New("the descriptor for registered memory is no /proc/PID/mem")
	}
	return nil
}

// WriteOrdered writes b at addr of a process's memory, and its last bytes last:
// programs poll those to learn that a message has arrived.
func WriteOrdered(f *os.File, b []byte, addr int64) (int, error) {
	const tail = 8
	head := max(len(b)-tail, 0)
	pieces := [2][]byte{b[:head], b[head:]}
	n, err := unix.Pwritev(int(f.Fd()), pieces[:], addr)
	if err == nil && n < len(b) {
		err = io.ErrShortWrite
	}
	return max(n, 0), err
}
