//go:build interop && linux

package interop

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

// The daemon has only CAP_NET_RAW, and its host has working SAs with kernel rxe's.
// All of it is in the guest, since the host's kernel may lack ESP.
func TestIPsecIsNotBypassed(t *testing.T) {
	const refused = "IPsec policy of this host demands ESP"
	r := rig.Shared(t)
	gorxe := "ip netns exec secured " + rig.Gorxe(t)
	r.Guest.Run(t, `modprobe -a veth xfrm_user esp4 esp6
		ip netns add secured
		ip link add s0 up type veth peer name s1 netns secured
		ip -n secured link set s1 up
		ip addr add 198.51.100.2/24 dev s0; ip addr add 2001:db8:5::2/64 dev s0 nodad
		ip -n secured addr add 198.51.100.1/24 dev s1; ip -n secured addr add 2001:db8:5::1/64 dev s1 nodad
		rdma link add rxe1 type rxe netdev s0`)
	t.Cleanup(func() { r.Guest.Run(t, "rdma link delete rxe1; ip link delete s0; ip netns delete secured") })
	r.Guest.Start(t, "exec ip netns exec secured setpriv --bounding-set -all,+net_raw %s daemon -i s1", rig.Gorxe(t)).WaitFor(t, "msg=ready")
	if out := r.Guest.Run(t, "%s status", gorxe); !strings.Contains(out, "IPsec policy that covers only incoming packets") {
		t.Errorf("gorxe status says\n%s", out)
	}

	for _, c := range []struct{ ours, kernel, mode string }{
		{"198.51.100.1", "198.51.100.2", "transport"},
		{"2001:db8:5::1", "2001:db8:5::2", "tunnel"},
	} {
		t.Run(c.mode, func(t *testing.T) {
			server := r.Guest.Start(t, "exec rping -s -a %s", c.kernel)
			r.WaitListening(t, 7174)
			running := r.Guest.Start(t, "exec %s ping --interval 10ms %s 2>&1", gorxe, c.kernel)
			running.WaitFor(t, "seq=2")

			ends := fmt.Sprintf("src %s dst %s", c.ours, c.kernel)
			r.Guest.Run(t, `ip -n secured xfrm state add %[1]s proto esp spi 1 mode %[2]s aead 'rfc4106(gcm(aes))' 0x%[3]s 128
				ip -n secured xfrm policy add %[1]s dir out tmpl %[1]s proto esp mode %[2]s`, ends, c.mode, strings.Repeat("81", 20))
			if running.Wait(t) == 0 || !strings.Contains(running.Output(), "IPsec") {
				t.Errorf("the running ping ends with\n%s", running.Output())
			}
			for _, command := range []string{"ping -c 1", "doctor"} {
				if out := r.Guest.Run(t, "%s %s %s 2>&1 || :", gorxe, command, c.kernel); !strings.Contains(out, refused) {
					t.Errorf("gorxe %s says\n%s", command, out)
				}
			}

			// The kernel's request is let in, as no policy covers that direction, but gets no answer.
			const sent = "%s stats --json | grep -o '\"packets_sent\": *[0-9]*'"
			before := r.Guest.Run(t, sent, gorxe)
			r.Guest.Run(t, "timeout 2 rping -c -a %s -C 1 || :", c.ours)
			if after := r.Guest.Run(t, sent, gorxe); after != before {
				t.Errorf("the daemon went from %s to %s", before, after)
			}

			server.Signal(syscall.SIGKILL)
			server.Wait(t)
			r.Guest.Run(t, "ip -n secured xfrm policy flush")
			r.Guest.Until(t, "timeout 20 rping -c -a %s -C 2 -V", c.ours)
		})
	}
}
