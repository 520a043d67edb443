package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/tool/decode"
)

func newDecodeCommand(a *app) *cobra.Command {
	var (
		opts   decode.Options
		ladder string
	)
	cmd := &cobra.Command{
		Use:   "decode FILE",
		Short: "Explain a capture",
		Long: `Decode prints a line for each RoCEv2 packet of a capture, with a verdict on its
ICRC, and then sums up each connection and the first thing that went wrong in it.

FILE is pcap or pcapng, plain or gzip; '-' is standard input.`,
		Example: `  gorxe decode --summary roce.pcap
  gorxe decode --ladder=mermaid roce.pcap
  tcpdump -i eth0 -U -w - udp port 4791 | gorxe decode -`,
		Args: func(cmd *cobra.Command, args []string) error {
			if ladder != "" && len(args) == 2 && slices.Contains(args, "mermaid") {
				return usageError("write --ladder=mermaid, with the equals sign")
			}
			return wantArgs("FILE")(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case a.json && ladder != "":
				return usageError("--ladder and --json cannot be combined")
			case a.json:
				opts.Format = decode.FormatJSON
			case ladder == "text":
				opts.Format = decode.FormatLadder
			case ladder == "mermaid":
				opts.Format = decode.FormatMermaid
			}
			return runDecode(cmd.Context(), a, args[0], opts)
		},
	}
	choiceFlag(cmd, &ladder, "ladder", "draw a sequence diagram", "text", "mermaid")
	cmd.Flags().Lookup("ladder").NoOptDefVal = "text"
	cmd.Flags().BoolVar(&opts.SummaryOnly, "summary", false, "leave the packets out, and only sum up the connections")
	return cmd
}

func runDecode(ctx context.Context, a *app, name string, opts decode.Options) error {
	in := a.stdin
	if name == "-" {
		name = "standard input"
	} else {
		file, err := os.Open(name)
		if err != nil {
			return err
		}
		defer file.Close()
		in = file
	}
	totals, err := decode.Explain(ctx, in, a.stdout, opts)
	if totals != nil {
		text := strings.Join(totals.Lines(), "\n")
		switch {
		case opts.Format == decode.FormatJSON || opts.Format == decode.FormatMermaid:
			fmt.Fprintln(a.stderr, text)
		case len(totals.Verdicts) > 0:
			fmt.Fprintln(a.stdout, "\n"+text)
		default:
			fmt.Fprintln(a.stdout, text)
		}
	}
	switch {
	case err == nil || errors.Is(err, context.Canceled):
		return nil
	case errors.As(err, new(*os.PathError)):
		return err
	}
	return fmt.Errorf("%s: %w", name, err)
}
