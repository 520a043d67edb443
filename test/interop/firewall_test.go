//go:build interop && linux

package interop

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/tool/doctor"
	"github.com/gorxe/gorxe/test/rig"
)

// obstacle keeps a machine from serving a peer. add and remove are commands, with
// the peer's address for PEER.
type obstacle struct{ reason, add, remove string }

var (
	inputRule = obstacle{
		"firewall",
		"nft 'table inet own { chain input { type filter hook input priority 0; udp dport 4791 drop; }; }'", "nft delete table inet own",
	}
	nullRoute = obstacle{"no_route_back", "ip route add blackhole PEER", "ip route delete blackhole PEER"}
)

func (o obstacle) during(t *testing.T, m *rig.Machine, peer netip.Addr, f func()) {
	m.Run(t, "%s", strings.ReplaceAll(o.add, "PEER", peer.String()))
	defer m.Run(t, "%s", strings.ReplaceAll(o.remove, "PEER", peer.String()))
	f()
}

func daemonStats(t *testing.T, r *rig.Rig) (stats daemon.Stats) {
	orFatal(t, json.Unmarshal([]byte(r.Host.Run(t, "%s stats --json", rig.Gorxe(t))), &stats))
	return stats
}

func TestDaemonIsBehindTheFirewall(t *testing.T) {
	r := rig.Shared(t)
	startDaemon(t, r, "")
	for _, o := range []obstacle{inputRule, nullRoute} {
		for _, ends := range [][2]netip.Addr{{rig.HostIPv4, rig.GuestIPv4}, {rig.HostIPv6, rig.GuestIPv6}} {
			host, guest := ends[0], ends[1]
			r.Guest.Run(t, "rping -c -V -a %v -C 1", host)
			r.Host.Until(t, "! %s conns | grep -q %v", rig.Gorxe(t), guest)
			o.during(t, r.Host, guest, func() {
				before := daemonStats(t, r).Devices[0]
				client := r.Guest.Start(t, "exec rping -c -a %v -C 1", host)
				rig.Eventually(t, "the request is dropped", func() bool {
					return daemonStats(t, r).Devices[0].Dropped(o.reason) > before.Dropped(o.reason)
				})
				client.Signal(syscall.SIGKILL)
				client.Wait(t)
				if sent := daemonStats(t, r).Devices[0].PacketsSent; sent != before.PacketsSent {
					t.Errorf("%s: the daemon sent %d packets to %v", o.reason, sent-before.PacketsSent, guest)
				}
				out := r.Host.Run(t, "%s doctor --json -i %s", rig.Gorxe(t), rig.Interface)
				newDiagnosis(t, out, 0).want(doctor.Warn, "drops", fmt.Sprintf("as %s, the last from %v", o.reason, guest))
			})
		}
	}
}

func TestClientIsToldOfItsOwnFirewall(t *testing.T) {
	r := rig.Shared(t)
	examine := func() diagnosis {
		p := r.Host.Start(t, "%s doctor --json %v", rig.Gorxe(t), rig.GuestIPv4)
		status := p.Wait(t)
		return newDiagnosis(t, p.Stdout(), status)
	}
	examine().want(doctor.OK, "firewall", "lets the answers")
	inputRule.during(t, r.Host, rig.GuestIPv4, func() {
		examine().want(doctor.Fail, "firewall", "dropped here as firewall")
		rig.Eventually(t, "ping names the firewall", func() bool {
			p := r.Host.Start(t, "%s ping -c 1 --timeout 1s -p 7399 %v", rig.Gorxe(t), rig.GuestIPv4)
			return p.Wait(t) == 1 && strings.Contains(p.Output(), "dropped here because the host's own IP stack")
		})
	})
}

func TestStatusSaysWhereTheFirewallDoesNotApply(t *testing.T) {
	const note = "the firewall does not apply to IPv4 packets from another interface of this host"
	w := newWard(t, false, 1500, 1500)
	w.daemon(w.a)
	netnstest.Must(t, errors.Join(w.a.AddVeth("eth1", w.between, "second"), w.between.SetMaster("second", "br0"), w.between.SetUp("second", true),
		w.a.AddAddr("eth1", netip.MustParsePrefix("192.0.2.11/24")), w.a.SetUp("eth1", true), w.a.WaitRunning("eth1"), w.between.WaitRunning("second")))
	if out, _ := w.run(w.a.Namespace, rig.Gorxe(t), "status"); strings.Contains(out, note) {
		t.Errorf("before any such packet, status says:\n%s", out)
	}
	if out, status := w.run(w.a.Namespace, rig.Gorxe(t), "ping", "-c", "1", "--timeout", "1m", "-i", "eth1", "192.0.2.1"); status != 0 {
		t.Errorf("ping failed:\n%s", out)
	}
	if out, _ := w.run(w.a.Namespace, rig.Gorxe(t), "status"); !strings.Contains(out, note) {
		t.Errorf("status says:\n%s", out)
	}
}
