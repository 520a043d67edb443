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
