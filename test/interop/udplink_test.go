//go:build interop && linux

package interop

import (
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/tool/listen"
	"github.com/gorxe/gorxe/internal/tool/ping"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/test/rig"
)

// The sandbox has one user, so the host's nobody is that user in a namespace without capabilities.
const (
	hostNobody  = "unshare --map-user=65534 --map-group=65534"
	guestNobody = "setpriv --reuid 65534 --regid 65534 --clear-groups /run/gorxe.bin"
)

func TestUDPLinkAgainstKernel(t *testing.T) {
	netnstest.Tool(t, "unshare")
	r := rig.Shared(t)
	gorxe, port := hostNobody+" "+rig.Gorxe(t), 7400
	const pings, size = 3, 60000
	// A link that gave the packets of a super-frame wrong ICRCs would warn, and send single frames.
	want := func(t *testing.T, out, text string, count int) {
		t.Helper()
		if strings.Count(out, text) != count || strings.Contains(out, "single frames") {
			t.Errorf("want %q %d times in:\n%s", text, count, out)
		}
	}
	segments := r.Count(t, "udp dport 4791 ip saddr "+rig.HostIPv4.String()+" ip id != 0")
	for _, ends := range [][2]netip.Addr{{rig.HostIPv4, rig.GuestIPv4}, {rig.HostIPv6, rig.GuestIPv6}} {
		host, guest := ends[0], ends[1]
		serve := func(t *testing.T) {
			port++
			r.Guest.Start(t, "rping -s -V -a %v -p %d -S %d", guest, port, size)
			r.WaitListening(t, port)
		}
		t.Run(fmt.Sprint("ping/", host), func(t *testing.T) {
			serve(t)
			out := r.Host.Run(t, "%s ping --link udp -c %d -s %d -p %d --interval 0 --timeout 60s %v", gorxe, pings, size, port, guest)
			want(t, out, fmt.Sprintf("%d verified", pings), 1)
		})
		t.Run(fmt.Sprint("client/", host), func(t *testing.T) {
			serve(t)
			out := r.Host.Run(t, "%s exec --link udp -i eth0 -- rping -c -V -v -a %v -p %d -C %d -S %d 2>&1 | cut -c -200", gorxe, guest, port, pings, size)
			want(t, out, "ping data: rdma-ping-", pings)
		})
		t.Run(fmt.Sprint("server/", host), func(t *testing.T) {
			server := r.Host.Start(t, `%s exec -i eth0 -- bash -c 'rping -s -V -a %v -S %d &
				until %s conns --all | grep LISTEN; do sleep 0.05; done; wait $!'`, gorxe, host, size, rig.Gorxe(t))
			server.WaitFor(t, "LISTEN")
			want(t, r.Guest.Run(t, "rping -c -V -v -a %v -C %d -S %d | cut -c -40", host, pings, size), "ping data: rdma-ping-", pings)
			server.Wait(t)
			want(t, server.Output(), "using the UDP link", 1)
		})
	}
	if segments.Dropped(t) == 0 {
		t.Error("no IPv4 packet was cut from a super-frame")
	}
	if out := r.Host.Run(t, "%s doctor --link udp %v", gorxe, rig.GuestIPv4); !strings.Contains(out, "a connection manager at") {
		t.Error(out)
	}
}

// idRecorder keeps the IPv4 IDs and counts the wrong ICRCs of what a link receives.
type idRecorder struct {
	sync.Mutex
	ids   []uint16
	wrong int
}

func (r *idRecorder) tap(record link.Record) {
	r.Lock()
	defer r.Unlock()
	if p := record.Packet; record.Direction == link.Received && p.Header.Dst.Is4() {
		if r.ids = append(r.ids, p.Header.ID); !roce.Verify(&p.Header, p.Data) || p.Header.IPFlags != roce.DontFragment {
			r.wrong++
		}
	}
}

