package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/tool/decode"
)

func newDecodeCommand(a *app) *cobra.Command {
	var (
		opts       decode.Options
		ladder     string
		files      reportFiles
		qps, peers []string
	)
	cmd := &cobra.Command{
		Use:   "decode FILE...",
		Short: "Explain a capture",
		Long: `Decode prints a line for each RoCEv2 packet of a capture, with a verdict on its
ICRC, and then sums up each connection and the first thing that went wrong in it.

FILE is pcap or pcapng, plain or gzip; '-' is standard input. Its link type may be
Ethernet (with VLAN tags, an FCS or a trailer), Linux cooked, raw IP, BSD loopback or
ERF. RoCEv1 and native InfiniBand are named but not decoded. If there is no RoCEv2,
the totals list the other traffic.

Tunnels and mirrors (ERSPAN I to III, GRE, VXLAN, Geneve, IP in IP) are opened, and
RoCEv2 is found up to 128 bytes behind an unknown header such as MPLS. A mirror's
copies are counted once, and PFC and pause frames are shown beside the stalls that
they cause. --qp and --peer filter neither those frames nor the totals.

Several files, such as captures from both ends, are merged: their clocks are
corrected, each packet is shown once with any damage from the way, and one that left
its sender and never reached the capture at its receiver is marked as lost. Each is
read twice, so none may be a pipe.

With --report the packets go to the page, and only the summary is printed. Ctrl-C
ends a live capture with the summaries. The exit status is 0 whatever the packets
show, and 1 if a file is cut short or corrupt.`,
		Example: `  gorxe decode --summary roce.pcap
  gorxe decode --peer 192.0.2.7 --qp 0x1d mirror.pcap
  gorxe decode --ladder=mermaid roce.pcap
  gorxe decode --report run.html client.pcap server.pcap
  tcpdump -i eth0 -U -w - udp port 4791 | gorxe decode -`,
		Args: func(cmd *cobra.Command, args []string) error {
			if ladder != "" && len(args) >= 2 && slices.Contains(args, "mermaid") {
				return usageError("write --ladder=mermaid, with the equals sign")
			}
			if len(args) > 1 && slices.Contains(args, "-") {
				return usageError("standard input cannot be merged with other captures; save it to a file first")
			}
			return wantArgs("FILE")(cmd, args[:min(len(args), 1)])
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			var err error
			if opts.Filter, err = parseFilter(qps, peers); err != nil {
				return err
			}
			switch {
			case a.json && ladder != "":
				return usageError("--ladder and --json cannot be combined")
			case a.json:
				opts.Format = decode.FormatJSON
			case ladder == "text":
				opts.Format = decode.FormatLadder
			case ladder == "mermaid":
				opts.Format = decode.FormatMermaid
			case files.wanted():
				opts.SummaryOnly = true
			}
			return runDecode(cmd.Context(), a, args, opts, &files)
		},
	}
	choiceFlag(cmd, &ladder, "ladder", "draw a sequence diagram", "text", "mermaid")
	cmd.Flags().Lookup("ladder").NoOptDefVal = "text"
	cmd.Flags().BoolVar(&opts.SummaryOnly, "summary", false, "leave the packets out, and only sum up the connections")
	cmd.Flags().StringSliceVar(&qps, "qp", nil, "show only the connections with this QP `NUMBER` at either end (repeatable)")
	cmd.Flags().StringSliceVar(&peers, "peer", nil, "show only the connections with this `ADDRESS` or prefix at either end (repeatable)")
	files.pageFlag(cmd)
	return cmd
}

// parseFilter returns nil if there is nothing to choose by.
func parseFilter(qps, peers []string) (*decode.Filter, error) {
	if len(qps)+len(peers) == 0 {
		return nil, nil
	}
	f := new(decode.Filter)
	for _, text := range qps {
		digits, base := strings.ToLower(text), 10
		if hex, ok := strings.CutPrefix(digits, "0x"); ok {
			digits, base = hex, 16
		}
		qp, err := strconv.ParseUint(digits, base, 24)
		if err != nil || qp == 0 {
			return nil, usageError(fmt.Sprintf("--qp %q is no QP number; give one from 1 to 0xffffff, such as 29 or 0x1d", text))
		}
		f.QPs = append(f.QPs, uint32(qp))
	}
	for _, text := range peers {
		prefix, err := netip.ParsePrefix(text)
		if addr, notAddr := netip.ParseAddr(text); notAddr == nil {
			prefix, err = addr.Unmap().Prefix(addr.Unmap().BitLen())
		}
		if err != nil {
			return nil, usageError(fmt.Sprintf("--peer %q is no IP address or prefix, such as 192.0.2.7 or 192.0.2.0/24", text))
		}
		f.Peers = append(f.Peers, prefix)
	}
	return f, nil
}

func runDecode(ctx context.Context, a *app, names []string, opts decode.Options, files *reportFiles) error {
	in, name := a.stdin, "standard input"
	var captures []decode.Capture
	for _, path := range names {
		if path == "-" {
			continue
		}
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		in, name, captures = file, strings.Join(names, ", "), append(captures, decode.Capture{Name: path, Data: file})
	}
	if err := files.create(); err != nil {
		return err
	}
	defer files.discard()
	if files.wanted() {
		opts.Timeline = timeline.New(1)
	}
	var totals *decode.Totals
	var err error
	if len(names) > 1 {
		totals, err = decode.Merge(ctx, captures, a.stdout, opts)
	} else if totals, err = decode.Explain(ctx, in, a.stdout, opts); err != nil && !errors.As(err, new(*os.PathError)) {
		err = fmt.Errorf("%s: %w", name, err)
	}
	if errors.Is(err, context.Canceled) {
		err = nil
	}
	if totals == nil {
		return err
	}
	printTotals(a, totals, opts.Format)
	if files.wanted() {
		err = errors.Join(err, files.write(a.newReport(name, totals.Case(name, opts.Timeline.Record(), err))))
	}
	return err
}

func printTotals(a *app, totals *decode.Totals, format decode.Format) {
	switch text := strings.Join(totals.Lines(), "\n"); {
	case format == decode.FormatJSON || format == decode.FormatMermaid:
		fmt.Fprintln(a.stderr, text)
	case totals.HasPackets():
		fmt.Fprintln(a.stdout, "\n"+text)
	default:
		fmt.Fprintln(a.stdout, text)
	}
}
