package shm

import (
	"io"
	"os"

	"golang.org/x/sys/unix"
)

func mapFile(fd int, offset uint64, size int) ([]byte, error) {
	return unix.Mmap(fd, int64(offset), size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

func unmap(mem []byte) { _ = unix.Munmap(mem) }

// punch gives a part of a file back to the system. It then reads as zero.
func punch(fd int, offset, size int64) {
	_ = unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, size)
}

func readAt(fd int, b []byte, offset int64) int {
	n, _ := unix.Pread(fd, b, offset)
	return max(n, 0)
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
