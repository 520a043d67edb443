package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/internal/tool/ping"
)

func pingJob() daemon.Call[ping.Options, ping.Event, ping.Summary] {
	return daemon.Call[ping.Options, ping.Event, ping.Summary]{
		Name: "ping", Memory: ping.Options.Memory,
		Serve: func(ctx context.Context, env daemon.Env, o ping.Options, report func(ping.Event)) (ping.Summary, error) {
			return ping.Run(ctx, env.Manager, env.Device, o, report)
		},
	}
}

var pingServer = server[ping.ServerEvent, ping.ServerSummary]{name: "ping", port: ping.DefaultPort, memory: ping.ServerMemory, serve: ping.Serve}

func logPing(log *slog.Logger, e ping.ServerEvent) {
	switch {
	case e.Error != "":
		log.Warn("ping client failed", "client", e.Client, "pings", e.Pings, "error", e.Error)
	case e.Type == "disconnected":
		log.Info("ping client done", "client", e.Client, "pings", e.Pings)
	}
}

func newPingCommand(a *app) *cobra.Command {
	var (
		o    ping.Options
		f    serverFlags
		size = byteSize(64)
	)
	cmd := &cobra.Command{
		Use:   "ping HOST[:PORT] | ping --listen",
		Short: "Check a peer with SEND, READ and WRITE, as rping does",
		Long: `Connect to HOST and have it read some data and write it back, and verify every byte.
The other end is 'gorxe daemon', 'gorxe ping --listen' or 'rping -s'; and 'rping -c'
works against the first two. Each ping is three round trips. 'rping -s' needs a -S
at least as large as the client's size. The first failure ends it with status 1.

The server is asked to use the client's --dscp too. With --listen, a --dscp other
than 0 replaces that.

It opens the interface itself, unless a daemon owns that: then it runs in the daemon.`,
		Example: `  gorxe ping 192.0.2.2
  gorxe ping -c 100 -s 60000 --interval 0 fe80::2%eth0
  gorxe ping --listen -i eth0`,
		Args: func(cmd *cobra.Command, args []string) error {
			if f.listen {
				return cmp.Or(wantArgs()(cmd, args), refuseFlags(cmd, "--listen", "count", "size", "interval", "timeout"))
			}
			return wantArgs("HOST")(cmd, args)
		},
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if f.listen {
			return a.pingListen(cmd.Context(), f)
		}
		target, host, err := a.hostTarget(cmd.Context(), f.iface, args[0], f.port)
		if err != nil {
			return err
		}
		o.Host, o.Size, o.DSCP = host, int(size), f.dscp
		if err := o.Validate(); err != nil {
			return usageError(err.Error())
		}
		return a.ping(cmd.Context(), target, o)
	}
	a.linkFlag(cmd)
	pingServer.addFlags(cmd, &f, "pings")
	flags := cmd.Flags()
	flags.IntVarP(&o.Count, "count", "c", 0, "stop after `n` pings (default: at Ctrl-C)")
	flags.VarP(&size, "size", "s", "bytes in each ping, up to 64KiB")
	flags.DurationVar(&o.Interval, "interval", 200*time.Millisecond, "pause between pings")
	flags.DurationVar(&o.Timeout, "timeout", 5*time.Second, "give up when the connection or a ping takes this long")
	return cmd
}

func (a *app) ping(ctx context.Context, target daemon.Target, o ping.Options) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var writeErr error
	s, err := pingJob().Over(a.linkConfig()).Run(ctx, target, o, func(e ping.Event) {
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
	text := fmt.Sprintf("\n%s sent, %d verified, %s\n", plural.Count(s.Sent, "ping"), s.Verified, plural.Count(s.Retransmits, "retransmit"))
	if s.Verified > 0 {
		text += fmt.Sprintf("time min/avg/max = %.3f/%.3f/%.3f ms\n", s.MinMicros/1000, s.AvgMicros/1000, s.MaxMicros/1000)
	}
	_, writeErr = fmt.Fprint(a.stdout, text)
	return cmp.Or(err, writeErr)
}

func (a *app) pingListen(ctx context.Context, f serverFlags) error {
	s, err := pingServer.run(ctx, a, f, func(e ping.ServerEvent) {
		switch {
		case e.Type == "listening":
			fmt.Fprintf(a.stderr, listeningText, e.Port)
		case e.Type == "connected":
			fmt.Fprintf(a.stdout, "%v connected\n", e.Client)
		case e.Error != "":
			fmt.Fprintf(a.stdout, "%v failed after %s: %s\n", e.Client, plural.Count(e.Pings, "ping"), printable(e.Error))
		default:
			fmt.Fprintf(a.stdout, "%v disconnected after %s\n", e.Client, plural.Count(e.Pings, "ping"))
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
	_, err = fmt.Fprintf(a.stdout, "\nanswered %s from %s\n", plural.Count(s.Pings, "ping"), plural.Count(s.Clients, "client"))
	return err
}
