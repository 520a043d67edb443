package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/outfile"
	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/timeline"
)

// labWindow is how many packets and events may pass while one packet is on its way.
const labWindow = 1 << 14

var errTimedOut = errors.New("the command outlived --timeout")

// labOptions are the flags of gorxe lab.
type labOptions struct {
	cfg        lab.Config
	kind, pcap string
	timeout    time.Duration
	check      checkOptions
	files      reportFiles
}

func newLabCommand(a *app) *cobra.Command {
	var o labOptions
	cmd := &cobra.Command{
		Use:   "lab --hosts LIST [flags] [--] CMD [ARG...]",
		Short: "Run a command beside a network of RDMA hosts, with no root",
		Long: `Run CMD beside some hosts on a switch, and exit with its status. When it ends,
so does everything that it has started. The status is 128+N if signal N ended CMD,
127 or 126 if CMD is missing or cannot be executed, and 1 if the lab could not be built
or only --check failed. In an interactive shell Ctrl-C goes to CMD, which may be a debugger.

CMD puts programs on a host with 'gorxe exec --host NAME', and finds the host's address
in GORXE_ADDR_NAME. A host written as NAME:2 has two interfaces, whose addresses are
in GORXE_ADDR_NAME_ETH0 and GORXE_ADDR_NAME_ETH1. GORXE_LAB is the lab's control socket.

On veth each host is a network namespace, so TCP fails when RDMA does, and nothing
outside the lab can be reached. In memory the hosts have addresses in 127.0.0.0/8.

With --json the verdict goes to standard error, as its last two lines.`,
		Example: `  gorxe lab --hosts server:2,client --check --report run.html -- sh -ec '
    gorxe exec --host server -- rping -s -p 7500 &
    gorxe wait --host server listening 7500
    gorxe exec --host client -- rping -c -a "$GORXE_ADDR_SERVER" -p 7500 &
    gorxe fault add --host server -i eth0 link-down after=1s for=2s
    wait $!'`,
		Args: func(_ *cobra.Command, args []string) error { return checkLabArgs(o.cfg.Hosts, args, o.timeout) },
		RunE: func(cmd *cobra.Command, args []string) error { return a.runLab(cmd.Context(), &o, args) },
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // what follows CMD is its own
	hostsFlag(cmd, &o.cfg.Hosts)
	labFlag(cmd, &o.kind)
	networkFlags(cmd, &o.cfg.Network)
	flags.DurationVar(&o.timeout, "timeout", 0, "end CMD after this `time`, and exit with 124")
	o.check.flags(cmd)
	pcapFlag(cmd, &o.pcap)
	o.files.flags(cmd)
	quirkFlag(cmd, &o.cfg.Quirks)
	return cmd
}

func hostsFlag(cmd *cobra.Command, hosts *lab.Hosts) {
	cmd.Flags().Var(hosts, "hosts", "the hosts, such as x,y:2 for x and a y with two interfaces")
}

func checkLabArgs(hosts lab.Hosts, args []string, timeout time.Duration) error {
	switch {
	case len(hosts) == 0:
		return usageError("name the hosts, as in --hosts server,client")
	case len(args) == 0:
		return usageError("CMD, the command to run, is missing")
	case timeout < 0:
		return usageError("--timeout must not be negative")
	}
	return nil
}

func (a *app) runLab(ctx context.Context, o *labOptions, args []string) (err error) {
	cfg := o.cfg
	if cfg.Kind, err = a.enterLab("lab", fabric.Kind(o.kind), netns.EnterAsUser); err != nil {
		return err
	}
	defer o.files.discard()
	if err := errors.Join(o.files.createBeside(o.pcap), o.check.load()); err != nil {
		return err
	}
	cfg.Check = lab.Check{On: o.check.Check, Strict: o.check.Strict, Suppressions: o.check.Suppressions, Waits: o.timeout > 0}
	if cfg.Handlers, cfg.Version = daemonJobs(), buildVersion().Version; o.files.wanted() || a.json {
		cfg.Timeline = timeline.New(labWindow)
	}
	if o.pcap != "" {
		file, err := outfile.PrepareCapture(ctx, o.pcap)
		if err != nil {
			return err
		}
		defer file.Close()
		cfg.Pcap = file
	}
	l, err := lab.Start(cfg)
	if err != nil {
		return err
	}
	if o.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, o.timeout, errTimedOut)
		defer cancel()
	}
	result, err := l.Run(ctx, lab.Command{Args: args, Stdin: a.stdin, Stdout: a.stdout, Stderr: a.stderr, Ended: interrupts.lend(cfg.Kind)})
	if err = errors.Join(err, l.Close()); err != nil {
		return a.labFailed(o, args, err)
	}
	return a.judgeLab(o, result, result.Case(cfg, args))
}

// labFailed reports a run without a result.
func (a *app) labFailed(o *labOptions, args []string, err error) error {
	fmt.Fprintln(a.stderr, "gorxe lab:", oneLine(err))
	status := exitFailure
	if start, ok := errors.AsType[*lab.StartError](err); ok {
		if status = exitCannotRun; start.NotFound {
			status = exitNotFound
		}
	}
	if err := a.writeVerdict(&o.files, report.Case{Name: report.Command(args...), Outcome: report.Failed, Summary: oneLine(err)}); err != nil {
		return err
	}
	return exitStatus(status)
}

func (a *app) judgeLab(o *labOptions, r *lab.Result, c report.Case) error {
	if r.CutShort != nil {
		fmt.Fprintln(a.stderr, "gorxe lab:", oneLine(r.CutShort))
	}
	for _, fate := range r.Crashes() {
		fmt.Fprintln(a.stderr, "gorxe lab:", printable(fate))
	}
	if failed := c.Outcome != report.Passed; o.check.Check {
		_ = r.Tally.Print(a.stderr, failed) // the exit status tells too
	} else if r.CutShort != nil {
		fmt.Fprint(a.stderr, r.Tally.Trouble(failed))
	}
	switch err := a.writeVerdict(&o.files, c); {
	case err != nil:
		return err
	case errors.Is(r.CutShort, errTimedOut):
		return exitStatus(exitTimedOut)
	case r.Status.Signaled():
		return exitStatus(exitSignalled + int(r.Status.Signal()))
	case r.Status.ExitStatus() != 0:
		return exitStatus(r.Status.ExitStatus())
	case c.Outcome != report.Passed:
		return exitStatus(exitFailure)
	}
	return nil
}
