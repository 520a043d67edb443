package main

import (
	"context"
	"net/netip"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/daemon"
)

// jobFlag adds -i to a command that runs a job.
func jobFlag(cmd *cobra.Command, iface *string) {
	cmd.Flags().StringVarP(iface, "interface", "i", "", "`interface` to use (default the one with the route to HOST)")
}

// deviceFlag adds -i to a command that asks a daemon, and to its subcommands.
func deviceFlag(cmd *cobra.Command, iface *string) {
	cmd.PersistentFlags().StringVarP(iface, "interface", "i", "", "only this `interface` or device (default all)")
}

// target says where a call runs that has no HOST.
func (a *app) target(iface string) daemon.Target {
	return daemon.Target{Socket: a.socket(), Interface: iface}
}

// hostTarget resolves a HOST argument, and says where a job for it runs.
func (a *app) hostTarget(ctx context.Context, iface, arg string, defaultPort uint16) (daemon.Target, netip.AddrPort, error) {
	host, err := resolveHost(ctx, arg, defaultPort)
	t := a.target(iface)
	t.Host = host.Addr()
	return t, host, err
}
