//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bytes"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// A command that supervises a program is two processes. The front is the one
// that the user started: it stands for the program towards the shell, and ends
// when the program does. Its child, the detached process, is the program's
// parent and holds the device for as long as any descendant lives. It is in a
// session of its own, so the terminal's signals neither stop nor end it.
//
// Over their socket the front sends signal numbers, a byte each, and the
// detached process sends the wait status that the front is to end with.
//
// The variable has the socket's descriptor, and the signals that the caller ignores.
const frontVariable = "GORXE_EXEC_FRONT"

// sentToGroup marks a signal that the front's whole process group has got.
const sentToGroup = 0x80

// relayed are the signals that the front passes on. Those that stop a job act
// on the front itself, which is how the shell learns of them.
var relayed = append([]syscall.Signal{
	unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGABRT, unix.SIGUSR1, unix.SIGUSR2,
	unix.SIGPIPE, unix.SIGALRM, unix.SIGTERM, unix.SIGCONT, unix.SIGWINCH,
	unix.SIGXCPU, unix.SIGXFSZ, unix.SIGVTALRM, unix.SIGIO, unix.SIGPWR,
}, realTimeSignals()...)

const firstRealTime syscall.Signal = 34

// realTimeSignals returns those that the C library leaves to programs.
func realTimeSignals() (all []syscall.Signal) {
	for sig := firstRealTime; sig <= lastSignal; sig++ {
		all = append(all, sig)
	}
	return all
}

// catchRelayed sends c the relayed signals but those to ignore, and returns them all.
func catchRelayed(c chan<- os.Signal, ignore signalSet) (set unix.Sigset_t) {
	for _, sig := range relayed {
		if set.Val[0] |= uint64(setOf(sig)); ignore&setOf(sig) != 0 {
			signal.Ignore(sig)
		} else {
			signal.Notify(c, sig)
		}
	}
	return set
}

// RunFront executes this command line again as the detached process, relays
// signals, and ends this process as the program ended. It returns only if the
// detached process fails. Call it on the main thread, which alone learns who
// sent a signal.
func RunFront() error {
	runtime.LockOSThread()
	caught := make(chan os.Signal, 16)
	ignored := ignoredAtStart()
	catchRelayed(caught, ignored)
	var group groupSignals
	group.start()
	pid, conn, err := spawnSelf([3]uintptr{0, 1, 2}, nil, func(fd string) (args, env []string) {
		return os.Args, append(os.Environ(), fmt.Sprintf("%s=%s %d", frontVariable, fd, ignored))
	})
	if err != nil {
		group.stop()
		return fmt.Errorf("cannot start the supervisor through /proc/self/exe: %w", explainExhaustion(err))
	}
	dropInherited()
	set := catchRelayed(caught, 0) // the program may come to handle those that it starts ignoring
	// The runtime leaves this one to the C library, so it would kill a thread that is not waiting for it.
	setAction(firstRealTime, ignoreAction)
	// SIGCHLD from this process itself says that the detached one is gone.
	set.Val[0] |= 1 << (unix.SIGCHLD - 1)
	if err := unix.PthreadSigmask(unix.SIG_BLOCK, &set, nil); err != nil {
		return err
	}
	waiter := unix.Gettid()
	relay := func(sig syscall.Signal, fromTerminal bool) {
		// The terminal signals the whole job, but a hang-up only the session's leader.
		sid, _ := unix.Getsid(0)
		switch toGroup := group.take(sig); {
		case fromTerminal && (sig != unix.SIGHUP || sid != os.Getpid()):
		case toGroup:
			_, _ = conn.Write([]byte{byte(sig) | sentToGroup})
		default:
			_, _ = conn.Write([]byte{byte(sig)})
		}
	}
	go func() {
		for s := range caught { // those that came while relayUntilGone was not waiting
			sig, _ := s.(syscall.Signal)
			relay(sig, (sig == unix.SIGINT || sig == unix.SIGQUIT || sig == unix.SIGWINCH) && inForeground())
		}
	}()
	go func() {
		var status [4]byte
		n, _ := conn.Read(status[:])
		group.stop()
		if n == len(status) {
			word, _ := abi.Decode[uint32](status[:])
			exitAs(syscall.WaitStatus(word))
		}
		_ = unix.Tgkill(os.Getpid(), waiter, unix.SIGCHLD)
	}()
	return relayUntilGone(pid, set, relay)
}

