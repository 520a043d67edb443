package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/ping"
)

const listeningText = "listening on port %d; Ctrl-C ends it\n"

func pingJob() daemon.Call[ping.Options, ping.Event, ping.Summary] {
	return daemon.Call[ping.Options, ping.Event, ping.Summary]{
		Name: "ping", Memory: ping.Options.Memory,
		Serve: func(ctx context.Context, env daemon.Env, o ping.Options, report func(ping.Event)) (ping.Summary, error) {
			return ping.Run(ctx, env.Manager, env.Device, o, report)
		},
	}
}

func pingListenJob() daemon.Call[ping.ServerConfig, ping.ServerEvent, ping.ServerSummary] {
	return daemon.Call[ping.ServerConfig, ping.ServerEvent, ping.ServerSummary]{
		Name: "ping --listen", Memory: func(ping.ServerConfig) int { return ping.ServerMemory },
		Serve: func(ctx context.Context, env daemon.Env, cfg ping.ServerConfig, report func(ping.ServerEvent)) (ping.ServerSummary, error) {
			cfg.Device = env.DeviceName()
			return ping.Serve(ctx, env.Manager, cfg, report)
		},
	}
}

func pingResponder() daemon.Responder {
	serve := func(ctx context.Context, m *cm.Manager, log *slog.Logger) error {
		_, err := ping.Serve(ctx, m, ping.ServerConfig{Port: ping.DefaultPort, Fallback: true}, func(e ping.ServerEvent) {
			switch {
			case e.Error != "":
				log.Warn("ping client failed", "client", e.Client, "pings", e.Pings, "error", e.Error)
			case e.Type == "disconnected":
				log.Info("ping client done", "client", e.Client, "pings", e.Pings)
			}
		})
		return err
	}
	return daemon.Responder{Name: "ping", Port: ping.DefaultPort, Serve: serve}
}

func newPingCommand(a *app) *cobra.Command {
	var (
		o      ping.Options
		iface  string
		port   uint16
		listen bool
		size   = byteSize(64)
	)
	cmd := &cobra.Command{
		Use:   "ping HOST[:PORT] | ping --listen",
		Short: "Check a peer with SEND, READ and WRITE, as rping does",
		Long: `Connect to HOST and have it read some data and write it back, and verify every byte.
The other end is 'gorxe daemon', 'gorxe ping --listen' or 'rping -s'; and 'rping -c'
works against the first two. Each ping is three round trips.

It needs CAP_NET_RAW, unless a daemon owns the interface: then it runs in the daemon.`,
		Example: `  gorxe ping 192.0.2.2
  gorxe ping -c 100 -s 60000 --interval 0 fe80::2%eth0
  gorxe ping --listen -i eth0`,
		Args: func(cmd *cobra.Command, args []string) error {
			if listen {
				return cmp.Or(wantArgs()(cmd, args), refuseFlags(cmd, "--listen", "count", "size", "interval", "timeout"))
			}
			return wantArgs("HOST")(cmd, args)
		},
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if listen {
			return a.pingListen(cmd.Context(), a.target(iface), ping.ServerConfig{Port: port, DSCP: o.DSCP})
		}
		target, host, err := a.hostTarget(cmd.Context(), iface, args[0], port)
		if err != nil {
			return err
		}
		o.Host, o.Size = host, int(size)
		if err := o.Validate(); err != nil {
			return usageError(err.Error())
		}
		return a.ping(cmd.Context(), target, o)
	}
	listenJobFlag(cmd, &iface)
	dscpFlag(cmd, &o.DSCP)
	flags := cmd.Flags()
	flags.IntVarP(&o.Count, "count", "c", 0, "stop after `n` pings (default: at Ctrl-C)")
	flags.VarP(&size, "size", "s", "bytes in each ping, up to 64KiB")
	flags.Uint16VarP(&port, "port", "p", ping.DefaultPort, "RDMA CM `port`")
	flags.DurationVar(&o.Interval, "interval", 200*time.Millisecond, "pause between pings")
	flags.DurationVar(&o.Timeout, "timeout", 5*time.Second, "give up when the connection or a ping takes this long")
	flags.BoolVar(&listen, "listen", false, "answer pings until Ctrl-C")
	return cmd
}

func (a *app) ping(ctx context.Context, target daemon.Target, o ping.Options) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var writeErr error
	s, err := pingJob().Run(ctx, target, o, func(e ping.Event) {
		switch {
		case writeErr != nil:
		case a.json:
			writeErr = printJSON(a.stdout, e)
		case e.Type == "connected":
			_, writeErr = fmt.Fprintf(a.stdout, "connected to %v from %v in %.3f ms, path MTU %d\n", e.Host, e.Local, e.Micros/1000, e.PathMTU)
		default:
			_, writeErr = fmt.Fprintf(a.stdout, "%d bytes from %v: seq=%d time=%.3f ms\n", e.Bytes, e.Host.Addr(), e.Seq, e.Micros/1000)
		}
		if writeErr != nil {
			stop()
		}
	})
	if s.Sent == 0 || writeErr != nil {
		return cmp.Or(writeErr, err)
	}
	if a.json {
		return cmp.Or(err, printJSON(a.stdout, struct {
			Type string `json:"type"`
			ping.Summary
		}{"summary", s}))
	}
	text := fmt.Sprintf("\n%s sent, %d verified, %s\n", counted(s.Sent, "ping"), s.Verified, counted(s.Retransmits, "retransmit"))
	if s.Verified > 0 {
		text += fmt.Sprintf("time min/avg/max = %.3f/%.3f/%.3f ms\n", s.MinMicros/1000, s.AvgMicros/1000, s.MaxMicros/1000)
	}
	_, writeErr = fmt.Fprint(a.stdout, text)
	return cmp.Or(err, writeErr)
}

func (a *app) pingListen(ctx context.Context, target daemon.Target, cfg ping.ServerConfig) error {
	s, err := pingListenJob().Run(ctx, target, cfg, func(e ping.ServerEvent) {
		switch {
		case a.json:
			_ = printJSON(a.stdout, e) // The summary reports a failure to write.
		case e.Type == "listening":
			fmt.Fprintf(a.stderr, listeningText, e.Port)
		case e.Type == "connected":
			fmt.Fprintf(a.stdout, "%v connected\n", e.Client)
		case e.Error != "":
			fmt.Fprintf(a.stdout, "%v failed after %s: %s\n", e.Client, counted(e.Pings, "ping"), printable(e.Error))
		default:
			fmt.Fprintf(a.stdout, "%v disconnected after %s\n", e.Client, counted(e.Pings, "ping"))
		}
	})
	switch {
	case err != nil:
		return err
	case a.json:
		return printJSON(a.stdout, struct {
			Type string `json:"type"`
			ping.ServerSummary
		}{"summary", s})
	}
	_, err = fmt.Fprintf(a.stdout, "\nanswered %s from %s\n", counted(s.Pings, "ping"), counted(s.Clients, "client"))
	return err
}
