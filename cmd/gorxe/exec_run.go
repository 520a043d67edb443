//go:build linux && (amd64 || arm64)

package main

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/supervisor"
	"github.com/gorxe/gorxe/internal/supervisor/devices"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/rxe/trace"
)

func init() { //nolint:gochecknoinits // only here is main sure to be on the main thread, which RunFront needs
	if slices.Contains(os.Args, "exec") {
		runtime.LockOSThread()
	}
}

// runExec runs twice: in the process that the user started, and then in the
// detached one, which does the work.
func runExec(ctx context.Context, a *app, o *execOptions, args []string) error {
	front := supervisor.FindFront()
	if front == nil {
		return supervisor.RunFront()
	}
	log := slog.New(lineLog{w: a.stderr, prefix: "gorxe exec", verbose: o.verbose})
	if err := errors.Join(o.files.createBeside(o.pcap), o.check.load()); err != nil {
		o.files.discard()
		return err
	}
	opts := o.deviceOptions(a, log)
	run := &execRun{args: args, started: time.Now(), timeline: opts.Timeline}
	notStarted := func(err error) error {
		run.fail(err)
		if err := run.report(a, &o.files); err != nil {
			log.Error(oneLine(err))
		}
		return startStatus(err, log)
	}
	member, err := a.joinLab(ctx, args, &opts)
	if err != nil {
		return notStarted(err)
	}
	defer member.Leave()
	set, err := devices.Open(ctx, opts)
	if err != nil {
		return notStarted(err)
	}
	defer set.Close()
	p, err := supervisor.Start(supervisor.Config{
		Args: args, Env: set.Environ(os.Environ()), Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
		Backend: set.Connect, Mode: supervisor.Mode(o.mode), Logger: log, Dedicated: true, Front: front,
	})
	if err != nil {
		return notStarted(err)
	}
	front.Detach(p)
	member.Started(p.PID(), set.Tally)

	failed := false
	fail := func(err error) {
		log.Error(oneLine(err))
		run.fail(err)
		failed = true
	}
	if err := set.BeginPcap(); err != nil {
		fail(err)
	}
	status := p.Wait()
	run.ended(status)
	member.Ended(status)
	if survivors := p.Settle(); survivors {
		run.remarks = append(run.remarks, "some of its descendants are still running")
	} else if err := set.Close(); err != nil { // the interface must be free, and the capture whole, when the command returns
		fail(err)
	}
	if tally := set.Tally(); o.check.Check {
		failed = !run.judge(a.stderr, &tally) || failed
	} else if line := tally.FirstFailureLine(false); line != "" && status != 0 && (member == nil || !member.Check.On) {
		log.Warn(line)
	}
	if err := run.report(a, &o.files); err != nil {
		log.Error(oneLine(err))
		failed = true
	}
	if failed && status == 0 {
		status = syscall.WaitStatus(exitFailure << 8)
	}
	front.Exit(status)
	<-p.Done()
	return nil
}

func (o *execOptions) deviceOptions(a *app, log *slog.Logger) devices.Options {
	opts := devices.Options{
		Interfaces: o.interfaces, Link: a.linkConfig().Kind, Socket: a.socket(), Faults: o.faults, Quirks: o.quirks, Pcap: o.pcap, Checker: o.check.checker(), Strict: o.check.Strict,
		Handlers: daemonJobs(), Version: buildVersion().Version, Logger: log,
	}
	if o.files.wanted() || a.json {
		opts.Timeline, opts.Host = timeline.New(execWindow), execHost
	}
	if o.trace {
		opts.Trace = trace.RecorderFunc(func(e trace.Event) { a.printEvent(a.stderr, e) })
	}
	return opts
}

// startStatus gives the error of a program that cannot be executed its exit status.
func startStatus(err error, log *slog.Logger) error {
	if _, ok := errors.AsType[*supervisor.ExecError](err); !ok {
		return err
	}
	log.Error(err.Error())
	if errors.Is(err, fs.ErrNotExist) {
		return exitStatus(exitNotFound)
	}
	return exitStatus(exitCannotRun)
}
