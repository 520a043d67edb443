// Package doctor says what will not work on this machine or on the way to a
// peer, and how to mend it.
//
// [System] and [Survey] only read the kernel's state, and need no privilege.
// [Examine] works on an open device, and is the only part that sends packets.
package doctor

import (
	"fmt"
	"net/netip"
)

// Verdict is the outcome of a check.
type Verdict string

// The verdicts.
const (
	OK      Verdict = "ok"
	Warn    Verdict = "warn"    // it works, with a drawback
	Fail    Verdict = "fail"    // something will not work
	Unknown Verdict = "unknown" // it cannot be told from here
)

// Finding is one line of a report.
type Finding struct {
	// Check is a fixed name such as "mtu". Several findings may share one.
	Check   string  `json:"check"`
	Verdict Verdict `json:"verdict"`
	Detail  string  `json:"detail"`
	Remedy  string  `json:"remedy,omitzero"`

	// GIDIndex is the index to use, in a finding that recommends one.
	GIDIndex *int `json:"gid_index,omitzero"`
	// LargestPacket is the size of the largest IP packet that got through.
	LargestPacket int `json:"largest_packet,omitzero"`
}

// check names a check and makes its findings.
type check string

const (
	checkPrivileges check = "privileges"
	checkKernel     check = "kernel"
	checkPort       check = "port"
	checkExec       check = "exec"
	checkInterface  check = "interface"
	checkGIDs       check = "gids"
	checkMTU        check = "mtu"
	checkDrops      check = "drops"
	checkRoute      check = "route"
	checkIPsec      check = "ipsec"
	checkNeighbour  check = "neighbour"
	checkCM         check = "cm"
	checkFirewall   check = "firewall"
	checkDSCP       check = "dscp"
	checkPath       check = "path"
	checkPeerMTU    check = "peer-mtu"
)

func (c check) is(v Verdict, format string, args ...any) Finding {
	return Finding{Check: string(c), Verdict: v, Detail: fmt.Sprintf(format, args...)}
}

func (f Finding) remedy(format string, args ...any) Finding {
	f.Remedy = fmt.Sprintf(format, args...)
	return f
}

func (f Finding) using(gidIndex int) Finding {
	f.GIDIndex = &gidIndex
	return f
}

// NoRoute is the finding for a peer that no interface leads to.
func NoRoute(err error) Finding { return checkRoute.is(Fail, "%v", err) }

// Unopened reports why an interface could not be examined, and what can be read
// about it and the route to host instead.
func Unopened(iface string, host netip.Addr, cause error, report func(Finding)) {
	report(checkInterface.is(Fail, "%v", cause))
	surveyOne(iface, host, report)
}