// TestUDPLinkOnEachKernel runs the link in the guests, as nobody, and reads its packets off the wire.
func TestUDPLinkOnEachKernel(t *testing.T) {
	for _, kernel := range []string{rig.Linux510, rig.Linux61, rig.Linux612, rig.Linux73} {
		t.Run(kernel, func(t *testing.T) {
			r := rig.Boot(t, rig.Config{Kernel: kernel, NICs: []string{"virtio-net-pci"}})
			fails := func(want, args string) {
				t.Helper()
				if p := r.Guest.Start(t, "cd /; %s %s", guestNobody, args); p.Wait(t) != 1 || !strings.Contains(p.Output(), want) {
					t.Errorf("want a failure with %q:\n%s", want, p.Output())
				}
			}
			r.Guest.Run(t, "install %s /run/gorxe.bin", rig.Gorxe(t))
			fails("rdma link delete rxe0", "ping 192.0.2.1")
			fails("modprobe -r rdma_rxe", "ping -i nic1 192.0.2.1")
			r.Guest.Run(t, "rdma link delete rxe0; modprobe -r rdma_rxe")

			wire := answerPings(t, r)
			// Before Linux 6.11 an interface without checksum offload takes no super-frames.
			for _, name := range []string{"eth0", "nic1"} {
				if name == "nic1" {
					r.Guest.Run(t, `ip link set eth0 down; ip addr flush eth0; ip link set nic1 up
						ip addr add 192.0.2.3/24 dev nic1; ip addr add 2001:db8::3/64 dev nic1 nodad`)
				}
				for _, host := range []netip.Addr{rig.HostIPv4, rig.HostIPv6} {
					r.Guest.Run(t, "cd /; %s ping -c 2 -s 60000 --interval 0 --timeout 60s %v", guestNobody, host)
				}
				wire.Lock()
				segmented := 0
				for i, id := range wire.ids {
					if id != 0 {
						segmented++
					}
					if id != 0 && (i == 0 || id != wire.ids[i-1]+1) {
						t.Errorf("on %s, packet %d has the ID %d, which is neither 0 nor one more than the last", name, i, id)
					}
				}
				if whole := name == "nic1" || kernel == rig.Linux612 || kernel == rig.Linux73; wire.wrong > 0 || len(wire.ids) < 100 || segmented > 0 != whole {
					t.Errorf("on %s, %d of %d packets have a wrong ICRC or no DF, and %d an ID other than 0", name, wire.wrong, len(wire.ids), segmented)
				}
				wire.ids = nil
				wire.Unlock()
			}

			for rule, want := range map[string]string{
				"udp dport 4791 ip id set 7":       "the IPv4 ID is 7",
				"udp dport 4791 ip frag-off set 0": "the DF flag is cleared",
				"ip id set 7":                      "it does not give UDP packets the IPv4 ID 0",
			} {
				if kernel == rig.Linux73 && strings.Contains(rule, "frag-off") {
					continue // There the rule has no effect.
				}
				r.Guest.Run(t, "nft 'flush ruleset; table ip t { chain c { type filter hook output priority 0; %s; }; }'", rule)
				fails(want, "ping -c 1 192.0.2.1")
			}
			if r.Guest.Run(t, "nft flush ruleset"); kernel == rig.Linux612 {
				testUDPLinkOnOtherInterfaces(t, r)
			}
		})
	}
}

// testUDPLinkOnOtherInterfaces has two namespaces of the guest, whose kernel has more kinds than the host's may.
func testUDPLinkOnOtherInterfaces(t *testing.T, r *rig.Rig) {
	const key = "0x0123456789abcdef0123456789abcdef01234567"
	for name, c := range map[string]struct{ each, iface, peer string }{
		"VLAN": {"ip link add v link e type vlan id 7; ip addr add 10.1.0.$me/24 dev v; ip link set v up", "e", "10.1.0.2"},
		"VRF":  {"ip link add red type vrf table 9; ip link set red up; ip link set e master red", "e", "10.0.0.2"},
		"IPIP": {"ip link add i0 type ipip local 10.0.0.$me remote 10.0.0.$peer; ip addr add 10.1.0.$me/24 dev i0; ip link set i0 up", "i0", "10.1.0.2"},
		"IPsec": {`for way in "$me $peer out" "$peer $me in"; do set -- $way
			ip xfrm state add src 10.0.0.$1 dst 10.0.0.$2 proto esp spi 0x100$1 mode transport aead "rfc4106(gcm(aes))" ` + key + ` 128
			ip xfrm policy add src 10.0.0.$1 dst 10.0.0.$2 dir $3 tmpl proto esp mode transport; done`, "e", "10.0.0.2"},
	} {
		t.Run(name, func(t *testing.T) {
			r.Guest.Run(t, `set -e; n=%s; ip netns add ${n}1; ip netns add ${n}2; ip -n ${n}1 link add e type veth peer e netns ${n}2
				for me in 1 2; do me=$me peer=$((3-me)) ip netns exec $n$me bash -ec '
					ip link set lo up; ip addr add 10.0.0.$me/24 dev e; ip link set e up; %s'; done`, name, c.each)
			r.Guest.Start(t, "cd /; exec ip netns exec %s2 %s ping --listen -i %s", name, guestNobody, c.iface).WaitFor(t, "listening")
			r.Guest.Run(t, "cd /; ip netns exec %s1 %s ping -c 2 -s 60000 --interval 0 --timeout 60s -i %s %s", name, guestNobody, c.iface, c.peer)
			if name == "IPIP" {
				r.Guest.Run(t, "cd /; ip netns exec IPIP1 %s doctor >/run/doctor || true; grep 'i0 is up, and takes the UDP link' /run/doctor", guestNobody)
			}
		})
	}
}

// answerPings runs a daemon on the host's interface, through a packet socket.
func answerPings(t *testing.T, r *rig.Rig) *idRecorder {
	recorder := new(idRecorder)
	d, err := daemon.Start(daemon.Config{
		Interfaces: []string{rig.Interface}, Tap: recorder.tap,
		Device: rxe.Config{Link: link.Config{Namespace: r.Net.Path(), Kind: link.KindPacket}},
	})
	netnstest.Must(t, err)
	var serving sync.WaitGroup
	serving.Go(func() {
		ping.Serve(t.Context(), d.Manager(), listen.Config{Port: ping.DefaultPort}, func(ping.ServerEvent) {})
	})
	t.Cleanup(func() {
		serving.Wait()
		d.Close()
	})
	return recorder
}
