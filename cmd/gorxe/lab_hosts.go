package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/lab"
)

// addHostFlags adds --host to the commands that ask a daemon or use a device.
func addHostFlags(a *app, root *cobra.Command) {
	for _, cmd := range root.Commands() {
		if cmd.GroupID == "daemon" || slices.Contains([]string{"exec", "ping", "perf", "probe", "peer", "doctor", "wait"}, cmd.Name()) {
			hostFlag(cmd, &a.host)
			a.runOnHost(cmd)
		}
	}
}

func hostFlag(cmd *cobra.Command, host *string) {
	cmd.PersistentFlags().StringVar(host, "host", "", "inside 'gorxe lab': the `name` of the host")
}

// runOnHost has a command and its subcommands use the daemon of --host.
func (a *app) runOnHost(cmd *cobra.Command) {
	for _, sub := range cmd.Commands() {
		a.runOnHost(sub)
	}
	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if cmd.Flags().Changed("host") {
			if err := a.goToHost(cmd); err != nil {
				return err
			}
		}
		err := run(cmd, args)
		if errors.Is(err, ctlsock.ErrNoDaemon) && lab.Inside() != "" && a.socket() == "" {
			return usageError("inside a lab, name a host with --host")
		}
		return err
	}
}

func (a *app) goToHost(cmd *cobra.Command) error {
	if err := refuseFlags(cmd, "--host", "socket"); err != nil {
		return err
	}
	if lab.Inside() == "" {
		return usageError("--host: " + lab.ErrOutside.Error())
	}
	h, err := lab.Inside().Host(cmd.Context(), a.host)
	if err == nil {
		a.socketFlag, a.hostInMemory, err = h.Socket, h.Namespace == "", h.Check()
	}
	if err == nil && (cmd.Name() == "exec" || cmd.Name() == "doctor") { // the others leave it all to the daemon
		err = h.Enter()
	}
	return err
}

func newHostsCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use:   "hosts",
		Short: "List the lab's hosts",
		Args:  wantArgs(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			switch hosts, err := lab.Inside().Hosts(cmd.Context()); {
			case err != nil:
				return err
			case a.json:
				return printJSON(a.stdout, hosts)
			default:
				return printTable(a.stdout, strings.Fields("HOST STATE ADDRESSES"), hosts, func(h lab.Host) []string {
					return []string{h.Name, h.State, strings.Trim(fmt.Sprint(h.Addresses), "[]")}
				})
			}
		},
	}
}

func newCrashCommand() *cobra.Command {
	return hostCommand(&cobra.Command{
		Use:   "crash --host NAME",
		Short: "Cut a host's power",
		Long: `Kill a host's programs and cut it off, without a word to any peer. Its fault rules
go with it. It stays down until 'gorxe restart'.`,
	}, lab.Client.Crash)
}

func newRestartCommand() *cobra.Command {
	return hostCommand(&cobra.Command{
		Use:   "restart --host NAME",
		Short: "Start a host again",
		Long: `Start a host again, with the same addresses, no programs and no memory of its
connections. One that is running crashes first.`,
	}, lab.Client.Restart)
}

// hostCommand completes a command that does one thing to a host.
func hostCommand(cmd *cobra.Command, do func(lab.Client, context.Context, string) error) *cobra.Command {
	var host string
	hostFlag(cmd, &host)
	cmd.Args = wantArgs("[NAME]")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if (host == "") == (len(args) == 0) {
			return usageError("name one host, as in --host server")
		}
		return do(lab.Inside(), cmd.Context(), host+strings.Join(args, ""))
	}
	return cmd
}

func newWaitCommand(a *app) *cobra.Command {
	var (
		iface   string
		count   int
		timeout time.Duration
	)
	cmd := &cobra.Command{
		Use:   "wait listening|connected|disconnected|qp [ARG]",
		Short: "Wait for a listener, a connection or a QP state",
		Long: `Wait until a lab's host, or a daemon, gets to a state. Fail after --timeout, and say
what was there instead.

  listening PORT       a program listens on that RDMA CM port or, in a lab, TCP port;
                       write rdma:PORT or tcp:PORT for only one of them
  connected [PORT]     a connection is established, to a listener on that port
  disconnected [PORT]  none is, or its QP has failed
  qp STATE             a QP is in RESET, INIT, RTR, RTS, SQD, SQE or ERR`,
		Example: `  gorxe wait --host server listening 7500
  gorxe wait --host server connected --count 2
  gorxe wait --host client qp ERR --timeout 1m`,
		RunE: func(cmd *cobra.Command, args []string) error {
			want, err := lab.ParseCondition(args, count)
			if err != nil {
				return usageError(err.Error())
			}
			ctx, cancel := context.WithTimeoutCause(cmd.Context(), timeout, fmt.Errorf("gave up on %q after %v", strings.Join(args, " "), timeout))
			defer cancel()
			return lab.Inside().Wait(ctx, a.host, a.target(iface), want)
		},
	}
	deviceFlag(cmd, &iface)
	cmd.Flags().IntVar(&count, "count", 1, "wait for this many")
	cmd.Flags().DurationVar(&timeout, "timeout", 30*time.Second, "give up after this `time`")
	return cmd
}
