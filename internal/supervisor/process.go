//go:build linux && (amd64 || arm64)

package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/procmem"
	"github.com/gorxe/gorxe/internal/recent"
	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// Process is a program under supervision, with its descendants.
type Process struct {
	pid       int
	mode      Mode
	dedicated bool
	log       *slog.Logger
	tree      *tree
	backend   uverbs.Backend
	spaces    procmem.Spaces
	numbers   numbers

	listener, epoll int
	stop            int           // an eventfd that ends serve
	stopping        chan struct{} // closed when serve has ended
	exited, done    chan struct{}
	status          syscall.WaitStatus // set before exited is closed
	work            sync.WaitGroup     // calls and releases in progress
	lastFile        atomic.Uint32
	verbsFiles      atomic.Int32 // those that are open
	unreadDumps     atomic.Int32 // netlink requests whose answers are not all sent
	placing         sync.Mutex   // makes finding a free descriptor and filling it one step
	placed          uint32       // counts the numbers tried; guarded by placing

	mu       sync.Mutex
	files    map[uverbs.File]*file
	inodes   map[inode]*file
	warned   map[string]bool
	listers  recent.Map[int, struct{}]       // processes that have listed the devices
	openers  recent.Map[objectKey, bool]     // whether an object can open a device
	scripts  recent.Map[scriptKey, struct{}] // that have been searched for the devices' paths
	reaped   bool                            // pid may name another process
	finished bool                            // stop is closed
}

// Start runs a program with the back end's devices. If the program itself
// cannot be executed, the error is an [*ExecError].
func Start(cfg Config) (*Process, error) {
	if len(cfg.Args) == 0 {
		return nil, errors.New("no program to run")
	}
	path, err := findProgram(cfg.Args[0])
	if err != nil {
		return nil, err
	}
	p, l, err := prepareProcess(&cfg, path)
	if err != nil {
		return nil, err
	}
	cfg.Logger.Debug(fmt.Sprintf("running %s in %s mode", cfg.Args[0], p.mode))
	if err := l.execute(cfg.Args[0]); err != nil {
		l.abandon()
		p.free()
		return nil, err
	}
	go p.reap()
	go func() {
		p.serve()
		p.finish()
	}()
	return p, nil
}

// Probe returns the mode that [Start] would choose, or why no program can be run.
func Probe() (Mode, error) {
	p, l, err := prepareProcess(&Config{Backend: noDevices}, "")
	if err != nil {
		return "", err
	}
	l.abandon()
	p.free()
	return p.mode, nil
}

func noDevices(notify func(uverbs.Notice)) (uverbs.Backend, error) {
	notify(uverbs.Notice{Kind: uverbs.DevicesChanged})
	return nil, nil
}

// prepareProcess does everything short of executing the program.
func prepareProcess(cfg *Config, path string) (_ *Process, _ *launcher, err error) {
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	p := &Process{
		dedicated: cfg.Dedicated, log: cfg.Logger, epoll: -1, stop: -1,
		stopping: make(chan struct{}), exited: make(chan struct{}), done: make(chan struct{}),
		files: map[uverbs.File]*file{}, inodes: map[inode]*file{}, warned: map[string]bool{},
	}
	if p.tree, err = newTree(); err != nil {
		return nil, nil, err
	}
	defer func() {
		if err != nil {
			p.free()
		}
	}()
	if p.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, nil, explainExhaustion(os.NewSyscallError("epoll_create1", err))
	}
	if p.stop, err = unix.Eventfd(0, unix.EFD_CLOEXEC); err != nil {
		return nil, nil, explainExhaustion(os.NewSyscallError("eventfd", err))
	}
	if cfg.Dedicated { // Yama lets only an ancestor reach a process
		if err = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
			return nil, nil, fmt.Errorf("cannot become a subreaper: %w", err)
		}
	}
	backend, err := cfg.Backend(p.notice)
	if err != nil {
		return nil, nil, err
	}
	p.backend = backend
	l, mode, err := chooseMode(cfg, path, p.tree)
	if err != nil {
		return nil, nil, err
	}
	p.pid, p.mode, p.listener, p.numbers = l.pid, mode, l.listener, l.report.Numbers
	return p, l, nil
}

// reap collects the program's status, and that of every orphan in a dedicated process.
func (p *Process) reap() {
	which := unix.P_PID
	if p.dedicated {
		which = unix.P_ALL
	}
	for {
		// Wait without reaping, so that Signal cannot hit a process that reuses the PID.
		err := unix.Waitid(which, p.pid, nil, unix.WEXITED|unix.WNOWAIT, nil)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		p.collect(err != nil)
		if err != nil || !p.dedicated {
			return
		}
	}
}

// collect reaps one child that has ended. With lost set there is none left.
func (p *Process) collect(lost bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	target := p.pid
	if p.dedicated {
		target = -1
	}
	var status syscall.WaitStatus
	pid, _ := syscall.Wait4(target, &status, unix.WNOHANG, nil)
	if !p.reaped && (pid == p.pid || lost) {
		p.status, p.reaped = status, true
		close(p.exited)
	}
}

// finish frees what the programs held, once serve has ended.
func (p *Process) finish() {
	close(p.stopping)
	for range 2 { // calls in progress may still add files
		p.mu.Lock()
		files := slices.Collect(maps.Values(p.files))
		p.mu.Unlock()
		for _, f := range files {
			p.release(f)
		}
		p.work.Wait()
	}
	closeFD(p.listener)
	p.free()
	<-p.exited
	close(p.done)
}

func (p *Process) free() {
	if p.backend != nil {
		p.backend.Close()
	}
	p.tree.remove()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.finished = true
	closeFD(p.epoll, p.stop)
}

// PID returns the process ID of the program.
func (p *Process) PID() int { return p.pid }

// Signal sends sig to the program. It fails with [os.ErrProcessDone] once the program has ended.
func (p *Process) Signal(sig syscall.Signal) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.reaped {
		return os.ErrProcessDone
	}
	return unix.Kill(p.pid, sig)
}

// Wait returns the program's status once it has ended. Its descendants keep their devices.
func (p *Process) Wait() syscall.WaitStatus {
	<-p.exited
	return p.status
}

// Done is closed once the program and all its descendants have ended and what they held is freed.
func (p *Process) Done() <-chan struct{} { return p.done }

// Close kills the program, with its process group if it has its own, and frees
// what it held. Descendants that survive lose their devices. It may be called twice.
func (p *Process) Close() {
	p.mu.Lock()
	if !p.finished {
		if !p.dedicated {
			_ = unix.Kill(-p.pid, unix.SIGKILL)
		}
		_, _ = unix.Write(p.stop, abi.Encode(uint64(1)))
	}
	p.mu.Unlock()
	_ = p.Signal(unix.SIGKILL)
	<-p.done
}

// Settle waits, once the program has ended, until what it held is freed, and
// reports whether descendants live on. It is for a dedicated process.
func (p *Process) Settle() (survivors bool) {
	// A descendant that was just told to end gets this long to do so.
	const grace = 100 * time.Millisecond
	if chans.Within(p.done, grace) {
		return false
	}
	if err := unix.Waitid(unix.P_ALL, 0, nil, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil); !errors.Is(err, unix.ECHILD) {
		return true
	}
	<-p.done
	return false
}
