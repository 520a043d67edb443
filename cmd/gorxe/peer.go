package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/outfile"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/internal/tool/peer"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// peerJob is for the daemon's owner alone, as capture is: it shows the frames of others.
func peerJob() daemon.Call[peer.Options, peer.Batch, peer.Summary] {
	return daemon.Call[peer.Options, peer.Batch, peer.Summary]{
		Name: "peer", OwnerOnly: true, Memory: peer.Options.Memory,
		Input: func(o *peer.Options) *[]byte { return &o.Fill },
		Serve: func(ctx context.Context, env daemon.Env, o peer.Options, report func(peer.Batch)) (peer.Summary, error) {
			if env.Device == nil {
				return peer.Summary{}, errors.New("name an interface with -i")
			}
			return peer.Run(ctx, env.Device, o, report)
		},
	}
}

// peerFlags are those of peer that are no options as they stand.
type peerFlags struct {
	iface, fill, output, pcap string
	size, length              byteSize
	mtu                       int
	receiveAt                 uint64
}

func newPeerCommand(a *app) *cobra.Command {
	o, f := peer.Options{Type: "rc"}, peerFlags{size: 64 << 10}
	cmd := &cobra.Command{
		Use:   "peer --qpn N --remote-qpn N HOST",
		Short: "Be a QP with fixed numbers, and explain every frame",
		Long: `Be a QP with fixed numbers and no connection manager, for a new RoCE core at HOST.
Each frame gets a line with what was done, or with what came and what was expected.
It serves requests until Ctrl-C. With --op it makes them, and ends. Numbers may
start with 0x.

If a daemon owns the interface it runs in the daemon, for root and the daemon's user.
Otherwise it needs CAP_NET_RAW to see the frames that the host's IP stack drops.`,
		Example: `  gorxe peer --qpn 17 --remote-qpn 2 --rkey 0x1234 --va 0x1000 --size 4k -o memory.bin 192.0.2.1
  gorxe peer --qpn 17 --remote-qpn 2 --op write,read --pattern counter --expect counter 192.0.2.1
  gorxe peer --type ud --qpn 17 --qkey 0x11111111 --count 10 --pcap first.pcap 192.0.2.1`,
		Args: wantArgs("HOST"),
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		target, host, err := a.hostTarget(cmd.Context(), f.iface, args[0], 0)
		if err != nil {
			return err
		}
		if host.Port() != 0 {
			return usageError("HOST takes no port here: ports belong to the connection manager")
		}
		o.Host = host.Addr()
		if err := f.apply(cmd, &o); err != nil {
			return err
		}
		return a.peer(cmd.Context(), target, o, f)
	}
	jobFlag(cmd, &f.iface)
	a.linkFlag(cmd)
	dscpFlag(cmd, &o.DSCP)
	pcapFlag(cmd, &f.pcap)
	choiceFlag(cmd, &o.Type, "type", "the QP's transport", "rc", "uc", "ud")
	flags := cmd.Flags()
	flags.Uint32Var(&o.QPN, "qpn", 0, "this QP's `number`")
	flags.Uint32Var(&o.RemoteQPN, "remote-qpn", 0, "the `number` of HOST's QP")
	flags.Uint32Var(&o.PSN, "psn", 0, "the first sequence `number` to send")
	flags.Uint32Var(&o.RemotePSN, "remote-psn", 0, "the first sequence `number` to expect")
	flags.Uint32Var(&o.QKey, "qkey", 0x11111111, "the Q_Key of both ends on UD, a `number`")
	flags.Lookup("qkey").DefValue = "0x11111111"
	flags.IntVar(&f.mtu, "mtu", 0, "path MTU in `bytes` (default the largest that the interface allows)")
	flags.Func("mac", "the Ethernet `address` of a HOST that does not answer ARP", func(text string) error { return o.MAC.UnmarshalText([]byte(text)) })

	flags.Uint32Var(&o.RKey, "rkey", 0, "the memory's `key`")
	flags.Uint64Var(&o.VA, "va", 0, "the memory's `address`")
	flags.Var(&f.size, "size", "the memory's size, up to 64MiB; with --fill at least the file's")
	flags.StringVar(&f.fill, "fill", "", "start the memory with the content of `file`")
	flags.StringVar((*string)(&o.Pattern), "pattern", "", "start the memory as `pattern`: "+peer.PatternNames)
	flags.StringVar((*string)(&o.Expect), "expect", "", "check that each SEND and WRITE that comes, and each READ, brings `pattern`")
	flags.Uint64Var(&f.receiveAt, "receive-at", 0, "store each SEND in the memory at `address` (default outside it)")
	flags.StringVarP(&f.output, "output", "o", "", "write the memory to `file` at the end")

	flags.StringSliceVar(&o.Ops, "op", nil, "make these `requests`, one at a time: "+peer.OpNames())
	flags.Var(&f.length, "length", "bytes of each request, from the start of the memory (default 64, or --size if that is less)")
	flags.Uint32Var(&o.RemoteRKey, "remote-rkey", 0, "the `key` of HOST's memory (default --rkey)")
	flags.Uint64Var(&o.RemoteVA, "remote-va", 0, "the `address` in HOST's memory (default --va)")
	flags.Uint32Var(&o.Imm, "imm", 0, "the immediate `value` of send-imm and write-imm")
	flags.Uint64Var(&o.Add, "add", 1, "the `value` that fetch-add adds")
	flags.Uint64Var(&o.Compare, "compare", 0, "the `value` that compare-swap looks for")
	flags.Uint64Var(&o.Swap, "swap", 1, "the `value` that compare-swap stores")
	flags.DurationVar(&o.AckTimeout, "ack-timeout", time.Second, "wait at least this long for an answer, each of 8 times")
	flags.IntVarP(&o.Count, "count", "c", 0, "end after serving `n` requests; with --op, make them n times")
	flags.DurationVar(&o.Timeout, "timeout", 0, "end after this long, and fail if --count or --op is not done (default never)")
	return cmd
}

