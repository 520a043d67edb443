package main

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/lab"
)

func newNetworkCommand() *cobra.Command {
	var n lab.Network
	cmd := &cobra.Command{
		Use:   "network [flags]",
		Short: "Change the lab's latency, bandwidth or MTU, or partition it",
		Long: `Change the lab's switch. A partition cuts its hosts off from all others, and nobody
loses carrier. The lab's command stays with the others. Latency, bandwidth and the
switch's MTU apply to RDMA alone.`,
		Example: `  gorxe network --latency 5ms --bandwidth 100Mbit
  gorxe network --partition a,b
  gorxe network --heal`,
		Args: wantArgs(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if n.String() == "" {
				return usageError("say what to change, such as --latency 5ms or --heal")
			}
			return lab.Inside().Change(cmd.Context(), n)
		},
	}
	networkFlags(cmd, &n)
	cmd.Flags().StringSliceVar(&n.Partition, "partition", nil, "cut a `list` of hosts off from the others")
	cmd.Flags().BoolVar(&n.Heal, "heal", false, "undo every earlier partition")
	return cmd
}

func networkFlags(cmd *cobra.Command, n *lab.Network) {
	optionalFlag(cmd, n, &n.Latency, time.ParseDuration, "latency", "delay each packet by this `time`, one way")
	optionalFlag(cmd, n, &n.Bandwidth, parseBitRate, "bandwidth", "limit each cable to a `rate` such as 100Mbit, or with 0 to none")
	optionalFlag(cmd, n, &n.MTU, parseBytes, "mtu", "give every interface an MTU of this many `bytes`, in place of 1500")
	optionalFlag(cmd, n, &n.SwitchMTU, parseBytes, "switch-mtu", "have the switch lose packets above this many `bytes`, or with 0 none")
}

func optionalFlag[T any](cmd *cobra.Command, n *lab.Network, field **T, parse func(string) (T, error), name, usage string) {
	cmd.Flags().Func(name, usage, func(text string) error {
		v, err := parse(text)
		if *field = &v; err != nil {
			return err
		}
		return n.Check()
	})
}

func parseBytes(text string) (int, error) {
	var size byteSize
	err := size.Set(text)
	return int(size), err
}

// parseBitRate reads 100Mbit, 2.5Gbit/s, 10Gbps or 10G. Every unit is a power of 1000.
func parseBitRate(text string) (int64, error) {
	number, unit := strings.TrimSpace(text), 1.0
	for _, suffix := range []string{"/s", "bit", "Bit", "bps", "b"} { // MB and MBps would be bytes
		number = strings.TrimSuffix(number, suffix)
	}
	number = strings.ToLower(number)
	for i, prefix := range []string{"k", "m", "g"} {
		if rest, ok := strings.CutSuffix(number, prefix); ok && unit == 1 {
			number, unit = rest, []float64{1e3, 1e6, 1e9}[i]
		}
	}
	v, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if v *= unit; err == nil && (v == 0 || v >= 1e3 && v <= 1e13) {
		return int64(v), nil
	}
	return 0, errors.New("a rate is 0, or from 1kbit to 10000Gbit")
}
