//go:build interop && linux

package interop

import (
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

// Both ends run in the guest, on a veth pair, since the host's kernel may have no VLANs.
func TestVLAN(t *testing.T) {
	const kernel, ours = "198.51.100.2", "198.51.100.1"
	r := rig.Shared(t)
	gorxe := "ip netns exec vlan " + rig.Gorxe(t)
	r.Guest.Run(t, `modprobe -a veth 8021q
		ip netns add vlan
		ip link add v0 up type veth peer name v1 netns vlan
		ip link add v0.100 link v0 up type vlan id 100
		ip addr add %s/24 dev v0.100
		rdma link add rxe1 type rxe netdev v0
		ip -n vlan link set v1 up
		ip -n vlan link add v1.100 link v1 up type vlan id 100
		ip -n vlan addr add %s/24 dev v1.100`, kernel, ours)
	t.Cleanup(func() { r.Guest.Run(t, "rdma link delete rxe1; ip link delete v0; ip netns delete vlan") })

	for name, iface := range map[string]string{"as an upper": "v1", "as the device": "v1.100"} {
		t.Run(name, func(t *testing.T) {
			server := r.Guest.Start(t, "rping -s -a %s -S 5000", kernel)
			r.WaitListening(t, 7174)
			r.Guest.Run(t, "%s ping -i %s -c 3 -s 5000 --interval 1ms %s", gorxe, iface, kernel)
			server.Wait(t)

			r.Guest.Start(t, "exec %s ping -i %s --listen", gorxe, iface).WaitFor(t, "listening")
			r.Guest.Run(t, "rping -c -a %s -C 3 -S 5000 -V", ours)
		})
	}
}
