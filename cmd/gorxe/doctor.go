package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/dscp"
	"github.com/gorxe/gorxe/internal/tool/doctor"
	"github.com/gorxe/gorxe/rxe/link"
)

func doctorJob() daemon.Call[doctor.Options, doctor.Finding, daemon.None] {
	return daemon.Call[doctor.Options, doctor.Finding, daemon.None]{
		Name: "doctor",
		Serve: func(ctx context.Context, env daemon.Env, o doctor.Options, report func(doctor.Finding)) (daemon.None, error) {
			return daemon.None{}, env.Within(func() error {
				if env.Link() == link.KindUDP {
					return doctor.ExamineUDP(ctx, env.Manager, env.Device, o, report)
				}
				return doctor.Examine(ctx, env.Device, o, report)
			})
		},
	}
}

func newDoctorCommand(a *app) *cobra.Command {
	var (
		iface string
		mark  dscp.Value
	)
	cmd := &cobra.Command{
		Use:   "doctor [HOST]",
		Short: "Say what will not work here, and the remedy",
		Long: `Check privileges, the kernel, who holds UDP port 4791, whether 'gorxe exec' works,
and each interface's GIDs and MTU. That only reads, so anyone may run it.

With -i it also opens the interface, or asks the daemon that owns it. With HOST it
checks the route, the neighbour, whether a connection manager answers, and the largest
packet that gets through. It sends pings, and requests about connections and ports
that do not exist, so HOST needs no listener and keeps no state. On the UDP link it
sends no pings, and cannot try large packets. With --dscp it checks that the path
neither drops nor remarks that class.

Each line is ok, warn, fail or unknown. The exit status is 1 if any is fail.`,
		Example: `  gorxe doctor
  sudo gorxe doctor 192.0.2.2`,
		Args: wantArgs("[HOST]"),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) == 0 && cmd.Flags().Changed("dscp") {
				return usageError("--dscp marks the packets to HOST, which is missing")
			}
			target := a.target(iface)
			if len(args) > 0 {
				if target, _, err = a.hostTarget(cmd.Context(), iface, args[0], 0); err != nil {
					return err
				}
			}
			return a.doctor(cmd.Context(), target, doctor.Options{Host: target.Host, DSCP: mark})
		},
	}
	a.linkFlag(cmd)
	jobFlag(cmd, &iface)
	dscpFlag(cmd, &mark)
	return cmd
}

func (a *app) doctor(ctx context.Context, target daemon.Target, o doctor.Options) error {
	var failed bool
	var writeErr error
	report := func(f doctor.Finding) {
		failed = failed || f.Verdict == doctor.Fail
		writeErr = cmp.Or(writeErr, a.printFinding(f))
	}
	switch {
	case !a.hostInMemory:
		doctor.System(report)
	case target.Host.IsValid():
		return errors.New("a lab in memory has no routes or wire to examine; try `gorxe ping`, or --lab veth")
	default:
		target.Interface = cmp.Or(target.Interface, "rxe0")
	}
	if target.Interface == "" && !target.Host.IsValid() {
		doctor.Survey(report)
	} else if err := a.examine(ctx, target, o, report); err != nil {
		return err
	}
	if failed && writeErr == nil {
		return exitStatus(exitFailure)
	}
	return writeErr
}

// examine runs the job. If that cannot start, it reports what can be read instead.
func (a *app) examine(ctx context.Context, target daemon.Target, o doctor.Options, report func(doctor.Finding)) error {
	started := false
	_, err := doctorJob().Over(a.linkConfig()).Run(ctx, target, o, func(f doctor.Finding) {
		started = true
		report(f)
	})
	switch {
	case ctx.Err() != nil:
		return fmt.Errorf("stopped before the last check: %w", context.Cause(ctx))
	case err == nil || started:
		return err
	}
	iface := target.Interface
	if iface == "" {
		var routeErr error
		if iface, routeErr = link.InterfaceFor(target.Host, a.linkConfig()); routeErr != nil {
			report(doctor.NoRoute(routeErr))
			return nil
		}
	}
	doctor.Unopened(iface, target.Host, err, report)
	return nil
}

func (a *app) printFinding(f doctor.Finding) error {
	if a.json {
		return printJSON(a.stdout, f)
	}
	const line = "%-7s  %-10s  %s\n"
	text := fmt.Sprintf(line, printable(string(f.Verdict)), printable(f.Check), printable(f.Detail))
	if f.Remedy != "" {
		text += fmt.Sprintf(line, "", "", "remedy: "+printable(f.Remedy))
	}
	_, err := fmt.Fprint(a.stdout, text)
	return err
}
