package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/rxe/link"
)

// queryTimeout is how long a daemon may take over a question, before it is told to hurry.
const queryTimeout = 5 * time.Second

// ask makes a call that has only a result, and prints that.
func ask[Args, Result any](ctx context.Context, a *app, iface string, call daemon.Call[Args, daemon.None, Result], args Args,
	show func(io.Writer, Result) error,
) error {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	result, err := call.Ask(ctx, a.target(iface), args, nil)
	switch {
	case err != nil:
		return err
	case a.json:
		return printJSON(a.stdout, result)
	}
	return show(a.stdout, result)
}

// newQueryCommand completes cmd so that it prints the result of call.
func newQueryCommand[Args, Result any](a *app, cmd *cobra.Command, call daemon.Call[Args, daemon.None, Result], args *Args,
	show func(io.Writer, Result) error,
) *cobra.Command {
	var iface string
	deviceFlag(cmd, &iface)
	cmd.Args = wantArgs()
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return ask(cmd.Context(), a, iface, call, *args, show) }
	return cmd
}

func newStatusCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show the daemon and its devices"}
	return newQueryCommand(a, cmd, daemon.StatusCall(), &daemon.None{}, printStatus)
}

func printStatus(w io.Writer, s daemon.Status) error {
	var responders []string
	for _, name := range slices.Sorted(maps.Keys(s.Responders)) {
		responders = append(responders, fmt.Sprintf("%s on port %d", name, s.Responders[name]))
	}
	for _, line := range [][2]string{
		{"daemon", fmt.Sprintf("pid %d, up %v, version %s", s.PID, age(s.Started), s.Version)},
		{"socket", s.Socket},
		{"responders", cmp.Or(strings.Join(responders, ", "), "off")},
		{"connections", strconv.Itoa(s.Connections)},
		{"programs", programsOf(s)},
		{"metrics", s.Metrics}, {"capture", s.Pcap}, {"quirks", s.Quirks},
	} {
		if line[1] != "" {
			fmt.Fprintf(w, "%-12s %s\n", line[0], printable(line[1]))
		}
	}
	fmt.Fprintln(w)
	err := printTable(w, strings.Fields("DEVICE NETDEV STATE MTU QPS FAULTS ADDRESSES"), s.Devices, func(d daemon.DeviceStatus) []string {
		return []string{
			d.Device, d.Netdev, d.State, strconv.Itoa(d.MTU), strconv.Itoa(d.QPs), strconv.Itoa(d.Faults),
			strings.Trim(fmt.Sprint(d.Addresses), "[]"),
		}
	})
	for _, d := range s.Devices {
		if d.Problem != "" {
			fmt.Fprintf(w, "\n%s\n", printable(d.Device+": "+d.Problem))
		}
		for _, missing := range d.NoGID {
			if missing.String() != d.Problem {
				fmt.Fprintf(w, "\n%s\n", printable(d.Device+": "+missing.String()))
			}
		}
		for _, p := range d.Programs {
			if p.Silent {
				fmt.Fprintf(w, "\n%s\n", printable(d.Device+": "+processOf(p.Owner)+" does not answer; check that it is not stopped"))
			}
		}
		if d.Link == link.KindUDP {
			fmt.Fprintf(w, "\n%s\n", printable(d.Device+": uses the UDP link"))
		}
		for _, where := range d.Unfiltered {
			fmt.Fprintf(w, "\n%s\n", printable(d.Device+": the firewall does not apply "+where))
		}
	}
	return err
}

func processOf(o attach.Owner) string {
	if o.PID == 0 {
		return o.Process
	}
	return fmt.Sprintf("%s[%d]", o.Process, o.PID)
}

func programsOf(s daemon.Status) string {
	var all []string
	for _, d := range s.Devices {
		for _, p := range d.Programs {
			if name := processOf(p.Owner); !slices.Contains(all, name) {
				all = append(all, name)
			}
		}
	}
	return strings.Join(all, ", ")
}

func newGIDsCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "gids",
		Short: "List the GID tables",
		Long: `List the GID table of each device. An entry whose address was deleted stays
pending_del, and keeps its index, for as long as REFS queue pairs or connections hold it.
REFS counts the daemon's own, and not those of its programs.`,
	}
	return newQueryCommand(a, cmd, daemon.GIDsCall(), &daemon.None{}, func(w io.Writer, gids []daemon.GID) error {
		return printTable(w, strings.Fields("DEVICE INDEX GID STATE NETDEV REFS"), gids, func(g daemon.GID) []string {
			return []string{g.Device, strconv.Itoa(g.Index), g.GID.String(), g.State, g.Netdev, strconv.Itoa(g.Refs)}
		})
	})
}

func newQPsCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "qps",
		Short: "List the queue pairs",
		Long: `List the queue pairs. SENDS and RECVS count the requests that have not completed.
QP 1 carries connection management, and is always there. PROCESS is the program
that has a QP, unless the daemon does. One that does not answer is listed as SILENT.`,
	}
	heading := strings.Fields("DEVICE QPN TYPE STATE REMOTE REMOTE_QPN MTU SENDS RECVS RETRANSMITS PROCESS ERROR")
	return newQueryCommand(a, cmd, daemon.QPsCall(), &daemon.None{}, func(w io.Writer, qps []daemon.QP) error {
		return printTable(w, heading, qps, func(q daemon.QP) []string {
			return []string{
				q.Device, unlessZero(q.QPN), q.Type, q.State, unlessZero(q.Remote), unlessZero(q.RemoteQPN), unlessZero(q.PathMTU),
				strconv.Itoa(q.Sends), strconv.Itoa(q.Recvs), fmt.Sprint(q.Retransmits), processOf(q.Owner), q.Error,
			}
		})
	})
}

func newConnsCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "conns",
		Short: "List the connections",
		Long: `List the connections. One is FAILED if its QP has stopped or is gone, and its
program has not disconnected. A program that does not answer is listed as SILENT.`,
	}
	var args daemon.ConnsArgs
	cmd.Flags().BoolVarP(&args.Listeners, "all", "a", false, "list listeners too")
	return newQueryCommand(a, cmd, daemon.ConnsCall(), &args, func(w io.Writer, conns []daemon.Conn) error {
		return printTable(w, strings.Fields("DEVICE STATE LOCAL REMOTE QPN REMOTE_QPN AGE PROCESS ERROR"), conns, func(c daemon.Conn) []string {
			since := ""
			if !c.Created.IsZero() {
				since = age(c.Created).String()
			}
			if c.BuiltIn {
				c.State += " (built-in)"
			}
			return []string{
				c.Device, c.State, unlessZero(c.Local), unlessZero(c.Remote), unlessZero(c.QPN), unlessZero(c.RemoteQPN),
				since, processOf(c.Owner), c.Error,
			}
		})
	})
}

// unlessZero returns the text of v, or none for the zero value.
func unlessZero[T int | uint32 | netip.Addr | netip.AddrPort](v T) string {
	var zero T
	if v == zero {
		return ""
	}
	return fmt.Sprint(v)
}

func age(t time.Time) time.Duration { return time.Since(t).Round(time.Second) }
