//go:build linux

package main

import (
	"fmt"
	"strings"
)

const gbit = "Gbit/s"

func cases() []benchCase {
	var all []benchCase
	bulk := gorxePerf("write", "-s", "1MiB")
	for _, mtu := range []int{1500, 9000} {
		for _, op := range []string{"write", "read", "send"} {
			c := benchCase{
				name: fmt.Sprintf("1 MiB %s, MTU %d", strings.ToUpper(op), mtu), unit: gbit, network: network{mtu: mtu},
				subject: gorxePerf(op, "-s", "1MiB"), baseline: iperf, against: "TCP", goal: 1, costGoal: 2.5,
			}
			all = append(all, c)
			c.baseline, c.against, c.ofRelease, c.goal, c.costGoal = c.subject, "the release", true, 1.5, 1
			all = append(all, c)
		}
		all = append(all, benchCase{
			name: fmt.Sprintf("1 MiB WRITE on the UDP link, MTU %d", mtu), unit: gbit, network: network{mtu: mtu, bare: true},
			subject: overLink("udp", "write", "-s", "1MiB"), baseline: overLink("packet", "write", "-s", "1MiB"), against: "AF_PACKET", goal: 0.7,
		})
	}
	return append(all,
		benchCase{name: "64 KiB WRITE", unit: gbit, subject: gorxePerf("write", "-s", "64KiB"), baseline: iperf, against: "TCP", goal: 0.8},
		benchCase{
			name: "1 MiB WRITE without super-frames", unit: gbit, network: network{singleFrames: true},
			subject: bulk, baseline: scaled(helperPair("naive"), naivePayload*8/1e3), against: "naive loop", goal: 1.5,
		},
		benchCase{
			name: "Pipelined 64-byte WRITEs", unit: "million/s",
			subject: scaled(gorxePerf("write", "-s", "64"), 1e3/(64*8)), baseline: helperPair("naive"), against: "naive loop", goal: 5,
		},
		benchCase{
			name: "64-byte SEND round trip, unsignalled with LateAcks", unit: "µs",
			subject: gorxePerf("send", "--latency", "-s", "64"), baseline: helperPair("pingpong"), against: "TCP", goal: 1, atMost: true,
		},
		benchCase{
			name: "64-byte SEND round trip, signalled", unit: "µs",
			subject: gorxePerf("send", "--latency", "--signalled", "-s", "64"), baseline: helperPair("pingpong"), against: "TCP", goal: 1.5, atMost: true,
		},
		benchCase{name: "1 MiB WRITE, 0.1% loss each way", unit: gbit, subject: lossy("0.1%", bulk), baseline: bulk, against: "no loss", goal: 0.5},
		benchCase{name: "1 MiB WRITE, 1% loss each way", unit: gbit, subject: lossy("1%", bulk), baseline: bulk, against: "no loss", goal: 0.4},
		benchCase{
			name: "1 MiB WRITE through a 1 Gbit/s tbf with a 64 KiB queue", unit: gbit, network: network{shaped: true},
			subject: bulk, baseline: constant(1), against: "the link", goal: 0.8,
		},
		benchCase{
			name: "1,000 busy QPs, 64 KiB WRITEs", unit: gbit,
			subject: gorxePerf("write", "-s", "64KiB", "--qps", "1000"), baseline: gorxePerf("write", "-s", "64KiB"), against: "one QP", goal: 0.7,
		},
		benchCase{
			name: "10,000 idle connections, memory of each", unit: "KiB", network: network{bare: true},
			subject: helperPair("idle", "10000", "memory"), baseline: constant(16), against: "the budget", goal: 1, atMost: true,
		},
		benchCase{
			name: "10,000 idle connections, CPU", unit: "% of a core", network: network{bare: true},
			subject: helperPair("idle", "10000", "cpu"), baseline: constant(1), against: "the budget", goal: 1, atMost: true,
		},
		benchCase{
			name: "10,000 connections, setup of each", unit: "µs", network: network{bare: true},
			subject: helperPair("idle", "10000", "setup"), baseline: helperPair("idle", "1000", "setup"), against: "at 1,000", goal: 1.5, atMost: true,
		},
		benchCase{name: "Idle daemon", unit: "MB", subject: daemonMemory, baseline: constant(40), against: "the budget", goal: 1, atMost: true},
		benchCase{
			name: "1 MiB WRITE of a Go program through the daemon", unit: gbit, network: network{bare: true},
			subject: throughDaemon(attached), baseline: attached, against: "on its own interface", goal: 0.7,
		},
	)
}

func constant(value float64) func(*bed) (sample, error) {
	return func(*bed) (sample, error) { return sample{value: value}, nil }
}

func scaled(measure func(*bed) (sample, error), factor float64) func(*bed) (sample, error) {
	return func(t *bed) (sample, error) {
		s, err := measure(t)
		s.value *= factor
		return s, err
	}
}
