package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/internal/tool/perf"
)

func perfJob() daemon.Call[perf.Options, perf.Progress, perf.Result] {
	return daemon.Call[perf.Options, perf.Progress, perf.Result]{
		Name: "perf", Memory: perf.Options.Memory,
		Serve: func(ctx context.Context, env daemon.Env, o perf.Options, report func(perf.Progress)) (perf.Result, error) {
			o.ACKTimeout = realTime.perfACK
			return perf.Run(ctx, env.Manager, env.Device, o, report)
		},
	}
}

var perfServer = server[perf.ServerEvent, perf.ServerSummary]{name: "perf", port: perf.DefaultPort, memory: perf.ServerMemory, serve: perf.Serve}

func logPerf(log *slog.Logger, e perf.ServerEvent) {
	switch e.Type {
	case "refused":
		log.Info("perf client refused", "client", e.Client, "error", e.Error)
	case "connected":
		log.Info("perf client connected", "client", e.Client, "op", e.Op, "size", e.Size, "qps", e.QPs)
	}
}

func newPerfCommand(a *app) *cobra.Command {
	var (
		o     perf.Options
		f     serverFlags
		size  byteSize
		sweep bool
	)
	cmd := &cobra.Command{
		Use:   "perf write|read|send|atomic HOST[:PORT] | perf --listen",
		Short: "Measure the rate or the round trip of an operation",
		Long: `Measure how fast an RDMA operation goes to HOST, where 'gorxe daemon' or
'gorxe perf --listen' answers. Rates count payload only. After the duration, a run
still waits for the messages that are under way.

With --latency one message is in flight on each QP, and the result has the round
trip: to the completion or, for send, to the server's echo. With --verify every
message is read back or echoed and compared, also one at a time, which is slower.

The server is asked to use the client's --dscp too. With --listen, a --dscp other
than 0 replaces that.

It opens the interface itself, unless a daemon owns that: then it runs in the daemon.`,
		Example: `  gorxe perf write 192.0.2.2
  gorxe perf send --latency 192.0.2.2
  gorxe perf read --sweep 192.0.2.2
  gorxe perf --listen -i eth0`,
		ValidArgs: []string{"write", "read", "send", "atomic"},
		Args: func(cmd *cobra.Command, args []string) error {
			switch {
			case f.listen:
				return cmp.Or(wantArgs()(cmd, args), refuseFlags(cmd, "--listen", "size", "qps", "duration", "latency", "signalled", "verify", "sweep", "timeout"))
			case len(args) > 0 && !slices.Contains(perf.Ops, perf.Op(strings.ToLower(args[0]))):
				return usageError(fmt.Sprintf("%q is not an operation: start with write, read, send or atomic", args[0]))
			case sweep && len(args) > 0 && strings.EqualFold(args[0], string(perf.Atomic)):
				return usageError("atomics are always 8 bytes, so there is nothing to sweep")
			case sweep:
				return cmp.Or(wantArgs("the operation", "HOST")(cmd, args), refuseFlags(cmd, "--sweep", "size"))
			}
			return wantArgs("the operation", "HOST")(cmd, args)
		},
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if f.listen {
			return a.perfListen(cmd.Context(), f)
		}
		target, host, err := a.hostTarget(cmd.Context(), f.iface, args[1], f.port)
		if err != nil {
			return err
		}
		o.Op, o.Host, o.Size, o.DSCP = perf.Op(strings.ToLower(args[0])), host, int(size), f.dscp
		runs, err := planPerf(cmd, o, sweep)
		if err != nil {
			return usageError(err.Error())
		}
		return a.perf(cmd.Context(), target, runs)
	}
	a.linkFlag(cmd)
	perfServer.addFlags(cmd, &f, "clients")
	flags := cmd.Flags()
	flags.VarP(&size, "size", "s", "bytes in each message (default 1MiB, or 64 with --latency)")
	flags.Lookup("size").DefValue = "0"
	flags.IntVar(&o.QPs, "qps", 1, "use `n` connections at once")
	flags.DurationVar(&o.Duration, "duration", 0, "how long to measure (default 3s, or 500ms for each size of a sweep)")
	flags.BoolVar(&o.Latency, "latency", false, "measure the round trip")
	flags.BoolVar(&o.Signalled, "signalled", false, "in round trips of send, ask for a completion of each message at both ends")
	flags.BoolVar(&o.Verify, "verify", false, "check every byte")
	flags.BoolVar(&sweep, "sweep", false, "measure each size from 64 bytes to 1MiB, and draw bars")
	flags.DurationVar(&o.Timeout, "timeout", 5*time.Second, "give up when a connection takes this long to make")
	return cmd
}

