// Package supervisor runs an unmodified program, and all its descendants, with
// RDMA devices that the kernel knows nothing about.
//
// A seccomp filter hands the supervisor the few system calls by which
// rdma-core's libraries open a device and send it commands. The supervisor
// answers the opens with descriptors of its own making, copies the commands to
// a [uverbs.Backend], and feeds that back end's events to the program through
// pipes. The filter is no security boundary.
//
// [Start] executes the running binary once more, as a launcher that prepares
// the program's process. This package's initialisation turns that process into
// the launcher, so neither main nor TestMain needs to do anything.
//
// # Intercepted calls
//
// In every mode the filter takes opens with exactly O_RDWR|O_CLOEXEC, RDMA netlink sockets,
// the uverbs ioctl, and marked calls. When a process asks for devices, the imports of open,
// fstat, ioctl and write in its libibverbs and librdmacm, and the sends of its netlink
// library, are pointed at stubs. A stub marks its call, and repeats one that a signal has
// withdrawn. gdb shows it as ?? and <signal handler called>.
//
// So a device or channel gets the lowest free descriptor, and works after dup. A channel is
// readable exactly while it has events, and each event gives EPOLLET an edge. A thread in
// rdma_get_cm_event sleeps in the kernel, where signals and pthread_cancel act as usual.
//
// A statically linked program has no imports, so its devices are known by their numbers.
// write and fstat on those are intercepted only in programs at fixed addresses, unless the
// hard limit on open files is 262,144 or more, the first program is a static PIE, the mode
// is trap, or the kernel forbids edits through /proc/PID/mem. Its threads that wait for a CM
// event notice a signal within half a second.
//
// Posts, receives and polls are not intercepted: a post is a plain write to a memory file.
// Every other call is a round trip to the supervisor.
//
// # When a process ends
//
// A request that arrives while a killed program dies gets no answer, like any later one. If
// the supervisor is killed, so is the process that opened each open device, and the last
// that registered memory on it. A wait on any other channel fails.
package supervisor

import (
	"fmt"
	"log/slog"
	"os"

	"github.com/gorxe/gorxe/internal/uverbs"
)

// Mode is the way in which the devices' paths are made visible.
type Mode string

// The modes, from best to worst.
const (
	// Auto takes the first of the others that works.
	Auto Mode = "auto"
	// Namespace mounts the paths in a private mount namespace.
	Namespace Mode = "namespace"
	// Redirect points programs at a temporary directory, by SYSFS_PATH and by
	// changing the paths among the constants in their memory.
	Redirect Mode = "redirect"
	// Trap sets SYSFS_PATH and intercepts every stat by path, which a signal can
	// then make fail with EINTR.
	Trap Mode = "trap"
)

// Config describes a program to start.
type Config struct {
	// Args are the program, which is looked up in this process's PATH, and its arguments.
	Args []string
	// Env is the program's environment; nil means this process's.
	Env []string
	// Dir is the program's working directory; empty means this process's.
	Dir string
	// Stdin, Stdout and Stderr are the standard streams; nil means the null device.
	// Other descriptors without close-on-exec are inherited at their numbers.
	Stdin, Stdout, Stderr *os.File

	// Backend supplies the devices.
	Backend uverbs.Connector
	// Mode is Auto if empty.
	Mode Mode
	// Logger gets warnings about what keeps the program from its devices, and at
	// the debug level the choice of mode and why each failed request failed.
	// Messages are whole sentences without attributes. Nil is silent.
	Logger *slog.Logger

	// Dedicated says that this process exists only to supervise. It then adopts
	// and reaps the program's orphans, and the program stays in its process
	// group. Otherwise the program gets a process group of its own.
	Dedicated bool
	// Front, if set, has the program start out ignoring the signals that its caller ignores.
	Front *Front
}

// ExecError reports that the program itself could not be executed.
type ExecError struct {
	Program string
	Err     error
}

func (e *ExecError) Error() string { return fmt.Sprintf("cannot run %s: %v", e.Program, e.Err) }

func (e *ExecError) Unwrap() error { return e.Err }
