//go:build interop && linux

package interop

import (
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/tool/doctor"
	"github.com/gorxe/gorxe/test/rig"
)

// bothVersions returns a rule in which IP stands for ip, and the same for ip6.
func bothVersions(rule string) string {
	return strings.ReplaceAll(rule, "IP", "ip") + "; " + strings.ReplaceAll(rule, "IP", "ip6")
}

func TestDoctorNamesADroppedClass(t *testing.T) {
	for name, c := range map[string]struct {
		routed  bool
		rule    string
		verdict doctor.Verdict
		text    string
	}{
		"kept by a switch":    {false, "IP dscp 27 drop", doctor.OK, "RoCE packets keep DSCP 26"},
		"kept by a router":    {true, "IP dscp 27 drop", doctor.OK, "RoCE packets keep DSCP 26"},
		"pings do not matter": {false, "IP dscp 26 meta l4proto != udp drop", doctor.OK, "RoCE packets keep DSCP 26"},
		"dropped by a switch": {false, "IP dscp 26 drop", doctor.Fail, "RoCE packets with DSCP 26 are dropped"},
		"dropped by a router": {true, "IP dscp 26 udp dport 4791 drop", doctor.Fail, "as far as the router"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWard(t, c.routed, 1500, 1500)
			w.daemon(w.b)
			w.filter(map[bool]string{false: "bridge", true: "inet"}[c.routed], bothVersions(c.rule))
			for _, peer := range []string{w.b.IPv4.Addr().String(), w.b.IPv6.Addr().String()} {
				d := w.doctor(w.a, "--dscp", "26", peer)
				d.want(c.verdict, "dscp", c.text)
				d.want(doctor.OK, "cm", "answers")
			}
		})
	}
}

// examineClass runs doctor --dscp 26 on a machine, after prefix.
func examineClass(t *testing.T, m *rig.Machine, prefix, peer string) diagnosis {
	p := m.Start(t, "%s %s doctor --json --dscp 26 %s", prefix, rig.Gorxe(t), peer)
	status := p.Wait(t)
	return newDiagnosis(t, p.Stdout(), status)
}

// The hosts and the router are in the guest, since newer kernels let nftables rewrite no
// packet in a user namespace.
func TestDoctorNamesARemarkedClass(t *testing.T) {
	guest := rig.Shared(t).Guest
	defer guest.Run(t, "for ns in a router b; do ip netns delete $ns; done")
	guest.Run(t, `ip netns add router
		ip netns exec router sh -c 'cd /proc/sys/net; echo 1 >ipv4/ip_forward; echo 1 >ipv6/conf/all/forwarding; echo 0 >ipv6/conf/default/accept_dad'
		host() {
			ip netns add $1
			ip -n router link add to-$1 up type veth peer eth0 netns $1
			ip -n $1 -b - <<<"link set eth0 up
				address add $2.1/24 dev eth0
				address add $3::1/64 dev eth0 nodad
				route add default via $2.2
				route add default via $3::2"
			ip -n router -b - <<<"address add $2.2/24 dev to-$1
				address add $3::2/64 dev to-$1"
		}
		host a 203.0.113 2001:db8:2
		host b 198.51.100 2001:db8:1`)
	check := func(name, hook, rule string, verdict doctor.Verdict, text string) {
		t.Run(name, func(t *testing.T) {
			guest.Run(t, "ip netns exec router nft 'flush ruleset; table inet class { chain c { type filter hook %s priority 0; %s; }; }'", hook, bothVersions(rule))
			for _, peer := range []string{"198.51.100.1", "2001:db8:1::1"} {
				examineClass(t, guest, "ip netns exec a", peer).want(verdict, "dscp", text)
			}
		})
	}
	check("no RoCE at the peer", "forward", "oifname to-b IP dscp 26 IP dscp set 8", doctor.Fail, "remarked to 8")
	guest.Start(t, "exec ip netns exec b %s daemon -i eth0", rig.Gorxe(t)).WaitFor(t, "msg=ready")
	check("only ECN", "forward", "IP dscp 26 IP ecn set ce", doctor.OK, "RoCE packets keep DSCP 26")
	check("before the router", "prerouting", "iifname to-a udp dport 4791 IP dscp set 10", doctor.Fail, "RoCE packets with DSCP 26 are remarked to 10 between here and")
	check("behind the router", "forward", "oifname to-b IP dscp 26 IP dscp set 0", doctor.Fail, "remarked to 0 between the router")
	check("coming back", "forward", "oifname to-a IP dscp 26 IP dscp set 0", doctor.Fail, "remarked to 0 on the way back")
	check("only RoCE", "forward", "udp dport 4791 IP dscp set 0", doctor.Fail, "remarked to 0 by a rule for UDP port 4791")
}

