package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"sync"
)

// lineLog prints warnings and errors as plain lines, for commands that are no daemon.
type lineLog struct {
	w       io.Writer
	prefix  string
	verbose bool      // print the lower levels too
	said    *sync.Map // if set, each message is printed once
}

func (l lineLog) Enabled(_ context.Context, level slog.Level) bool {
	return l.verbose || level >= slog.LevelWarn
}

func (l lineLog) Handle(_ context.Context, r slog.Record) error {
	if l.said != nil {
		if _, said := l.said.LoadOrStore(r.Message, true); said {
			return nil
		}
	}
	line := r.Message
	r.Attrs(func(a slog.Attr) bool {
		line += " " + a.String()
		return true
	})
	_, err := fmt.Fprintf(l.w, "%s: %s\n", l.prefix, printable(line))
	return err
}

func (l lineLog) WithAttrs([]slog.Attr) slog.Handler { return l }
func (l lineLog) WithGroup(string) slog.Handler      { return l }
