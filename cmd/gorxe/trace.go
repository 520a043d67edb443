package main

import (
	"bufio"
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/rxe/trace"
)

func newTraceCommand(a *app) *cobra.Command {
	var (
		iface  string
		onlyCM bool
	)
	cmd := &cobra.Command{
		Use:   "trace",
		Short: "Follow connection, queue pair, GID and link events",
		Long: `Print the daemon's events as they happen, until Ctrl-C. Those of connection
management have the names and the form of the kernel's tracepoints.

A reader that is too slow loses events, and is told how many. It never slows the daemon.`,
		Args: wantArgs(),
		RunE: func(cmd *cobra.Command, _ []string) error { return a.followTrace(cmd.Context(), iface, onlyCM) },
	}
	deviceFlag(cmd, &iface)
	cmd.Flags().BoolVar(&onlyCM, "cm", false, "print only the events that the kernel has tracepoints for")
	return cmd
}

func (a *app) followTrace(ctx context.Context, iface string, onlyCM bool) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	out, begun := bufio.NewWriter(a.stdout), false
	_, err := daemon.TraceCall().Ask(ctx, a.target(iface), daemon.None{}, func(batch daemon.TraceBatch) {
		if !begun {
			fmt.Fprintln(a.stderr, "tracing; Ctrl-C ends it")
			begun = true
		}
		for _, e := range batch.Events {
			if !onlyCM || e.Name.IsCM() {
				a.printEvent(out, e)
			}
		}
		if batch.Lost > 0 && a.json {
			fmt.Fprintf(out, "{\"name\":\"events_lost\",\"lost\":%d}\n", batch.Lost)
		}
		if out.Flush() != nil {
			cancel()
		}
		if batch.Lost > 0 {
			fmt.Fprintf(a.stderr, "lost %s: they came faster than they were read\n", plural.Count(batch.Lost, "event"))
		}
	})
	if err != nil {
		return err
	}
	return out.Flush()
}

// printEvent writes one line, and leaves errors to the owner of out.
func (a *app) printEvent(out io.Writer, e trace.Event) {
	if a.json {
		_ = printJSON(out, e)
		return
	}
	fmt.Fprintf(out, "%s %s\n", e.Time.Local().Format("15:04:05.000000"), printable(e.String()))
}
