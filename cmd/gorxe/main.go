// Command gorxe is RoCEv2 in user space: a daemon for ordinary Ethernet
// interfaces, and tools that test, break and explain RDMA connections.
//
// This package holds flags and printing only, one file per command. Results go
// to standard output and everything else to standard error. The exit status is
// 0 for success, 1 for a failure and 2 for wrong usage.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/osmem"
	"github.com/gorxe/gorxe/roce"
)

const (
	exitFailure = 1
	exitUsage   = 2
)

// The statuses that env and shells have for a program that did not start or was ended by
// a signal, and that timeout has for one that took too long.
const (
	exitTimedOut  = 124
	exitCannotRun = 126
	exitNotFound  = 127
	exitSignalled = 128
)

// realTime has the short limits that no flag changes. Tests that run the command
// as a process raise them, since a busy machine may stall one for longer.
var realTime = struct {
	// signalEcho is how long a repeated signal counts as the same one.
	signalEcho time.Duration
	stopLimit  time.Duration
	perfACK    roce.Timeout // 0 for perf's own
}{signalEcho: 500 * time.Millisecond, stopLimit: stopLimit}

func main() {
	ctx := interrupts.watch()
	go osmem.Run(ctx)
	os.Exit(run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

// run runs one command line and returns its exit status.
func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := newRootCommand(&app{args: args, stdin: stdin, stdout: stdout, stderr: stderr})
	started := false
	root.PersistentPreRun = func(*cobra.Command, []string) { started = true }
	root.SetArgs(args)

	cmd, err := root.ExecuteContextC(ctx)
	var status exitStatus
	switch {
	case err == nil:
		return 0
	case errors.As(err, &status):
		return int(status)
	case !started || errors.As(err, new(usageError)):
		fmt.Fprintf(stderr, "%s: %s (see '%[1]s --help')\n", cmd.CommandPath(), oneLine(err))
		return usageStatus(cmd)
	default:
		fmt.Fprintf(stderr, "%s: %s\n", cmd.CommandPath(), oneLine(err))
		return exitFailure
	}
}

// exitStatus is the error of a command that has said all there is to say, and
// only needs to exit with this status.
type exitStatus int //nolint:errname // it reads as what it is at the call

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// usageError is a wrong command line that a command found by itself. What
// cobra finds in flags and arguments counts as one too.
type usageError string

func (e usageError) Error() string { return string(e) }

// oneLine returns the text of err on one line, safe for a terminal.
func oneLine(err error) string {
	var b strings.Builder
	for line := range strings.Lines(err.Error()) {
		line = strings.TrimSpace(line)
		if line == "" {
			continue
		}
		if sofar := b.String(); strings.HasSuffix(sofar, "?") || strings.HasSuffix(sofar, ":") {
			b.WriteString(" ")
		} else if sofar != "" {
			b.WriteString("; ")
		}
		b.WriteString(line)
	}
	return printable(b.String())
}