// apply completes and checks the options.
func (f *peerFlags) apply(cmd *cobra.Command, o *peer.Options) error {
	given := cmd.Flags().Changed
	switch {
	case !given("qpn"):
		return usageError("--qpn is missing: give the number that HOST sends to")
	case !given("remote-qpn") && (o.Type != "ud" || len(o.Ops) > 0):
		return usageError("--remote-qpn is missing: give the number of HOST's QP")
	case f.output == "-":
		return usageError("standard output has the lines; name a file or a named pipe for -o")
	case f.output != "" && f.pcap != "" && filepath.Clean(f.output) == filepath.Clean(f.pcap):
		return usageError("-o and --pcap name the same file")
	case f.mtu < 0 || f.mtu > roce.MaxPayload:
		return usageError(fmt.Sprintf("--mtu is %d, and must be 256, 512, 1024, 2048 or 4096", f.mtu))
	}
	if len(o.Ops) == 0 {
		if err := refuseFlags(cmd, "a responder; add --op", "length", "remote-rkey", "remote-va", "imm", "add", "compare", "swap"); err != nil {
			return err
		}
	}
	o.Size, o.Length, o.MTU, o.Frames, o.KeepMemory = int(f.size), int(f.length), roce.MTU(f.mtu), f.pcap != "", f.output != ""
	if f.fill != "" {
		var err error
		if o.Fill, err = readUpTo(f.fill, peer.MaxSize+1); err != nil {
			return fmt.Errorf("--fill: %w", err)
		}
		if len(o.Fill) > peer.MaxSize {
			return usageError(fmt.Sprintf("--fill: %s is longer than the largest memory, which has %d MiB", f.fill, peer.MaxSize>>20))
		}
		if !given("size") {
			o.Size = max(o.Size, len(o.Fill))
		}
	}
	if !given("length") {
		o.Length = min(64, o.Size)
	}
	if !given("remote-rkey") {
		o.RemoteRKey = o.RKey
	}
	if !given("remote-va") {
		o.RemoteVA = o.VA
	}
	if given("receive-at") {
		o.ReceiveAt = &f.receiveAt
	}
	if err := o.Validate(); err != nil {
		return usageError(err.Error())
	}
	return nil
}

func readUpTo(path string, limit int64) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, limit))
}

func (a *app) peer(ctx context.Context, target daemon.Target, o peer.Options, f peerFlags) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	out := &peerOutput{app: a, text: bufio.NewWriter(a.stdout)}
	if err := out.open(ctx, f); err != nil {
		return errors.Join(err, out.close(nil))
	}
	s, err := peerJob().Over(a.linkConfig()).Run(ctx, target, o, func(b peer.Batch) {
		if out.print(b) != nil {
			stop() // and close reports it
		}
	})
	memory := s.Memory
	if s.Memory = nil; s.Started {
		out.printSummary(s, o)
	}
	return errors.Join(err, out.close(memory))
}

