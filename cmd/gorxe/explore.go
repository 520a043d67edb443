package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/outfile"
	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/tool/explorer"
)

// exploreOptions are the flags of gorxe explore.
type exploreOptions struct {
	cfg        explorer.Config
	faults     []string
	only       explore.Case
	kind, pcap string
	check      checkOptions
	files      reportFiles
}

func newExploreCommand(a *app) *cobra.Command {
	var o exploreOptions
	cmd := &cobra.Command{
		Use:   "explore (--hosts LIST | -i IFACE) [flags] [--] CMD [ARG...]",
		Short: "Try each fault at each packet of a command, and report what it does not survive",
		Long: `Run CMD in a lab, as 'gorxe lab' does, to learn its packets. Then run it again for
each fault at each of them, many cases at once, and report those in which a program
crashes, hangs, leaks a connection or fails.

CMD must succeed when one packet is lost, repeated or late. After an outage or a crash
it may fail, but it must end. Leave servers in the background: they are watched until
things have settled, and then ended.

A case is named as in drop:client:rtu:1, and the first run is no-faults. The faults:

  drop, duplicate  the packet is lost, or arrives twice
  delay            it arrives 0.2 s after its sender's next packet, or after 10 s
  link-down        its sender has that outage for good; so for carrier-loss, ifdown
                   and device-remove
  crash            the host that it is for crashes
  fail             a call returns ENOMEM, as in fail:server:ibv_reg_mr:2; for calls that
                   open, create, register, resize, bind, resolve, listen, connect,
                   accept or join

--pairs adds a later fault to one that passed, as in drop:client:req:1,crash:client:req:2.

With -i there is no lab. CMD gets a device on that interface, the faults go on its
packets in both directions, and one case runs at a time. THIS CAN HANG THE PEER, so
that it needs a reboot: use it only on a machine that you may break. A delayed packet
then comes right behind the next, and there are no pairs and no failed calls. One run of
--health may take 30 s, and three in a row must agree.

The exit status is 1 if a case went wrong, if the run without faults failed, or if nothing
was tested. Otherwise it is 130 after Ctrl-C or SIGTERM, and the cases so far are reported.`,
		Example: `  gorxe explore --hosts server,client --report cases.html -- sh -ec '
    gorxe exec --host server -- rping -s -P &
    gorxe wait --host server listening 7174
    gorxe exec --host client -- rping -c -C 2 -a "$GORXE_ADDR_SERVER"'`,
		Args: o.validate,
		RunE: func(cmd *cobra.Command, args []string) error {
			o.cfg.Args, o.cfg.Stretch = args, !cmd.Flags().Changed("timeout")
			return a.runExplore(cmd.Context(), &o)
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // what follows CMD is its own
	hostsFlag(cmd, &o.cfg.Lab.Hosts)
	flags.StringVarP(&o.cfg.Lab.Interface, "interface", "i", "", "test a real peer through this `interface`, in place of a lab")
	a.linkFlag(cmd)
	flags.StringVar(&o.cfg.Health, "health", "", "with -i: after each case, this shell `command` must come to say what it said before")
	labFlag(cmd, &o.kind)
	networkFlags(cmd, &o.cfg.Lab.Network)
	flags.StringSliceVar(&o.faults, "faults", []string{"drop", "duplicate", "delay", "link-down", "crash"},
		"the `list` of faults to try; there are also carrier-loss, ifdown, device-remove, and fail for calls")
	flags.Func("only", "run only the case of this `name`, and show its output", func(name string) (err error) {
		o.only, err = explore.ParseCase(name)
		return err
	})
	flags.Func("from", "go on with a search at the case of this `name`", func(name string) error {
		o.cfg.From = name
		_, err := explore.ParseCase(name)
		return err
	})
	flags.IntVar(&o.cfg.Sample.Between, "sample", 1, "of each kind of data packet, take this `number` beside the first and the last")
	flags.Uint64Var(&o.cfg.Sample.Seed, "seed", 0, "the `number` that chooses the sample")
	flags.IntVar(&o.cfg.Pairs, "pairs", 0, "also run up to this `number` of cases with two faults")
	flags.DurationVar(&o.cfg.Timeout, "timeout", explorer.DefaultTimeout,
		"a case has hung after this `time`, or with 0 never; the default grows with a slow command")
	flags.DurationVar(&o.cfg.Budget, "budget", 10*time.Minute, "start no case after this `time`; 0 is no limit")
	flags.IntVar(&o.cfg.Jobs, "jobs", 0, "run this `number` of cases at once (default as many as fit)")
	o.check.flags(cmd)
	flags.Lookup("check").Usage = "run the lifecycle checker, as explore always does"
	pcapFlag(cmd, &o.pcap)
	flags.Lookup("pcap").Usage = "with --only: " + flags.Lookup("pcap").Usage
	o.files.flags(cmd)
	quirkFlag(cmd, &o.cfg.Lab.Quirks)
	return cmd
}

func (o *exploreOptions) validate(cmd *cobra.Command, args []string) error {
	cfg, senders := &o.cfg, o.cfg.Lab.Hosts
	for _, name := range o.faults {
		f := explore.Fault(strings.ToLower(strings.TrimSpace(name)))
		if err := f.Check(); err != nil && f != explore.Fail {
			return usageError(fmt.Sprintf("--faults: %v, or %s for calls", err, explore.Fail))
		}
		if !slices.Contains(cfg.Faults, f) {
			cfg.Faults = append(cfg.Faults, f)
		}
	}
	if cfg.Lab.Interface != "" {
		if err := refuseFlags(cmd, "-i", "hosts", "lab", "latency", "bandwidth", "mtu", "switch-mtu", "jobs", "pairs"); err != nil {
			return err
		}
		if slices.Contains(cfg.Faults, explore.Fail) || o.only.FailsCalls() {
			return usageError("the fault fail needs a lab, so it does not go with -i")
		}
		senders = lab.Hosts{{Name: explore.Local, Interfaces: 1}, {Name: explore.Peer, Interfaces: 1}}
	} else if cmd.Flags().Changed("link") {
		return usageError("--link is for a real peer; name its interface with -i")
	} else if cfg.Health != "" {
		return usageError("--health is for a real peer; name its interface with -i")
	}
	if err := checkLabArgs(senders, args, cfg.Timeout); err != nil {
		return err
	}
	switch {
	case min(cfg.Sample.Between, cfg.Pairs, cfg.Jobs) < 0 || cfg.Budget < 0:
		return usageError("--sample, --pairs, --jobs and --budget must not be negative")
	case len(o.faults) == 0:
		return usageError("--faults names no fault")
	case o.only != nil && cfg.From != "":
		return usageError("--only runs one case, so it does not go with --from")
	case o.only == nil && o.pcap != "":
		return usageError("--pcap holds one case; name it with --only")
	}
	for _, step := range o.only {
		if !slices.ContainsFunc(senders, func(h lab.Spec) bool { return h.Name == step.Host() }) {
			return usageError(fmt.Sprintf("--only names the host %s, which is not among %s", step.Host(), &senders))
		}
	}
	return nil
}

func (a *app) runExplore(ctx context.Context, o *exploreOptions) (err error) {
	cfg := o.cfg
	if cfg.Lab.Interface == "" {
		if cfg.Lab.Kind, err = a.enterLab("explore", fabric.Kind(o.kind), netns.EnterAsUser); err != nil {
			return err
		}
	}
	defer o.files.discard()
	if err := errors.Join(o.files.createBeside(o.pcap), o.check.load()); err != nil {
		return err
	}
	cfg.Lab.Check = lab.Check{Strict: o.check.Strict, Suppressions: o.check.Suppressions}
	cfg.Lab.Handlers, cfg.Lab.Version, cfg.Lab.Link = daemonJobs(), buildVersion().Version, a.linkConfig()
	shown := exploreProgress{app: a}
	cfg.Notice, cfg.Done = shown.notice, shown.done
	cfg.Repeat = func(name string, timeout time.Duration) string { return repeatCommand(a.args, cfg.Args, name, timeout) }

	var found explorer.Result
	if o.only == nil {
		found, err = explorer.All(ctx, cfg)
	} else {
		found, err = explorer.Only(ctx, cfg, o.only, a.exploreTerminal(ctx, o.pcap, cfg.Lab.Kind))
	}
	shown.bar.clear()
	if err != nil { // the files must not show the cases so far as a pass
		found.Cases = append(found.Cases, report.Case{Name: "explore", Outcome: report.Failed, Summary: oneLine(err), Command: a.newReport("").Command})
	}
	result := a.newReport("explore "+report.Command(cfg.Args...), found.Cases...)
	if result.Omitted = found.Omitted; found.Next != "" {
		defer shown.notice("to go on with the cases that were not run, add --from " + found.Next)
	}
	if a.json {
		if err != nil {
			shown.done(&found.Cases[len(found.Cases)-1], 0)
		}
		err = errors.Join(shown.err, printJSON(a.stdout, result.Summary()))
	} else {
		err = result.WriteText(a.stdout)
	}
	switch err, outcome := errors.Join(err, o.files.write(result)), result.Summary().Outcome; {
	case err != nil:
		return err
	case ctx.Err() != nil && result.Summary().Failed == 0:
		return exitStatus(exitSignalled + int(syscall.SIGINT))
	case outcome != report.Passed:
		return exitStatus(exitFailure)
	}
	return nil
}

func (a *app) exploreTerminal(ctx context.Context, pcap string, kind fabric.Kind) explorer.Terminal {
	t := explorer.Terminal{Stdin: a.stdin, Stdout: a.stdout, Stderr: a.stderr, Lend: func() func() { return interrupts.lend(kind) }}
	if a.json {
		t.Stdout = a.stderr
	}
	if pcap != "" {
		t.Pcap = func() (io.WriteCloser, error) { return outfile.PrepareCapture(ctx, pcap) }
	}
	return t
}

// repeatCommand returns the command line that runs one case of the search that all has
// asked for, and overwrites none of its files.
func repeatCommand(all, command []string, name string, timeout time.Duration) string {
	dropped := strings.Fields("only from timeout report junit pcap faults sample seed pairs budget jobs")
	words, own := []string{"gorxe"}, all[:len(all)-len(command)]
	for i := 0; i < len(own); i++ {
		flag, isFlag := strings.CutPrefix(own[i], "--")
		switch flag, _, hasValue := strings.Cut(flag, "="); {
		case !isFlag || !slices.Contains(dropped, flag) && flag != "" && flag != "json":
			words = append(words, own[i])
		case slices.Contains(dropped, flag) && !hasValue:
			i++
		}
	}
	if timeout != explorer.DefaultTimeout {
		words = append(words, "--timeout", timeout.String())
	}
	return report.Command(slices.Concat(words, []string{"--only", name, "--"}, command)...)
}

// exploreProgress shows a search while it runs.
type exploreProgress struct {
	*app
	bar                  progress
	known, judged, wrong int
	err                  error // of printing
}

func (p *exploreProgress) notice(text string) {
	p.bar.clear()
	fmt.Fprintln(p.stderr, "gorxe explore:", text)
}

func (p *exploreProgress) done(c *report.Case, known int) {
	if p.judged++; c.Wrong() {
		p.wrong++
	}
	if p.bar.clear(); p.json && p.err == nil {
		p.err = printJSON(p.stdout, c.JSON())
	}
	if known > max(p.known, 1) {
		p.known, p.bar = known, p.newProgress(int64(known))
	}
	p.bar.set(int64(p.judged), fmt.Sprintf("%d of %d cases, %d wrong", p.judged, p.known, p.wrong))
}
