package main

import (
	"cmp"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/rundir"
)

// daemonJobs lists what other commands may ask a daemon to run.
func daemonJobs() []daemon.Handler {
	return []daemon.Handler{
		doctorJob().Handler(),
		peerJob().Handler(),
		pingJob().Handler(),
		pingServer.job().Handler(),
		perfJob().Handler(),
		perfServer.job().Handler(),
		probeJob().Handler(),
	}
}

// daemonResponders lists a daemon's built-in servers.
func daemonResponders() []daemon.Responder {
	return []daemon.Responder{
		pingServer.responder(logPing),
		perfServer.responder(logPerf),
	}
}

func newDaemonCommand(a *app) *cobra.Command {
	var (
		cfg                   daemon.Config
		noResponders          bool
		superFrames, logLevel = "auto", "info"
	)
	cmd := &cobra.Command{
		Use:   "daemon -i IFACE [-i IFACE]...",
		Short: "Run RDMA devices on network interfaces",
		Long: `Run an RDMA device on each interface, named rxe0, rxe1 and so on, until SIGTERM or Ctrl-C.

The daemon answers 'gorxe ping', rping and 'gorxe perf', and lets local commands
share its devices through the control socket. It needs no privilege, but is faster with CAP_NET_RAW.
At the start each interface must exist and have no other owner. It may be down or
without an address, and may later be deleted and made again.

The log goes to standard error, as JSON with --json. Level debug adds GID changes and
every control request. Above it, a message may appear 20 times at once and then once
a second, and says how many were suppressed.

The --pcap file may be a named pipe that has a reader within 1 s. SIGHUP reopens the
file if it was renamed, deleted or emptied, or has failed; after a rename no packet is
lost. SIGTERM disconnects the peers, and ends the daemon within 2 s. Under systemd's
Type=notify the daemon reports when it is ready.`,
		Example: `  sudo gorxe daemon -i eth0
  sudo gorxe daemon -i eth0 -i eth1 --group rdma --metrics 127.0.0.1:9791`,
		Args: wantArgs(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if len(cfg.Interfaces) == 0 && rundir.IsService() {
				return usageError(`name an interface in /etc/default/gorxe, as in GORXE_OPTIONS="-i eth0"`)
			}
			if len(cfg.Interfaces) == 0 {
				return usageError("name an interface with -i, as in 'gorxe daemon -i eth0'")
			}
			var level slog.Level
			if err := cmp.Or(cfg.Device.Link.SuperFrames.UnmarshalText([]byte(superFrames)), level.UnmarshalText([]byte(logLevel))); err != nil {
				return err
			}
			cfg.Device.Link.Kind = a.linkConfig().Kind
			if !noResponders {
				cfg.Responders = daemonResponders()
			}
			cfg.Socket, cfg.Handlers = cmp.Or(a.socket(), ctlsock.Default), daemonJobs()
			cfg.Version, cfg.Logger, cfg.LogCalls = buildVersion().Version, a.newLogger(level), true

			signal.Ignore(syscall.SIGPIPE) // The daemon outlives the reader of its log.
			hangups := make(chan os.Signal, 1)
			signal.Notify(hangups, syscall.SIGHUP)
			cfg.KeepPcap = supervised() // A restart must not wipe out what led to a crash.
			d, err := daemon.Start(cfg)
			if err != nil {
				notify(cfg.Logger, "STATUS="+oneLine(err))
				return err
			}
			go reopenOnHangup(cmd.Context(), d, hangups, cfg.Pcap)
			d.Logger().Info("ready", "version", cfg.Version, "socket", cfg.Socket)
			notify(d.Logger(), systemd.SdNotifyReady)
			<-cmd.Context().Done()
			notify(d.Logger(), systemd.SdNotifyStopping)
			d.Logger().Info("stopping")
			return closeWithin(d, realTime.stopLimit)
		},
	}
	flags := cmd.Flags()
	flags.StringArrayVarP(&cfg.Interfaces, "interface", "i", nil, "`interface` to own; repeat it for more")
	a.linkFlag(cmd)
	flags.StringVar(&cfg.Group, "group", "", "open the control socket to the members of `group`")
	pcapFlag(cmd, &cfg.Pcap)
	flags.StringVar(&cfg.Metrics, "metrics", "", "serve Prometheus metrics on `address`, such as 127.0.0.1:9791")
	flags.BoolVar(&noResponders, "no-responders", false, "do not answer ping and perf")
	quirkFlag(cmd, &cfg.Device.Quirks)
	choiceFlag(cmd, &superFrames, "super-frames", "hand runs of packets to the kernel as one frame", "auto", "on", "off")
	choiceFlag(cmd, &logLevel, "log-level", "the least that is logged", "debug", "info", "warn", "error")
	return cmd
}

// stopLimit keeps the promise that SIGTERM ends the daemon within 2 s.
const stopLimit = 1900 * time.Millisecond

// closeWithin is for a process that is about to exit, and so may leave c half closed.
func closeWithin(c io.Closer, limit time.Duration) error {
	closed := make(chan error, 1)
	go func() { closed <- c.Close() }()
	select {
	case err := <-closed:
		return err
	case <-time.After(limit):
		return fmt.Errorf("gave up on an orderly stop after %v; some peers will have to time out", limit)
	}
}

func (a *app) newLogger(level slog.Level) *slog.Logger {
	options := &slog.HandlerOptions{Level: level}
	if a.json {
		return slog.New(slog.NewJSONHandler(a.stderr, options))
	}
	return slog.New(slog.NewTextHandler(a.stderr, options))
}
