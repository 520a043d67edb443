//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/shm"
)

// maxVerbsFiles bounds the open uverbs nodes. A thread waits for the last close of
// each, and the runtime ends a process that has 10,000. A test lowers it.
var maxVerbsFiles int32 = 2048

// openVerbs returns a verbs descriptor for a thread: a memory file, from which the
// provider maps its rings and to which it writes its doorbells. The descriptor is
// read-only until the first ioctl. A library that sends its commands by write would
// otherwise take each for a success.
func (p *Process) openVerbs(t thread, device int) (_ *file, _ int, err error) {
	defer func() {
		if err != nil {
			p.verbsFiles.Add(-1)
		}
	}()
	if p.verbsFiles.Add(1) > maxVerbsFiles {
		return nil, -1, fmt.Errorf("the programs already have %d contexts open, and must close one first: %w", maxVerbsFiles, unix.ENOMEM)
	}
	if t.limitsFileSizes() {
		return nil, -1, fmt.Errorf("the limit on file sizes would end it at its first post: %w", unix.EFBIG)
	}
	ours, theirs, err := newRingFile()
	if err != nil {
		return nil, -1, fmt.Errorf("cannot make a memory file: %w", err)
	}
	line, err := newLifeline(t)
	if err != nil {
		closeFD(ours, theirs)
		return nil, -1, err
	}
	f := p.newFile(verbsFile)
	f.rdev = p.tree.rdev(device)
	var rings *os.File
	if f.inode, err = inodeOf(ours); err == nil {
		rings, err = duplicate(ours, "rings")
	}
	if err == nil {
		err = replyError(p.backend.Do(uverbs.Request{Action: uverbs.OpenVerbs, File: f.id, Device: uint32(device), Descriptor: rings}))
	}
	if err != nil {
		closeFD(ours, theirs)
		line.close()
		return nil, -1, err
	}
	p.add(f)
	go func() {
		// The program's lock lasts until its last copy and its last mapping are gone.
		_, _ = ignoringEINTR(func() (int, error) { return 0, unix.Flock(ours, unix.LOCK_EX) })
		closeFD(ours)
		line.close()
		if !f.writable.Load() {
			p.warn(t, "closed a device without one ioctl, and gorxe takes commands in no other way: "+
				"use a libibverbs of rdma-core 22 or later that was not built with IOCTL_MODE=write")
		}
		p.verbsFiles.Add(-1)
		p.release(f)
	}()
	return f, theirs, nil
}

// limitsFileSizes reports whether the thread may not write a doorbell.
func (t thread) limitsFileSizes() bool {
	var limit unix.Rlimit
	return unix.Prlimit(int(t), unix.RLIMIT_FSIZE, nil, &limit) == nil && limit.Cur < 2*shm.RingSpace
}

// newRingFile returns two descriptions of a new memory file, the second for the program.
func newRingFile() (ours, theirs int, err error) {
	if ours, err = unix.MemfdCreate("gorxe-uverbs", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING); err != nil {
		return -1, -1, err
	}
	if err = unix.Ftruncate(ours, shm.RingSpace); err == nil {
		_, err = unix.FcntlInt(uintptr(ours), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	}
	if err == nil {
		theirs, err = locked(reopen(ours, unix.O_RDONLY))
	}
	if err != nil {
		closeFD(ours)
		return -1, -1, err
	}
	return ours, theirs, nil
}

// locked gives a new description the lock whose end shows that the program has closed it.
func locked(fd int, err error) (int, error) {
	if err != nil {
		return -1, err
	}
	if err := unix.Flock(fd, unix.LOCK_SH|unix.LOCK_NB); err != nil {
		closeFD(fd)
		return -1, err
	}
	return fd, nil
}

// makeWritable replaces the descriptor on which a thread makes its first ioctl. What
// it writes from then on goes to the end of the file, and so cannot damage a ring.
func (f *file) makeWritable(c *call, number uint32) error {
	if f.writable.Swap(true) {
		return nil
	}
	fd, err := locked(unix.Open(thread(c.tid).descriptorPath(number), unix.O_RDWR|unix.O_APPEND|unix.O_CLOEXEC, 0))
	if err != nil {
		return err
	}
	defer closeFD(fd)
	if now, err := inodeOf(fd); err != nil || now != f.inode {
		return errors.Join(unix.EBADF, err)
	}
	_, err = c.giveAt(fd, number)
	return err
}
