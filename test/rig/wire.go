//go:build interop && linux

package rig

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

// buildNetwork wires eth0 to the tap through two bridges. The veth between them
// cuts super-frames up, so that rules see the packets that a cable would carry
// while eth0 keeps a veth's usual offloads.
//
//	eth0 | host0 -br0- cut0 | cut1 -br1- tap0
func (r *Rig) buildNetwork(mtu int) error {
	host, machine, err := r.namespace("host")
	if err != nil {
		return err
	}
	r.Host, r.Net = machine, &netns.Host{
		Namespace: host, Link: Interface, MAC: [6]byte{2, 0, 0, 0, 0, 1},
		IPv4: netip.PrefixFrom(HostIPv4, 24), IPv6: netip.PrefixFrom(HostIPv6, 64),
	}
	if r.wire, r.Wire, err = r.namespace("wire"); err != nil {
		return err
	}
	w := r.wire
	if err := errors.Join(
		w.Sysctl("ipv6/conf/default/disable_ipv6", "1"),
		host.AddVeth(Interface, w, "host0"), w.AddVeth("cut0", w, "cut1"), w.AddTap("tap0"),
		host.SetMAC(Interface, r.Net.MAC), host.SetMTU(Interface, mtu),
		w.SetMTU("host0", mtu), w.SetMTU("cut0", mtu), w.SetMTU("cut1", mtu), w.SetMTU("tap0", mtu),
		w.AddBridge("br0", "host0", "cut0"), w.AddBridge("br1", "cut1", "tap0"),
		r.Net.Restore(),
	); err != nil {
		return err
	}
	// The long queue keeps a slow guest from losing packets that no rule drops.
	p := r.Wire.start(`ip link set cut0 gso_max_segs 1; ip link set tap0 txqueuelen 20000
		for br in br0 br1; do ip link set $br type bridge mcast_snooping 0; done`)
	if !p.await(func() bool { return p.exited && p.status == 0 }) {
		return fmt.Errorf("%v: %s", p, p.Output())
	}
	return nil
}

func (r *Rig) addTap(name string) error {
	return errors.Join(r.wire.AddTap(name), r.wire.SetMaster(name, "br1"), r.wire.SetUp(name, true))
}

// CountSegments counts the RoCEv2 packets to the guest's [Interface] that have a UDP checksum,
// until the test ends. Only a QP that sends super-frames gives its packets one.
func (r *Rig) CountSegments(t testing.TB) *Rule {
	t.Helper()
	return r.addRule(t, "oifname tap0 udp dport 4791 udp checksum != 0 counter")
}

// SetCarrier pulls the host's cable or plugs it back in. The guest's link stays
// up. The cable is plugged in when the test ends.
func (r *Rig) SetCarrier(t testing.TB, on bool) {
	t.Helper()
	netnstest.Must(t, r.wire.SetUp("host0", on))
	if on {
		netnstest.Must(t, errors.Join(r.Net.WaitRunning(Interface), r.wire.WaitRunning("host0")))
	} else {
		t.Cleanup(func() { r.SetCarrier(t, true) })
	}
}

// Rule drops or counts packets on the wire.
type Rule struct {
	wire  *Machine
	table string
}

var lastRule atomic.Int32

// Drop drops the RoCEv2 packets that match an nftables expression, until the test
// ends. For example:
//
//	oifname tap0                             those to the guest
//	@th,64,8 0x11                            an opcode
//	@th,136,24 0x1002                        a PSN
//	@th,352,16 0x15                          a CM message, here DREQ
//	... limit rate 1/hour burst 1 packets    only the first
func (r *Rig) Drop(t testing.TB, match string) *Rule {
	t.Helper()
	return r.addRule(t, "iifname { cut1, tap0 } udp dport 4791 "+match+" counter drop")
}

// Count is [Rig.Drop] for a rule that only counts.
func (r *Rig) Count(t testing.TB, match string) *Rule {
	t.Helper()
	return r.addRule(t, match+" counter")
}

func (r *Rig) addRule(t testing.TB, text string) *Rule {
	t.Helper()
	rule := &Rule{r.Wire, fmt.Sprint("drop", lastRule.Add(1))}
	r.Wire.Run(t, `nft -f - <<<'table bridge %s {
		chain forward { type filter hook forward priority 0; %s; }
	}'`, rule.table, text)
	t.Cleanup(func() { rule.Remove(t) })
	return rule
}

// Lose drops a random share of RoCEv2 packets, both ways, until the test ends.
func (r *Rig) Lose(t testing.TB, percent float64) *Rule {
	t.Helper()
	return r.Drop(t, fmt.Sprintf("numgen random mod 10000 <= %d", int(percent*100)-1))
}

// Dropped returns how many packets the rule has dropped or counted. It must not have been removed.
func (u *Rule) Dropped(t testing.TB) int {
	t.Helper()
	out := u.wire.Run(t, "nft list table bridge %s", u.table)
	n, _ := strconv.Atoi(regexp.MustCompile(`counter packets (\d+)`).FindStringSubmatch(out)[1])
	return n
}

// Remove ends the rule early. It may be called twice.
func (u *Rule) Remove(t testing.TB) {
	t.Helper()
	u.wire.Run(t, "nft 'add table bridge %s; delete table bridge %[1]s'", u.table)
}