func TestDoctorNamesAClassThatTcDrops(t *testing.T) {
	w := newWard(t, false, 1500, 1500)
	w.daemon(w.b)
	// The class gets a queue that holds nothing.
	const script = `tc qdisc add dev to-b root handle 1: htb
		tc class add dev to-b parent 1: classid 1:3 htb rate 1gbit quantum 1500
		tc qdisc add dev to-b parent 1:3 pfifo limit 0
		tc filter add dev to-b parent 1: protocol ip u32 match ip dsfield 0x68 0xfc flowid 1:3`
	if _, status := w.run(w.between, "sh", "-ec", script); status != 0 {
		netnstest.Skip(t, "tc needs htb and u32 in the kernel")
	}
	for _, kind := range []string{"packet", "udp"} {
		d := w.doctor(w.a, "--link", kind, "--dscp", "26", "192.0.2.2")
		d.want(doctor.Fail, "dscp", "RoCE packets with DSCP 26 are dropped")
		d.want(doctor.OK, "cm", "answers")
	}
	w.doctor(w.a, "--dscp", "24", "192.0.2.2").want(doctor.OK, "dscp", "keep DSCP 24")
	w.doctor(w.a, "--link", "udp", "--dscp", "24", "192.0.2.2").want(doctor.Unknown, "dscp", "UDP link")
}

// Over IPv4, Linux's CM does not copy the mark, which must not pass for remarking.
func TestDoctorNamesATrafficClassWithKernelRxe(t *testing.T) {
	r := rig.Shared(t)
	for _, c := range []struct {
		hook, rule string
		verdict    doctor.Verdict
		ipv4, ipv6 string
	}{
		{"prerouting", "IP dscp 27 drop", doctor.OK, "pings keep DSCP 26", "RoCE packets keep DSCP 26"},
		{"prerouting", "IP dscp 26 IP dscp set 8", doctor.Fail, "remarked to 8 between", "remarked to 8 between"},
		{"postrouting", "IP dscp 26 IP dscp set 0", doctor.Warn, "remarked to 0 on the way back", "remarked to 0 on the way back"},
	} {
		t.Run(c.hook+" "+c.rule, func(t *testing.T) {
			r.Guest.Run(t, "nft 'table inet class { chain c { type filter hook %s priority 0; %s; }; }'", c.hook, bothVersions(c.rule))
			defer r.Guest.Run(t, "nft delete table inet class")
			examineClass(t, r.Host, "", rig.GuestIPv4.String()).want(c.verdict, "dscp", c.ipv4)
			examineClass(t, r.Host, "", rig.GuestIPv6.String()).want(c.verdict, "dscp", c.ipv6)
		})
	}
	// In the guest, this rule would fail the sends of QP1, from which that does not recover.
	r.Wire.Run(t, "nft 'table bridge class { chain c { type filter hook forward priority 0; %s; }; }'", bothVersions("iifname tap0 IP dscp 26 drop"))
	defer r.Wire.Run(t, "nft delete table bridge class")
	examineClass(t, r.Host, "", rig.GuestIPv4.String()).want(doctor.Fail, "dscp", "on the way back")
	examineClass(t, r.Host, "", rig.GuestIPv6.String()).want(doctor.Fail, "dscp", "RoCE packets with DSCP 26 are dropped")
}
