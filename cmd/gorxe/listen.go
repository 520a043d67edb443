package main

import (
	"context"
	"fmt"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/dscp"
	"github.com/gorxe/gorxe/internal/tool/listen"
)

const listeningText = "listening on port %d; Ctrl-C ends it\n"

// server is the answering side of a tool, for --listen and as a daemon's responder.
type server[Event, Summary any] struct {
	name   string
	port   uint16
	memory int
	serve  func(context.Context, *cm.Manager, listen.Config, func(Event)) (Summary, error)
}

func (s server[Event, Summary]) job() daemon.Call[listen.Config, Event, Summary] {
	return daemon.Call[listen.Config, Event, Summary]{
		Name: s.name + " --listen", Memory: func(listen.Config) int { return s.memory },
		Serve: func(ctx context.Context, env daemon.Env, cfg listen.Config, report func(Event)) (Summary, error) {
			cfg.Device = env.DeviceName()
			return s.serve(ctx, env.Manager, cfg, report)
		},
	}
}

func (s server[Event, Summary]) responder(logEvent func(*slog.Logger, Event)) daemon.Responder {
	return daemon.Responder{Name: s.name, Port: s.port, Serve: func(ctx context.Context, m *cm.Manager, log *slog.Logger) error {
		_, err := s.serve(ctx, m, listen.Config{Port: s.port, Fallback: true}, func(e Event) { logEvent(log, e) })
		return err
	}}
}

// serverFlags are those of a tool that has a server. They also apply to its client.
type serverFlags struct {
	iface  string
	port   uint16
	dscp   dscp.Value
	listen bool
}

func (s server[Event, Summary]) addFlags(cmd *cobra.Command, f *serverFlags, answers string) {
	cmd.Flags().StringVarP(&f.iface, "interface", "i", "",
		"`interface` to use (default the one with the route to HOST; with --listen, all of a daemon's or else one that is up)")
	cmd.Flags().Uint16VarP(&f.port, "port", "p", s.port, "RDMA CM `port`")
	cmd.Flags().BoolVar(&f.listen, "listen", false, fmt.Sprintf("answer %s until Ctrl-C", answers))
	dscpFlag(cmd, &f.dscp)
}

// run is the tool with --listen. Without --json, show prints each event.
func (s server[Event, Summary]) run(ctx context.Context, a *app, f serverFlags, show func(Event)) (Summary, error) {
	if a.json {
		show = func(e Event) { _ = printJSON(a.stdout, e) } // The summary reports a failure to write.
	}
	return s.job().Over(a.linkConfig()).Run(ctx, a.target(f.iface), listen.Config{Port: f.port, DSCP: f.dscp}, show)
}