// planPerf returns the options of each run.
func planPerf(cmd *cobra.Command, o perf.Options, sweep bool) (runs []perf.Options, err error) {
	for name, zero := range map[string]bool{"size": o.Size == 0, "qps": o.QPs == 0, "duration": o.Duration == 0, "timeout": o.Timeout == 0} {
		if zero && cmd.Flags().Changed(name) {
			return nil, fmt.Errorf("--%s must be more than 0", name)
		}
	}
	sizes := []int{o.Size}
	if sweep {
		sizes, o.Duration = []int{64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20}, cmp.Or(o.Duration, 500*time.Millisecond)
	}
	for _, o.Size = range sizes {
		if err := o.Complete(); err != nil {
			return nil, err
		}
		runs = append(runs, o)
	}
	return runs, nil
}

func (a *app) perf(ctx context.Context, target daemon.Target, runs []perf.Options) (err error) {
	job := perfJob().Over(a.linkConfig())
	each := runs[0].Duration
	bar := a.newProgress(int64(each) * int64(len(runs)))
	var results []perf.Result
	for i := 0; i < len(runs) && err == nil && ctx.Err() == nil; i++ {
		var r perf.Result
		r, err = job.Run(ctx, target, runs[i], func(p perf.Progress) {
			bar.set(int64(i)*int64(each)+int64(min(p.Elapsed, each-1)),
				fmt.Sprintf("%v: %.2f Gbit/s, %.0f messages/s", byteSize(runs[i].Size), p.GbitPerS, p.MsgsPerS))
		})
		if bar.clear(); err == nil {
			if results = append(results, r); a.json {
				err = printJSON(a.stdout, r)
			}
		}
	}
	text := ""
	switch {
	case a.json || len(results) == 0:
	case len(runs) > 1:
		text = perfBars(results, runs[0].Latency)
	default:
		text = perfSummary(results[0], runs[0].Latency)
	}
	_, writeErr := fmt.Fprint(a.stdout, text)
	return cmp.Or(err, writeErr)
}

func (a *app) perfListen(ctx context.Context, f serverFlags) error {
	s, err := perfServer.run(ctx, a, f, func(e perf.ServerEvent) {
		switch e.Type {
		case "listening":
			fmt.Fprintf(a.stderr, listeningText, e.Port)
		case "connected":
			fmt.Fprintf(a.stdout, "%v connected: %s of %d bytes on %s\n", e.Client, printable(strings.ToUpper(string(e.Op))), e.Size, plural.Count(e.QPs, "QP"))
		case "refused":
			fmt.Fprintf(a.stdout, "%v refused: %s\n", e.Client, printable(e.Error))
		default:
			fmt.Fprintf(a.stdout, "%v disconnected\n", e.Client)
		}
	})
	switch {
	case err != nil:
		return err
	case a.json:
		return printJSON(a.stdout, struct {
			Type string `json:"type"`
			perf.ServerSummary
		}{"summary", s})
	}
	_, err = fmt.Fprintf(a.stdout, "\nanswered %s\n", plural.Count(s.Clients, "client"))
	return err
}

func perfSummary(r perf.Result, latency bool) string {
	text := fmt.Sprintf("%s of %d bytes on %s, path MTU %d: %s in %.2f s, %s\n",
		strings.ToUpper(string(r.Op)), r.Size, plural.Count(r.QPs, "QP"), r.PathMTU,
		plural.Count(r.Messages, "message"), r.Seconds, plural.Count(r.Retransmits, "retransmit"))
	if latency {
		text += fmt.Sprintf("round trip: median %.1f µs, 99%% %.1f µs, longest %.1f µs\n", r.RTTP50us, r.RTTP99us, r.RTTMaxus)
	} else {
		text += fmt.Sprintf("%.3g Gbit/s, %.0f messages/s\n", r.GbitPerS, r.MsgsPerS)
	}
	if r.QPs > 1 {
		text += fmt.Sprintf("each QP completed from %d to %d messages\n", r.QPMinMessages, r.QPMaxMessages)
	}
	if r.Verified {
		text += "every byte was verified\n"
	}
	return text
}

// perfBars draws the rate, or the median round trip, for each size.
func perfBars(results []perf.Result, latency bool) string {
	const width = 40
	value, unit := func(r perf.Result) float64 { return r.GbitPerS }, "Gbit/s"
	if latency {
		value, unit = func(r perf.Result) float64 { return r.RTTP50us }, "µs"
	}
	most := value(slices.MaxFunc(results, func(a, b perf.Result) int { return cmp.Compare(value(a), value(b)) }))
	var b strings.Builder
	for _, r := range results {
		n := int(width * value(r) / cmp.Or(most, 1))
		fmt.Fprintf(&b, "%7v %-*s %8.2f %s %10.0f messages/s\n", byteSize(r.Size), width, strings.Repeat("█", n), value(r), unit, r.MsgsPerS)
	}
	return b.String()
}