// relayUntilGone takes signals with their origin, which os/signal does not give.
// The kernel prefers the main thread for a signal to the process.
func relayUntilGone(pid int, set unix.Sigset_t, relay func(sig syscall.Signal, fromTerminal bool)) error {
	const fromKernel = 0x80 // SI_KERNEL
	for {
		var info unix.Siginfo
		sig, _, errno := unix.Syscall6(unix.SYS_RT_SIGTIMEDWAIT, uintptr(unsafe.Pointer(&set)), uintptr(unsafe.Pointer(&info)), 0, 8, 0, 0)
		const fromThread = -6 // SI_TKILL
		switch {
		case errno != 0:
		case syscall.Signal(sig) != unix.SIGCHLD:
			relay(syscall.Signal(sig), info.Code == fromKernel)
		case info.Code == fromThread:
			var status syscall.WaitStatus
			_, _ = ignoringEINTR(func() (int, error) { return syscall.Wait4(pid, &status, 0, nil) })
			sweep(tempPatterns())
			if status.Exited() { // it has said why
				os.Exit(status.ExitStatus())
			}
			return fmt.Errorf("the supervisor (process %d) was ended by %s, and with it every process that had a device open",
				pid, unix.SignalName(status.Signal()))
		}
	}
}

func inForeground() bool {
	stat, _ := os.ReadFile("/proc/self/stat")
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	const group, terminalGroup = 2, 5
	return len(fields) > terminalGroup && bytes.Equal(fields[group], fields[terminalGroup])
}

// exitAs ends this process with a status, by the same signal if there was one.
func exitAs(status syscall.WaitStatus) {
	if !status.Signaled() {
		os.Exit(status.ExitStatus())
	}
	runtime.LockOSThread()
	sig := status.Signal()
	var none unix.Sigset_t
	_ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) // the core that matters is the program's
	setAction(sig, defaultAction)
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &none, nil)
	_ = unix.Tgkill(os.Getpid(), unix.Gettid(), sig)
	os.Exit(128 + int(sig)) // the first process of a container cannot signal itself
}

// dropInherited lets go of all inherited descriptors but standard error, so that
// whoever holds their other ends sees the program close them.
func dropInherited() {
	toNull(0, 1)
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, e := range entries {
		if fd, err := strconv.Atoi(e.Name()); err == nil && fd > 2 && inheritable(fd) {
			closeFD(fd)
		}
	}
}

func toNull(fds ...int) {
	null, err := unix.Open(os.DevNull, unix.O_RDWR, 0)
	if err != nil {
		return
	}
	defer closeFD(null)
	for _, fd := range fds {
		_ = unix.Dup3(null, fd, 0)
	}
}

// Front is the detached process's connection to the front process.
type Front struct {
	conn    socket
	ignored signalSet
	caught  chan os.Signal
	missed  []os.Signal // that the job got before the program was in it
}

// FindFront returns nil unless [RunFront] started this process.
func FindFront() *Front {
	var fd int
	var ignored signalSet
	if _, err := fmt.Sscan(os.Getenv(frontVariable), &fd, &ignored); err != nil || !inheritable(fd) {
		return nil
	}
	_ = os.Unsetenv(frontVariable)
	unix.CloseOnExec(fd)
	// Until it detaches this process is in the job, whose signals are the program's.
	f := &Front{conn: socket(fd), ignored: ignored, caught: make(chan os.Signal, len(relayed))}
	catchRelayed(f.caught, ignored)
	return f
}

// beforeLaunch returns the signals that the program is to ignore. A nil f has none.
func (f *Front) beforeLaunch() signalSet {
	if f == nil {
		return 0
	}
	for len(f.caught) > 0 {
		f.missed = append(f.missed, <-f.caught)
	}
	return f.ignored
}

// Detach leaves the job and the terminal to p, and passes it the front's
// signals. If the front is killed, so is the program.
func (f *Front) Detach(p *Process) {
	job := unix.Getpgrp()
	_, _ = unix.Setsid()
	dropInherited()
	go func() {
		for _, s := range f.missed {
			sig, _ := s.(syscall.Signal)
			_ = p.Signal(sig)
		}
		var sig [1]byte
		for {
			if _, err := f.conn.Read(sig[:]); err != nil {
				_ = p.Signal(unix.SIGKILL)
				return
			}
			if group, _ := unix.Getpgid(p.pid); sig[0]&sentToGroup == 0 || group != job {
				_ = p.Signal(syscall.Signal(sig[0] &^ sentToGroup))
			}
		}
	}()
}

// Exit lets go of standard error and the working directory, and has the front end with status.
func (f *Front) Exit(status syscall.WaitStatus) {
	toNull(2)
	_ = os.Chdir("/")
	_, _ = f.conn.Write(abi.Encode(uint32(status)))
}
