package attach

import (
	"errors"
	"fmt"
	"net"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/spin"
)

// Files is the daemon's end of what it shares with one client.
type Files struct {
	ToDaemon, FromDaemon *Ring
	Bell                 *Bell
	mem                  []byte
}

// Offer makes a memory file and a doorbell, and sends them over conn with the user's
// lock file. The memory file is sealed, so touching it cannot fault.
func Offer(conn *net.UnixConn, locks *WordLocks) (*Files, error) {
	file, err := sealedFile("gorxe-rings", FileLen)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	theirLocks, err := locks.reopen()
	if err != nil {
		return nil, err
	}
	defer theirLocks.Close()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	defer unix.Close(pair[1])
	f := new(Files)
	if f.Bell, err = newBell(os.NewFile(uintptr(pair[0]), "doorbell")); err != nil {
		return nil, err
	}
	if f.mem, err = mapFile(file); err == nil {
		f.ToDaemon, f.FromDaemon = Rings(f.mem)
		_, _, err = conn.WriteMsgUnix([]byte{0}, unix.UnixRights(int(file.Fd()), pair[1], int(theirLocks.Fd())), nil)
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// Close unmaps the rings, which nothing may use any more.
func (f *Files) Close() {
	_ = f.Bell.Close()
	unmap(f.mem)
}

func sealedFile(name string, size int64) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), name)
	if err = file.Truncate(size); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func mapFile(f *os.File) ([]byte, error) {
	if info, err := f.Stat(); err != nil || info.Size() != FileLen {
		return nil, errors.Join(errors.New("the memory file has the wrong size"), err)
	}
	mem, err := unix.Mmap(int(f.Fd()), 0, FileLen, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return mem, os.NewSyscallError("mmap", err)
}

func unmap(mem []byte) { _ = unix.Munmap(mem) }

// receiveFiles takes what [Offer] sends.
func receiveFiles(conn *net.UnixConn) (mem []byte, bell *Bell, locks *os.File, err error) {
	const count = 3
	control := make([]byte, unix.CmsgSpace(4*count))
	_, n, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return nil, nil, nil, err
	}
	var files []*os.File
	messages, _ := unix.ParseSocketControlMessage(control[:n]) // too few files is the error
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i])
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "attach"))
		}
	}
	defer func() {
		for _, f := range files {
			if f != locks {
				f.Close()
			}
		}
	}()
	if len(files) != count {
		return nil, nil, nil, fmt.Errorf("%d of its %d descriptors arrived; check this process's limit of open files", len(files), count)
	}
	if mem, err = mapFile(files[0]); err != nil {
		return nil, nil, nil, err
	}
	if bell, err = newBell(files[1]); err != nil {
		unmap(mem)
		return nil, nil, nil, err
	}
	return mem, bell, files[2], nil
}

func ringBell(fd uintptr) {
	var b byte
	_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(&b)), 1, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
}

// lockTimeout is how long an atomic waits for one of another engine, which takes microseconds
// unless that is stopped.
const lockTimeout = 10 * time.Millisecond

// WordLocks make atomics exclusive among the engines of one user, whose programs may
// have registered the same page. They are locks on the bytes of an empty file, so a
// process's go with it. One goroutine of each engine uses them at a time.
type WordLocks struct {
	file *os.File
}

// NewWordLocks returns a new user's locks.
func NewWordLocks() (*WordLocks, error) {
	file, err := sealedFile("gorxe-atomics", 0)
	return &WordLocks{file}, err
}

// reopen returns a description of the file with locks of its own.
func (l *WordLocks) reopen() (*os.File, error) {
	return os.OpenFile(fmt.Sprint("/proc/self/fd/", l.file.Fd()), os.O_RDWR, 0)
}

func (l *WordLocks) set(kind int16, offset int) error {
	return unix.FcntlFlock(l.file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: kind, Start: int64(offset), Len: 1})
}

// LockWord implements [Member].
func (l *WordLocks) LockWord(offset int) bool {
	for start := time.Now(); l.set(unix.F_WRLCK, offset) != nil; spin.Yield() {
		if time.Since(start) > lockTimeout {
			return false
		}
	}
	return true
}

// UnlockWord implements [Member].
func (l *WordLocks) UnlockWord(offset int) { _ = l.set(unix.F_UNLCK, offset) }

// Close releases the file.
func (l *WordLocks) Close() error { return l.file.Close() }