// peerOutput is where the lines, the frames and the memory go.
type peerOutput struct {
	*app
	text             *bufio.Writer
	pcap             *link.PcapWriter // from the first line on
	pcapFile, memory *outfile.File
}

// open checks the files ahead of the run, so that a wrong path does not lose its result.
func (p *peerOutput) open(ctx context.Context, f peerFlags) (err error) {
	if f.output != "" {
		if p.memory, err = outfile.Prepare(ctx, f.output, 0o666); err != nil {
			return fmt.Errorf("cannot write the memory: %w", err)
		}
	}
	if f.pcap != "" {
		p.pcapFile, err = outfile.PrepareCapture(ctx, f.pcap)
	}
	return err
}

func (p *peerOutput) flush() error {
	if p.pcap != nil {
		return errors.Join(p.text.Flush(), p.pcap.Flush())
	}
	return p.text.Flush()
}

func (p *peerOutput) close(memory []byte) error {
	err := p.flush()
	if memory != nil && p.memory != nil {
		_, writeErr := p.memory.Write(memory)
		err = errors.Join(err, writeErr)
	}
	return errors.Join(err, p.pcapFile.Close(), p.memory.Close())
}

func (p *peerOutput) print(b peer.Batch) error {
	if p.pcapFile != nil && p.pcap == nil {
		p.pcap = link.NewPcapWriter(p.pcapFile)
	}
	for _, line := range b.Lines {
		if line.Frame != nil && p.pcap != nil {
			p.pcap.Record(link.Record{Time: line.Time, Frame: line.Frame})
		}
		if line.Frame = nil; p.json {
			_ = printJSON(p.text, line) // flush has the error
		} else {
			fmt.Fprintf(p.text, "%s %s\n", line.Time.Local().Format("15:04:05.000000"), printable(formatPeerLine(line)))
		}
	}
	if b.Lost > 0 && p.json {
		fmt.Fprintf(p.text, "{\"type\":\"lost\",\"lost\":%d}\n", b.Lost)
	} else if b.Lost > 0 {
		fmt.Fprintf(p.text, "%s lost: frames came faster than their lines were read\n", plural.Count(b.Lost, "line"))
	}
	return p.flush()
}

func formatPeerLine(l peer.Line) string {
	switch l.Type {
	case peer.Ready:
		return "ready: " + l.Detail
	case peer.Completed:
		return fmt.Sprintf("%s: %s: %s", l.Op, cmp.Or(l.Reason, l.Status), l.Detail)
	case peer.Sent:
		return fmt.Sprintf("-> %v %s", l.Dst, l.Text)
	}
	from, verdict := l.SrcMAC.String(), cmp.Or(l.Reason, "ok")
	if l.Src.IsValid() {
		from = l.Src.String()
	}
	if l.Reason != "" && l.Reason != peer.WrongData {
		verdict = "DROPPED " + verdict
	}
	return fmt.Sprintf("<- %s %s | %s: %s", from, l.Text, verdict, l.Detail)
}

func (p *peerOutput) printSummary(s peer.Summary, o peer.Options) {
	if p.json {
		_ = printJSON(p.text, struct { // flush has the error
			Type string `json:"type"`
			peer.Summary
		}{"summary", s})
		return
	}
	fmt.Fprintf(p.text, "\n%s received, %d sent; %s served, %d completed\n", plural.Count(s.Received, "frame"), s.Sent, plural.Count(s.Served, "request"), s.Completed)
	var drops []string
	for _, reason := range slices.Sorted(maps.Keys(s.Drops)) {
		drops = append(drops, fmt.Sprintf("%d %s", s.Drops[reason], printable(reason)))
	}
	if len(drops) > 0 {
		fmt.Fprintf(p.text, "dropped: %s\n", strings.Join(drops, ", "))
	}
	if o.Expect != "" {
		fmt.Fprintf(p.text, "%s checked, %s with wrong data\n", plural.Count(s.CheckedBytes, "byte"), plural.Count(s.WrongData, "message"))
	}
}
