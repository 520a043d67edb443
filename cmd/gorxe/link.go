package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"sync"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/rxe/link"
)

// linkFlag adds --link to a command that opens an interface.
func (a *app) linkFlag(cmd *cobra.Command) {
	a.link = link.KindAuto.String()
	choiceFlag(cmd, &a.link, "link", "the sockets to use: packet needs CAP_NET_RAW, udp no privilege, and auto takes the first that it can",
		link.KindAuto.String(), link.KindPacket.String(), link.KindUDP.String())
}

// linkConfig is what --link asks for. The link's warnings go to standard error.
func (a *app) linkConfig() link.Config {
	cfg := link.Config{Logger: slog.New(&linkWarnings{w: a.stderr})}
	_ = cfg.Kind.UnmarshalText([]byte(a.link)) // The flag takes no other word.
	return cfg
}

// linkWarnings prints each warning once, however often the link is opened.
type linkWarnings struct {
	w    io.Writer
	said sync.Map
}

func (*linkWarnings) Enabled(_ context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn
}
func (l *linkWarnings) WithAttrs([]slog.Attr) slog.Handler { return l }
func (l *linkWarnings) WithGroup(string) slog.Handler      { return l }

func (l *linkWarnings) Handle(_ context.Context, r slog.Record) (err error) {
	if _, said := l.said.LoadOrStore(r.Message, true); !said {
		_, err = fmt.Fprintf(l.w, "gorxe: %s\n", logLine(r))
	}
	return err
}

// logLine returns a record's message and attributes.
func logLine(r slog.Record) string {
	line := r.Message
	r.Attrs(func(a slog.Attr) bool {
		line += " " + a.String()
		return true
	})
	return printable(line)
}
