// Package netns builds private networks out of Linux network namespaces, without
// root and without touching the machine's own interfaces.
//
// A program first moves into a sandbox, new user, network and mount namespaces in
// which it is root, by running itself again: see [Enter] and [Command]. There it
// can make any number of [Namespace] values and wire them together, or call
// [NewPair]. Tests use package netnstest.
//
// On other systems everything fails with [errors.ErrUnsupported].
package netns

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"syscall"
)

// ErrRefused means that the system does not let this process make namespaces.
var ErrRefused = errors.New("cannot create namespaces")

// marker is the variable that tells a process that it is in the sandbox, and whether as
// root or as its own user.
const marker, asRoot, asUser = "GORXE_LAB_SANDBOX", "1", "user"

// Inside reports whether this process is in a sandbox.
func Inside() bool { return os.Getenv(marker) == asRoot }

// Check reports why no sandbox can be made here, or nil if one can.
// The error wraps [ErrRefused] or [errors.ErrUnsupported].
func Check() error {
	_, err := sandboxAttr()
	return err
}

// Command returns a command that runs the current program with args in a new
// sandbox, where it should call [Enter]. It fails as [Check] does. Add to the
// command's Env rather than replace it. The process is killed if the thread that
// started it ends.
func Command(ctx context.Context, args ...string) (*exec.Cmd, error) {
	attr, err := sandboxAttr()
	if err != nil {
		return nil, err
	}
	self, err := os.Executable()
	if err != nil {
		return nil, fmt.Errorf("cannot find this program to run it again: %w", err)
	}
	cmd := exec.CommandContext(ctx, self, args...)
	cmd.Args[0] = os.Args[0]
	cmd.Env = append(os.Environ(), marker+"="+asRoot)
	cmd.SysProcAttr = attr
	return cmd, nil
}

// Enter puts the program in a sandbox. Inside one, it sets the loopback interface
// up and returns nil. Outside, it runs the program again in one, with the same
// arguments and standard streams, passes interrupts on, and exits with that
// process's status; it returns only if it cannot. So call it before doing anything
// that should not happen twice. A signal for the whole process group, such as
// Ctrl-C, reaches the program twice in quick succession.
func Enter() error { return enter(asRoot) }

// EnterAsUser is Enter for a program that runs the user's own, which may refuse to run as
// root. It keeps its user ID, and passes the capabilities for namespaces on to them.
func EnterAsUser() error { return enter(asUser) }

// Unmarked returns env for a program that is to make a sandbox of its own, if it needs one.
func Unmarked(env []string) []string {
	return slices.DeleteFunc(slices.Clone(env), func(e string) bool { return e == marker+"="+asUser })
}

func enter(as string) error {
	if os.Getenv(marker) == as {
		return loopbackUp()
	}
	cmd, err := Command(context.Background(), os.Args[1:]...)
	if err != nil {
		return err
	}
	if cmd.Env = append(cmd.Env, marker+"="+as); as == asUser {
		keepUser(cmd.SysProcAttr)
	}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	status, err := relay(cmd)
	if err == nil {
		os.Exit(status)
	}
	return err
}

// relay runs cmd in place of this process and returns the status to exit with.
func relay(cmd *exec.Cmd) (int, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM, syscall.SIGQUIT)
	defer close(signals)
	defer signal.Stop(signals)
	if err := cmd.Start(); err != nil {
		return 0, fmt.Errorf("cannot run this program again in a sandbox: %w", err)
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s) // it may have ended already
		}
	}()
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return 0, err
	}
	if s, ok := cmd.ProcessState.Sys().(syscall.WaitStatus); ok && s.Signaled() {
		return 128 + int(s.Signal()), nil
	}
	return cmd.ProcessState.ExitCode(), nil
}
