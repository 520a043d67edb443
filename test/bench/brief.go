//go:build linux

package main

import "fmt"

// briefCases are all that users call besides bulk transfers on RC. There are many, so they are brief.
func briefCases() []benchCase {
	const million, micro, milli = "million/s", "µs", "ms"
	bare, wire := network{bare: true}, network{bare: true, features: joined}
	all := []benchCase{
		{
			name: "1 MiB SEND on UC without segmentation offload, with GRO", unit: gbit, network: wire,
			subject: helperPair("stream", "UC", "1048576"), baseline: helperPair("stream", "RC", "1048576"), against: "on RC", goal: 0.7,
		},
		{
			name: "1 KiB SEND on UD without segmentation offload, with GRO", unit: gbit, network: wire,
			subject: helperPair("stream", "UD", "1024"), baseline: helperPair("udp", "1024"), against: "UDP", goal: 1,
		},
		{
			name: "1 KiB SEND on UD", unit: gbit, network: bare,
			subject: helperPair("stream", "UD", "1024"), baseline: helperPair("udp", "1024"), against: "UDP", goal: 0.7,
		},
		{
			name: "64-byte round trip on UD, median", unit: micro, network: bare,
			subject: helperPair("trips", "UD", "wait"), baseline: helperPair("pingpong"), against: "TCP", goal: 1.5, atMost: true,
		},
		{
			name: "Pipelined atomics", unit: million,
			subject: scaled(gorxePerf("atomic"), 1e3/(8*8)), baseline: scaled(gorxePerf("read", "-s", "8"), 1e3/(8*8)), against: "8-byte READs", goal: 0.8,
		},
		{
			name: "10,000 busy QPs, 64 KiB WRITEs", unit: gbit, network: bare,
			subject: helperPair("busy", "10000"), baseline: helperPair("busy", "1"), against: "one QP", goal: 0.7,
		},
		{
			name: "Connecting and closing", unit: micro, network: bare,
			subject: helperPair("connect"), baseline: helperPair("tcpconnect"), against: "TCP", goal: 3, atMost: true,
		},
		{
			name: "Registering and closing 1 GiB beside 100,000 MRs", unit: micro, network: bare,
			subject: alone("register", "1073741824", "100000"), baseline: alone("register", "4096", "0"), against: "4 KiB alone", goal: 2, atMost: true,
		},
		{
			name: "64-byte round trip through the daemon, median", unit: micro, network: bare,
			subject: throughDaemon(helperPair("trips", "RC", "wait")), baseline: helperPair("trips", "RC", "wait"),
			against: "on its own interface", goal: 3, atMost: true,
		},
		{
			name: "64-byte round trip through the daemon with `CQ.Poll` in a loop, median", unit: micro, network: bare,
			subject: throughDaemon(helperPair("trips", "RC", "poll")), baseline: helperPair("trips", "RC", "poll"),
			against: "on its own interface", goal: 3, atMost: true,
		},
		{
			name: "1 MiB SEND on the in-memory network", unit: gbit, network: bare,
			subject: alone("memory", "stream", "RC", "1048576"), baseline: alone("copy", "1048576"), against: "a plain copy", goal: 0.1,
		},
		{
			name: "64-byte round trip on the in-memory network, median", unit: micro, network: bare,
			subject: alone("memory", "trips", "RC", "wait"), baseline: helperPair("pingpong"), against: "TCP on veth", goal: 1, atMost: true,
		},
		{
			name: "`Explore` with 50 messages, each case", unit: micro, network: bare,
			subject: alone("explore", "50", "all"), baseline: alone("explore", "50", "plain"), against: "the test alone", goal: 2, atMost: true,
		},
		{
			name: "`gorxe decode` of 200,000 packets", unit: milli, network: bare,
			subject: decodes("", "decode"), baseline: decodes("tcpdump", "-n", "-r"), against: "tcpdump", goal: 1, atMost: true,
		},
		{
			name: "`gorxe exec -- ibv_devinfo`", unit: milli, network: bare,
			subject: starts("exec", "--", "ibv_devinfo"), baseline: starts("version"), against: "`gorxe version`", goal: 5, atMost: true,
		},
		{
			name: "`gorxe lab` of 2 hosts on veth, start and end", unit: milli, network: bare,
			subject: starts(labOf(2)...), baseline: constant(300), against: "the goal", goal: 1, atMost: true,
		},
		{
			name: "`gorxe lab` of 100 hosts on veth, start and end", unit: milli, network: bare,
			subject: starts(labOf(100)...), baseline: constant(5000), against: "the goal", goal: 1, atMost: true,
		},
	}
	for i := range all {
		all[i].brief = true
	}
	return all
}

// labOf returns the arguments for a lab that runs nothing.
func labOf(hosts int) []string {
	args := []string{"lab", "--lab", "veth"}
	for i := range hosts {
		args = append(args, fmt.Sprint("--hosts=h", i))
	}
	return append(args, "true")
}
