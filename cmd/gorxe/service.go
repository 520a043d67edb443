package main

import (
	"context"
	"log/slog"
	"os"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/daemon"
)

// exitConfig is EX_CONFIG of sysexits.h, for which the unit does not restart the daemon.
const exitConfig = 78

// supervised reports whether a service manager waits for this process's notifications.
func supervised() bool { return os.Getenv("NOTIFY_SOCKET") != "" }

// usageStatus returns the exit status for a wrong command line. A Go program that
// crashes exits with 2 as well, and a service manager must tell the two apart.
func usageStatus(cmd *cobra.Command) int {
	if cmd.Name() == "daemon" && supervised() {
		return exitConfig
	}
	return exitUsage
}

// notify tells the service manager, if there is one, of the daemon's state.
func notify(log *slog.Logger, state string) {
	if _, err := systemd.SdNotify(false, state); err != nil {
		log.Warn("cannot notify the service manager; check NOTIFY_SOCKET", "error", err)
	}
}

// reopenOnHangup reopens the daemon's capture file for each signal, until ctx ends.
func reopenOnHangup(ctx context.Context, d *daemon.Daemon, hangups <-chan os.Signal, pcap string) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-hangups:
		}
		if pcap == "" {
			d.Logger().Info("SIGHUP: there is no capture file to reopen; new options need a restart")
		} else if err := d.ReopenPcap(); err != nil {
			d.Logger().Error("SIGHUP: cannot reopen the capture file", "error", err)
		} else {
			d.Logger().Info("SIGHUP: reopened the capture file", "file", pcap)
		}
	}
}
