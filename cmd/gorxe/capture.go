package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/outfile"
	"github.com/gorxe/gorxe/internal/plural"
)

func newCaptureCommand(a *app) *cobra.Command {
	var iface, path string
	cmd := &cobra.Command{
		Use:   "capture -w FILE",
		Short: "Record the daemon's packets as a pcap file",
		Long: `Record the daemon's RoCEv2 packets until Ctrl-C. Unlike tcpdump on the interface,
it shows single packets with their final ICRCs, and those to the host itself too.

It records between the device and the fault rules. So it has a sent packet that a rule
then drops, and lacks a received one that a rule dropped. It has the frames that were
refused for their sender's mistake, and none of other hosts. A new file has mode 0600,
since packets carry memory and its keys.

A reader that is too slow loses packets, and is told how many. It never slows the daemon.`,
		Example: `  gorxe capture -w roce.pcap
  gorxe capture -w - | wireshark -k -i -
  gorxe capture -w - | gorxe decode -`,
		Args: wantArgs(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			switch {
			case path == "":
				return usageError("name a file with -w FILE, or standard output with -w -")
			case path == "-" && isTerminal(a.stdout):
				return usageError("a capture is binary, so send it to a pipe or a file, as in 'gorxe capture -w - | gorxe decode -'")
			}
			return a.capture(cmd.Context(), iface, path)
		},
	}
	deviceFlag(cmd, &iface)
	cmd.Flags().StringVarP(&path, "write", "w", "", "pcap `file` to write, or - for standard output")
	return cmd
}

type captureSummary struct {
	Packets uint64 `json:"packets"`
	Lost    uint64 `json:"lost"`
}

func (s captureSummary) String() string {
	text := plural.Count(s.Packets, "packet") + " captured"
	if s.Lost > 0 {
		text += fmt.Sprintf(", %d lost because they came faster than they were read", s.Lost)
	}
	return text
}

func (a *app) capture(ctx context.Context, iface, path string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		out      io.WriteCloser
		writeErr error
		summary  captureSummary
		bar      progress
	)
	if path != "-" { // Otherwise the pipe's reader may have the terminal.
		bar = a.newProgress(0)
	}
	_, err := daemon.CaptureCall().Ask(ctx, a.target(iface), daemon.None{}, func(chunk daemon.CaptureChunk) {
		// The file is touched only once the daemon has agreed.
		if out == nil && writeErr == nil {
			out, writeErr = a.createCapture(ctx, path)
		}
		if writeErr == nil {
			_, writeErr = out.Write(chunk.Data)
		}
		if writeErr != nil {
			cancel()
		}
		if chunk.Lost > 0 && summary.Lost == 0 {
			bar.clear()
			fmt.Fprintln(a.stderr, "losing packets: they come faster than they are read")
		}
		summary.Packets += chunk.Packets
		summary.Lost += chunk.Lost
		bar.set(int64(summary.Packets), summary.String())
	})
	bar.clear()
	if out == nil {
		return errors.Join(err, writeErr)
	}
	if path == "-" {
		a = a.withResultsOnStderr()
	}
	if a.json {
		err = errors.Join(err, printJSON(a.stdout, summary))
	} else {
		fmt.Fprintln(a.stderr, summary)
	}
	return errors.Join(err, writeErr, out.Close())
}

func (a *app) createCapture(ctx context.Context, path string) (io.WriteCloser, error) {
	var out io.WriteCloser = unclosed{a.stdout}
	if path != "-" {
		file, err := outfile.PrepareCapture(ctx, path)
		if err != nil {
			return nil, err
		}
		out = file
	}
	fmt.Fprintln(a.stderr, "capturing; Ctrl-C ends it")
	return out, nil
}

type unclosed struct{ io.Writer }

func (unclosed) Close() error { return nil }
