package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/rxe"
)

func newStatsCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "stats",
		Short: "Show traffic, retries, and why packets were dropped",
		Long: `Show what each device has counted since its interface was opened. Every packet
that was dropped is counted under a reason, with its meaning, its latest sender,
and what that packet had and should have had.`,
	}
	var all bool
	cmd.Flags().BoolVarP(&all, "all", "a", false, "list every reason for a drop, even with a count of 0")
	return newQueryCommand(a, cmd, daemon.StatsCall(), &daemon.None{}, func(w io.Writer, stats daemon.Stats) error {
		var b strings.Builder
		for _, d := range stats.Devices {
			formatDeviceStats(&b, d, all)
		}
		formatCMStats(&b, stats.CM)
		for _, p := range stats.Silent {
			fmt.Fprintf(&b, "%s does not answer, so its latest retries and drops are missing\n", printable(processOf(p)))
		}
		_, err := io.WriteString(w, b.String())
		return err
	})
}

func formatDeviceStats(b *strings.Builder, d daemon.DeviceStats, all bool) {
	fmt.Fprintf(b, "%s on %s\n", printable(d.Device), printable(d.Netdev))
	fmt.Fprintf(b, "  %-16s %14s %14s\n", "", "sent", "received")
	for _, row := range []struct {
		name           string
		sent, received uint64
	}{
		{"packets", d.PacketsSent, d.PacketsReceived},
		{"bytes", d.BytesSent, d.BytesReceived},
		{"sequence NAKs", d.SeqNaksSent, d.SeqNaksReceived},
		{"RNR NAKs", d.RNRNaksSent, d.RNRNaksReceived},
		{"CNPs", d.CNPsSent, d.CNPsReceived},
	} {
		fmt.Fprintf(b, "  %-16s %14d %14d\n", row.name, row.sent, row.received)
	}
	fmt.Fprintf(b, "  retries: %d retransmits, %d probes, %d timeouts\n", d.Retransmits, d.Probes, d.Timeouts)
	fmt.Fprintf(b, "  given up: %d for lack of an answer, %d for lack of a receive\n", d.RetriesExceeded, d.RNRRetriesExceeded)

	var drops strings.Builder
	for _, drop := range d.Drops {
		if drop.Count > 0 || all {
			fmt.Fprintf(&drops, "\n  %8d %s", drop.Count, printable(drop.Reason+": "+drop.Meaning+latestDrop(drop)))
			if drop.LastDetail != "" {
				fmt.Fprintf(&drops, "\n  %8s %s", "", printable(drop.LastDetail))
			}
		}
	}
	if drops.Len() == 0 {
		drops.WriteString(" none")
	}
	fmt.Fprintf(b, "  drops:%s\n\n", &drops)
}

func latestDrop(d rxe.DropCount) string {
	if !d.LastSrc.IsValid() {
		return ""
	}
	return fmt.Sprintf(" (latest from %v to %v, QP %d)", d.LastSrc, d.LastDst, d.LastQPN)
}

func formatCMStats(b *strings.Builder, c cm.Counters) {
	fmt.Fprintf(b, "connection manager\n  messages: %d sent, %d of them again for lack of an answer; %d received\n",
		c.Sent, c.Repeated, c.Received)
	for _, drop := range []struct {
		count uint64
		text  string
	}{
		{c.Malformed, "malformed: the datagram is no CM message, or its sender cannot be answered"},
		{c.Shed, "shed: requests came faster than they could be read"},
		{c.BacklogFull, "backlog_full: a listener had too many requests waiting"},
		{c.Evicted, "evicted: a handshake that never finished made room for a newer one"},
	} {
		if drop.count > 0 {
			fmt.Fprintf(b, "  %8d %s\n", drop.count, drop.text)
		}
	}
}
