package shm

import "golang.org/x/sys/unix"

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
