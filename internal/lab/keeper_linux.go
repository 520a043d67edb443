package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/chans"
)

func init() { //nolint:gochecknoinits // the keeper must take over before any main or TestMain
	if len(os.Args) < 2 || os.Args[0] != keeperName {
		return
	}
	if err := keep(Inside(), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "gorxe lab:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

func keep(c Client, args []string) error {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("cannot become a subreaper: %w", err)
	}
	conn, err := dial(context.Background(), c, callKeep, struct{}{})
	if err != nil {
		return err
	}
	dir, in, out := filepath.Dir(string(c)), json.NewDecoder(conn), json.NewEncoder(conn)
	var setup keeperSetup
	if err := in.Decode(&setup); err != nil {
		return err
	}
	if err := enter(setup.Namespace, "", dir); err != nil {
		return err
	}
	cmd := exec.Command(args[0], args[1:]...) //nolint:noctx // orders end it
	if cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr; errors.Is(cmd.Err, exec.ErrDot) {
		cmd.Err = nil // as a shell would
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: setup.Detached}
	if err := cmd.Start(); err != nil {
		notFound := errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist)
		return out.Encode(commandStart{Error: &StartError{fmt.Sprintf("cannot run %s: %v", args[0], errors.Unwrap(err)), notFound}})
	}
	_ = out.Encode(commandStart{}) // if this fails, so does reading
	_, _ = unix.Setsid()           // the terminal and the job's signals are the command's
	reaped := make(chan struct{})
	go func() {
		defer close(reaped)
		reap(cmd.Process.Pid, func(status syscall.WaitStatus) { _ = out.Encode(status) })
	}()
	for next := order(""); next != orderEnd; {
		if in.Decode(&next) != nil { // the lab was killed
			next = orderEnd
			defer os.RemoveAll(dir)
			// Each gorxe exec has seen that too, and removes its files if it gets the time.
			_ = cmd.Process.Kill()
			chans.Within(reaped, 200*time.Millisecond)
		}
		if next == orderTerminate {
			_ = cmd.Process.Signal(unix.SIGTERM) // it may have ended
		} else {
			killDescendants(os.Getpid())
		}
	}
	chans.Within(reaped, time.Second)
	return nil
}

// reap collects children until there are none, and reports the status of one.
func reap(pid int, report func(syscall.WaitStatus)) {
	for {
		var status syscall.WaitStatus
		switch got, err := syscall.Wait4(-1, &status, 0, nil); {
		case got == pid:
			report(status)
		case errors.Is(err, syscall.ECHILD):
			return
		}
	}
}
