//go:build linux

package main

import (
	"os/exec"

	"github.com/gorxe/gorxe/test/testbed"
)

// The features of a veth pair that cuts frames into packets as a wire needs, and of one that joins them again.
var (
	cut    = []string{"tx-udp-segmentation", "off", "tso", "off"}
	joined = append([]string{"gro", "on"}, cut...)
)

func nicCases() []benchCase {
	bulk := gorxePerf("write", "-s", "1MiB")
	return []benchCase{
		{
			name: "1 MiB WRITE without segmentation offload", unit: gbit, network: network{features: cut},
			subject: bulk, baseline: iperf, against: "TCP", goal: 0.6,
		},
		{
			name: "1 MiB WRITE without segmentation offload, with GRO", unit: gbit, network: network{features: joined},
			subject: bulk, baseline: iperf, against: "TCP", goal: 0.7,
		},
	}
}

// setFeatures gives both interfaces those arguments of ethtool -K.
func setFeatures(t *testbed.Testbed, features []string) error {
	for _, h := range t.Hosts() {
		if _, err := testbed.Run(h, exec.Command("ethtool", append([]string{"-K", h.Link}, features...)...)); err != nil {
			return err
		}
	}
	return nil
}
