package main

import (
	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/supervisor"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
)

// execOptions are the flags of gorxe exec.
type execOptions struct {
	interfaces     []string
	mode, pcap     string
	check          checkOptions
	trace, verbose bool
	faults         []fault.Rule
	quirks         rxe.Quirks
	files          reportFiles
}

func newExecCommand(a *app) *cobra.Command {
	o := execOptions{mode: string(supervisor.Auto)}
	cmd := &cobra.Command{
		Use:   "exec [flags] [--] PROG [ARG...]",
		Short: "Run an unmodified RDMA program, with no kernel module and no root",
		Long: `Run PROG, and all its descendants, with an RDMA device rxe0.

Without -i the device is private: nothing leaves the process, so start server
and client under one 'gorxe exec'. It answers for loopback and this host's
addresses, and GID 1 is IPv4. Each -i is a device on the wire. If a daemon owns
that interface, or --socket or GORXE_SOCKET names one, PROG shares its devices.

Streams, signals and the exit status pass through, as with env. The status is
127 if PROG is missing, 126 if it cannot be executed, and 1 if gorxe fails. PROG
needs libibverbs' rxe provider (the Debian package ibverbs-providers). It gets
GORXE_SOCKET, which leads gorxe's other commands to its device.

gorxe prints only to standard error. With --json the verdict is the last two
lines there.`,
		Example: `  gorxe exec -- ibv_devinfo
  gorxe exec --check --report run.html --junit run.xml -- make test
  gorxe exec --fault 'drop rate=1%' -- sh -c 'rping -s -C 9 & sleep 1; rping -c -a 127.0.0.1 -C 9 -v'
  sudo gorxe exec -i eth0 -- ib_write_bw -x 1 192.0.2.2`,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return usageError("PROG, the program to run, is missing")
			}
			if cmd.Flags().Changed("link") && len(o.interfaces) == 0 {
				return usageError("--link is for a device on the wire; name its interface with -i")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error { return runExec(cmd.Context(), a, &o, args) },
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // what follows PROG is its own
	flags.StringArrayVarP(&o.interfaces, "interface", "i", nil, "put a device on this `interface`; may be repeated")
	a.linkFlag(cmd)
	o.check.flags(cmd)
	pcapFlag(cmd, &o.pcap)
	o.files.flags(cmd)
	flags.BoolVar(&o.trace, "trace", false, "print the device's events")
	flags.BoolVarP(&o.verbose, "verbose", "v", false, "say which mode is used, and why requests fail and packets are dropped")
	flags.Func("fault", "apply a fault `rule`, such as 'link-down after=1s', timed from the start; may be repeated", func(text string) error {
		rule, err := fault.Parse(text)
		o.faults = append(o.faults, rule)
		return err
	})
	quirkFlag(cmd, &o.quirks)
	choiceFlag(cmd, &o.mode, "mode", "how the device is made visible",
		string(supervisor.Auto), string(supervisor.Namespace), string(supervisor.Redirect), string(supervisor.Trap))
	return cmd
}
