//go:build interop && linux

package interop

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

// One daemon on u1 meets kernel rxe on u0, while each case stacks interfaces on the two.
// All of it is in the guest, since the host's kernel may lack them.
func TestUppers(t *testing.T) {
	const kernel, ours = "198.51.100.2", "198.51.100.1"
	netnstest.Tool(t, "tcpdump")
	r := rig.Shared(t)
	gorxe := "ip netns exec upper " + rig.Gorxe(t)
	r.Guest.Run(t, `modprobe -a veth 8021q vrf bridge ipvlan macsec; modprobe bonding max_bonds=0
		ip netns add upper
		ip link add u0 up type veth peer name u1 netns upper
		ip -n upper link set u1 up
		rdma link add rxe1 type rxe netdev u0`)
	t.Cleanup(func() { r.Guest.Run(t, "rdma link delete rxe1; ip link delete u0; ip netns delete upper") })
	r.Guest.Start(t, "exec %s daemon -i u1", gorxe).WaitFor(t, "msg=ready")

	// stack makes "top" at both ends, by commands for `ip link` that may also make "mid".
	stack := func(t *testing.T, theirs, own string) {
		t.Cleanup(func() {
			r.Guest.Run(t, "for ip in ip 'ip -n upper'; do for l in top mid; do $ip link delete $l || :; done; done; ip -n upper link set u1 up")
		})
		batch := strings.NewReplacer("; ", "\nlink ")
		r.Guest.Run(t, "ip -batch - <<<'link %s\naddr add %s/24 dev top'; ip -n upper -batch - <<<'link %s\naddr add %s/24 dev top'",
			batch.Replace(theirs), kernel, batch.Replace(own), ours)
	}
	pingKernel := func(t *testing.T, flags string) {
		server := r.Guest.Start(t, "rping -s -a %s -S 5000", kernel)
		r.WaitListening(t, 7174)
		r.Guest.Run(t, "%s ping %s -c 2 -s 5000 --interval 1ms %s", gorxe, flags, kernel)
		server.Wait(t)
	}
	vlan := func(on, options string) string { return "add top link " + on + " up type vlan id 100 " + options }
	serviceVLAN := func(on string) string { return "add mid link " + on + " up type vlan protocol 802.1ad id 7; " }

	for _, c := range []struct{ name, theirs, own string }{
		{"802.1ad", vlan("u0", "protocol 802.1ad"), vlan("u1", "protocol 802.1ad")},
		{"QinQ", serviceVLAN("u0") + vlan("mid", ""), serviceVLAN("u1") + vlan("mid", "")},
		{"tag left in the frame", vlan("u0", ""), vlan("u1", "reorder_hdr off")},
		{"VRF", vlan("u0", ""), vlan("u1", "") + "; add mid up type vrf table 10; set top master mid"},
		{"bond", vlan("u0", ""), "add mid up type bond mode active-backup; set u1 down; set u1 master mid; " + vlan("mid", "")},
		{"ipvlan", vlan("u0", ""), "add mid link u1 up type vlan id 100; add top link mid up type ipvlan mode l2"},
		{"bridge on a VLAN", vlan("u0", ""), "add mid link u1 up type vlan id 100; add top up type bridge; set mid master top"},
	} {
		t.Run(c.name, func(t *testing.T) {
			stack(t, c.theirs, c.own)
			pingKernel(t, "")
			r.Guest.Run(t, "rping -c -a %s -C 2 -S 5000 -V", ours)
		})
	}

	t.Run("doctor in a VRF", func(t *testing.T) {
		stack(t, vlan("u0", ""), vlan("u1", "")+"; add mid up type vrf table 10; set top master mid")
		if out := r.Guest.Run(t, "%s doctor %s", gorxe, kernel); !strings.Contains(out, "a connection manager at "+kernel+" answers") {
			t.Errorf("gorxe doctor says\n%s", out)
		}
	})

	// The traffic class 0x68 means the socket priority 2, but kernel rxe's packets always have 0.
	t.Run("priority", func(t *testing.T) {
		const egress = "egress-qos-map 0:5 2:3"
		stack(t, vlan("u0", egress), vlan("u1", egress))
		capture := r.Guest.Start(t, "exec tcpdump --immediate-mode -lenv -i u0 udp dst port 4791 2>&1")
		capture.WaitFor(t, "listening")
		pingKernel(t, "--dscp 26")
		capture.WaitFor(t, ours+".4791")
		frames := regexp.MustCompile(`vlan 100, (p \d).*(tos 0x\w+).*\n *([\d.]+)\.\d+ >`).FindAllStringSubmatch(capture.Output(), -1)
		var got []string
		for _, f := range frames {
			got = append(got, strings.Join(f[1:], " "))
		}
		slices.Sort(got)
		if got, want := slices.Compact(got), []string{"p 5 tos 0x68 " + ours, "p 5 tos 0x68 " + kernel}; !slices.Equal(got, want) {
			t.Errorf("the frames have %q, want %q", got, want)
		}
	})

	t.Run("SRv6 route", func(t *testing.T) {
		stack(t, vlan("u0", ""), vlan("u1", ""))
		out := r.Guest.Run(t, `ip -n upper route add %[2]s encap seg6 mode encap segs 2001:db8:9::1 dev top
			%[1]s ping -i u1 -c 1 %[2]s 2>&1 || :`, gorxe, kernel)
		if !strings.Contains(out, "`encap`") {
			t.Errorf("gorxe ping says %s", out)
		}
	})

	t.Run("MACsec", func(t *testing.T) {
		const key = "81818181818181818181818181818181"
		stack(t, "add top link u0 address 02:00:00:00:07:02 up type macsec encrypt on", "add top link u1 address 02:00:00:00:07:01 up type macsec encrypt on")
		r.Guest.Run(t, `secure() {
				$1 macsec add top tx sa 0 pn 1 on key 01 %[1]s
				$1 macsec add top rx port 1 address $2
				$1 macsec add top rx port 1 address $2 sa 0 pn 1 on key 01 %[1]s
			}
			secure ip 02:00:00:00:07:01; secure 'ip -n upper' 02:00:00:00:07:02
			rdma link add rxe2 type rxe netdev top`, key)
		defer r.Guest.Run(t, "rdma link delete rxe2")
		for _, command := range []string{"status", "doctor -i u1", "ping -i u1 -c 1 " + kernel} {
			if out := r.Guest.Run(t, "%s %s 2>&1 || :", gorxe, command); !strings.Contains(out, "top is of type macsec") || !strings.Contains(out, "-i top") {
				t.Errorf("gorxe %s says\n%s", command, out)
			}
		}
		r.Guest.Start(t, "exec %s ping -i top --listen", gorxe).WaitFor(t, "listening")
		r.Guest.Run(t, "rping -c -a %s -C 2 -S 5000 -V", ours)
	})
}
