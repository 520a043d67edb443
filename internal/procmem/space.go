// Package procmem reads and writes the memory that other processes have registered.
//
// The kernel pins the pages of a region. Nothing outside a process can do that without
// privilege, so a [Region] goes by address, and is told through [Space.Begin] when the
// process gives up its pages. From then on an access to them fails.
//
// A region loses these pages:
//
//	munmap, shmdt, MADV_REMOVE              all that the call names
//	brk                                     those that it trims from the heap
//	mremap                                  those that it moves, cuts off or replaces
//	MAP_FIXED, SHM_REMAP, remap_file_pages  those that it replaces with other pages
//	MADV_DONTNEED                           private ones
//	execve                                  all
//
// A region with IBV_ACCESS_ON_DEMAND loses none. It is whatever its addresses hold at the
// time, within their protections.
package procmem

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

// ErrGone says that the process has ended, or has executed another program.
var ErrGone = errors.New("the address space is gone")

// Spaces is the address spaces that are in use. The zero value has none.
type Spaces struct {
	mu    sync.RWMutex
	byPID map[int]*Space
	// unsettled is the time, from epoch, up to which a copy may be waiting for a change.
	unsettled atomic.Int64
}

// Space is the memory of one process, until that ends or executes another program.
type Space struct {
	all  *Spaces
	pid  int
	refs int // guarded by all.mu

	// mem is /proc/PID/mem. Unlike a PID it names this address space and never another.
	mem  *os.File
	maps mapsFile
	// via is the thread whose ID the copies use, and trusted the time, from
	// epoch, up to which that ID is taken to name this address space.
	via, trusted atomic.Int64

	watched  atomic.Bool
	hookMu   sync.Mutex
	hooked   bool
	codeAddr uint64 // of the code that tells whether hooks must be placed again
	code     [8]byte

	// copying is read-locked through a copy, and guards changes, execs, and
	// the regions' losses and changes.
	copying    sync.RWMutex
	changes    map[uint32]*change
	lastChange uint32
	execs      []*change

	indexMu sync.Mutex
	index   index // the pinned regions
}

// Open returns the address space of process pid, of which tid is a living thread.
// The caller releases it.
func (all *Spaces) Open(pid, tid int) (*Space, error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if s := all.byPID[pid]; s != nil && s.alive() {
		s.refs++
		return s, nil
	}
	s := &Space{all: all, pid: pid, refs: 1, changes: map[uint32]*change{}}
	s.via.Store(int64(tid))
	var err error
	if s.mem, err = os.OpenFile(procFile(tid, "mem"), os.O_RDWR, 0); err != nil {
		return nil, err
	}
	if err := s.maps.open(tid); err != nil {
		return nil, errors.Join(err, s.mem.Close())
	}
	if all.byPID == nil {
		all.byPID = map[int]*Space{}
	}
	all.byPID[pid] = s
	return s, nil
}

func procFile(tid int, name string) string { return "/proc/" + strconv.Itoa(tid) + "/" + name }

// Hold adds a holder, who releases the space.
func (s *Space) Hold() {
	s.all.mu.Lock()
	defer s.all.mu.Unlock()
	s.refs++
}

// Release closes the space once its last holder and its last region have released it.
func (s *Space) Release() {
	s.all.mu.Lock()
	defer s.all.mu.Unlock()
	if s.refs--; s.refs > 0 {
		return
	}
	if s.all.byPID[s.pid] == s {
		delete(s.all.byPID, s.pid)
	}
	_ = s.mem.Close()
	s.maps.close()
}

// Has reports whether tid is a thread that runs in the space.
func (s *Space) Has(tid int) bool { return isThread(s.pid, tid) && s.alive() }

// Watch calls hook the first time, and returns its error. hook makes the process
// announce its changes of mappings. Without that the mappings are looked at before each
// copy, which is slow, and cannot tell new anonymous memory from old.
//
// Later it calls hook only if the code at the address that this returned has changed, as
// when a library has taken a hook of its own away and put the original code back.
func (s *Space) Watch(hook func() (codeAddr uint64, err error)) error {
	s.hookMu.Lock()
	defer s.hookMu.Unlock()
	code := func() (b [8]byte) {
		_, _ = s.mem.ReadAt(b[:], int64(s.codeAddr))
		return b
	}
	if s.hooked && code() == s.code {
		return nil
	}
	var err error
	s.codeAddr, err = hook()
	if s.code = code(); s.hooked {
		return nil
	}
	s.hooked = true
	s.watched.Store(err == nil)
	return err
}

// lease is how long a thread's ID is trusted after a look at the process. Checking
// before every copy would double the system calls, and leave a gap all the same.
// No ID comes round again in this time, and a watched process announces an execve.
const lease = 250 * time.Microsecond

var epoch = time.Now()

// thread returns the ID by which the kernel finds the address space.
func (s *Space) thread() (int, error) {
	tid, now := int(s.via.Load()), time.Since(epoch)
	if now < time.Duration(s.trusted.Load()) {
		return tid, nil
	}
	if !s.alive() || tid != s.pid && !isThread(s.pid, tid) {
		return s.findThread()
	}
	s.trusted.Store(int64(now + lease))
	return tid, nil
}

// findThread replaces a thread that has exited. The main thread, too, may do so before the others.
func (s *Space) findThread() (int, error) {
	s.trusted.Store(0)
	if !s.alive() {
		return 0, ErrGone
	}
	threads, err := os.ReadDir(procFile(s.pid, "task"))
	if err != nil && !errors.Is(err, os.ErrNotExist) && s.alive() {
		return 0, fmt.Errorf("cannot list the program's threads: %w", err)
	}
	for _, t := range threads {
		if tid, err := strconv.Atoi(t.Name()); err == nil && hasMemory(tid) && s.Has(tid) {
			s.via.Store(int64(tid))
			return tid, nil
		}
	}
	return 0, ErrGone
}
