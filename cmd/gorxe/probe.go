package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/outfile"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/internal/tool/probe"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
)

func probeJob() daemon.Call[probe.Options, probe.Event, probe.Result] {
	return daemon.Call[probe.Options, probe.Event, probe.Result]{
		Name: "probe",
		Serve: func(ctx context.Context, env daemon.Env, o probe.Options, report func(probe.Event)) (probe.Result, error) {
			return probe.Run(ctx, env.Manager, env.Device, o, report)
		},
	}
}

func newProbeCommand(a *app) *cobra.Command {
	var (
		o             probe.Options
		iface, output string
		unit          uint32
	)
	cmd := &cobra.Command{
		Use:   "probe nvmeof|iser|srp|rtrs|rds HOST[:PORT]",
		Short: "Log in to an NVMe-oF, iSER, SRP, RTRS or RDS target",
		Long: `Connect to a target, log in, say what it is, read the first 4 KiB of its disk and log out,
with the time of each step. RDS has no disk, and is pinged. A probe never writes to a disk.
Without --target, nvmeof lists what the discovery service offers. SRP's IDs are 16 or
32 hex digits, with or without 0x and colons.

The -o file is written only if something was read, and a new one has mode 0600. After
Ctrl-C the target has 3 s to finish a read and confirm the logout.

It opens the interface itself, unless a daemon owns that: then it runs in the daemon.`,
		Example: `  gorxe probe nvmeof 192.0.2.2
  gorxe probe iser --target iqn.2026-01.org.example:disk -o start.bin 192.0.2.2
  gorxe probe srp --target 0002:c903:00a1:b2c3 --hold 5m 192.0.2.2:5555`,
		Args:      wantArgs("PROTOCOL", "HOST"),
		ValidArgs: []string{"nvmeof", "iser", "srp", "rtrs", "rds"},
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		o.Protocol = probe.Protocol(strings.ToLower(args[0]))
		if err := o.Protocol.Check(); err != nil {
			return usageError(err.Error())
		}
		target, host, err := a.hostTarget(cmd.Context(), iface, args[1], 0)
		if err != nil {
			return err
		}
		o.Host = host
		if cmd.Flags().Changed("unit") {
			o.Unit = &unit
		}
		if err := o.Complete(); err != nil {
			return usageError(err.Error())
		}
		if output != "" && !o.ReadsDisk() {
			return usageError("neither RDS nor NVMe discovery has a disk to read: leave out -o")
		}
		if output == "-" && isTerminal(a.stdout) {
			return usageError("a disk's bytes are binary, so send them to a pipe or a file, as in 'gorxe probe ... -o - | xxd'")
		}
		return a.probe(cmd.Context(), target, o, output)
	}
	a.linkFlag(cmd)
	jobFlag(cmd, &iface)
	dscpFlag(cmd, &o.DSCP)
	flags := cmd.Flags()
	flags.StringVar(&o.Target, "target", "", "the `name` to log in to: subsystem NQN, target IQN, SRP service GUID or RNBD device path")
	flags.StringVar(&o.Initiator, "initiator", "", "this side's `name`: host NQN, iSCSI name, SRP port ID or RTRS session (default made up)")
	flags.Uint32Var(&unit, "unit", 0, "`number` of the namespace or LUN to read (default the first disk)")
	flags.StringVarP(&output, "output", "o", "", "write the bytes read to `file`, or with - to standard output and the rest to standard error")
	flags.DurationVar(&o.Hold, "hold", 0, "stay for this long, read once a second, and log in again after an outage")
	flags.DurationVar(&o.Timeout, "timeout", probe.DefaultTimeout, "give up when a step takes this long")
	return cmd
}

func (a *app) probe(ctx context.Context, target daemon.Target, o probe.Options, output string) error {
	var disk io.WriteCloser = unclosed{a.stdout}
	if output == "-" {
		a = a.withResultsOnStderr()
	} else if output != "" {
		file, err := outfile.Prepare(ctx, output, 0o600)
		if err != nil {
			return fmt.Errorf("cannot write %s: %w", output, cmp.Or(errors.Unwrap(err), err))
		}
		defer file.Close()
		disk = file
	}
	r, err := probeJob().Over(a.linkConfig()).Run(ctx, target, o, a.printProbeStep)
	if r.Logins == 0 {
		return err
	}
	// The file is written here and not by the job, which may run as another user.
	if output != "" && r.Data != nil {
		_, writeErr := disk.Write(r.Data)
		err = cmp.Or(err, writeErr, disk.Close())
	} else if output != "" && err == nil {
		err = fmt.Errorf("nothing was written for -o: %s is a discovery service, which has no disk", o.Target)
	}
	if !a.json {
		return cmp.Or(err, printProbeResult(a.stdout, r, o.Hold > 0))
	}
	r.Data = nil
	return cmp.Or(err, printJSON(a.stdout, struct {
		Type string `json:"type"`
		OK   bool   `json:"ok"`
		probe.Result
	}{"summary", err == nil, r}))
}

// printProbeStep leaves it to the summary to report a failure to write.
func (a *app) printProbeStep(e probe.Event) {
	if a.json {
		_ = printJSON(a.stdout, struct {
			Type string `json:"type"`
			probe.Event
		}{"step", e})
		return
	}
	line := fmt.Sprintf("%8.3fs  %-11s %9.3f ms  %s", e.Seconds, e.Step, e.Micros/1000, cmp.Or(e.Error, e.Detail))
	fmt.Fprintln(a.stdout, printable(strings.TrimRight(line, " ")))
}

func printProbeResult(w io.Writer, r probe.Result, held bool) error {
	text := "\n"
	field := func(name, value string) {
		if value != "" {
			text += fmt.Sprintf("%-10s %s\n", name, printable(value))
		}
	}
	field("host", r.Host.String())
	field("target", r.Target)
	field("initiator", r.Initiator)
	field("speaks", r.Version)
	field("model", strings.TrimSpace(r.Vendor+" "+r.Model))
	field("revision", r.Revision)
	field("serial", r.Serial)
	if d := r.Disk; d != nil {
		field("disk", fmt.Sprintf("%s, %s of %d bytes (%.1f MiB)",
			d.Name, plural.Count(d.Blocks, "block"), d.BlockSize, float64(d.Blocks)*float64(d.BlockSize)/(1<<20)))
	}
	field("SHA-256", r.SHA256)
	if held {
		field("held", fmt.Sprintf("%s, %s, %s", plural.Count(r.Reads, "read"), plural.Count(r.Outages, "outage"), plural.Count(r.Logins, "login")))
	}
	if r.Subsystems != nil {
		field("offers", plural.Count(len(r.Subsystems), "subsystem"))
	}
	if len(r.Subsystems) == 0 {
		_, err := io.WriteString(w, text)
		return err
	}
	fmt.Fprintln(w, text)
	return printTable(w, []string{"NQN", "TYPE", "TRANSPORT", "ADDRESS", "PORT"}, r.Subsystems, func(s ulp.Subsystem) []string {
		return []string{s.NQN, s.Type, s.Transport, s.Address, s.Service}
	})
}
