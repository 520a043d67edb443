//go:build interop && linux

package interop

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/tool/doctor"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/test/rig"
)

// diagnosis is what one run of gorxe doctor has said.
type diagnosis struct {
	*testing.T
	output   string
	findings []doctor.Finding
}

// newDiagnosis also checks that the exit status fits the findings.
func newDiagnosis(t *testing.T, output string, status int) diagnosis {
	t.Helper()
	t.Log(output)
	d, want := diagnosis{T: t, output: output}, 0
	for line := range strings.Lines(output) {
		var f doctor.Finding
		orFatal(t, json.Unmarshal([]byte(line), &f))
		if d.findings = append(d.findings, f); f.Verdict == doctor.Fail {
			want = 1
		}
	}
	if status != want {
		t.Errorf("exit status %d, want %d", status, want)
	}
	return d
}

func (d diagnosis) want(verdict doctor.Verdict, check, text string) doctor.Finding {
	d.Helper()
	i := slices.IndexFunc(d.findings, func(f doctor.Finding) bool {
		return f.Verdict == verdict && f.Check == check && strings.Contains(f.Detail, text)
	})
	if i < 0 {
		d.Fatalf("no line is %s %s with %q", verdict, check, text)
	}
	return d.findings[i]
}

func (d diagnosis) wantLargest(verdict doctor.Verdict, text string, size int) {
	d.Helper()
	// A veth lets frames of 4 more bytes pass, for a VLAN tag.
	if got := d.want(verdict, "path", text).LargestPacket; got < size || got > size+4 {
		d.Errorf("the largest packet has %d bytes, want %d", got, size)
	}
}

func (d diagnosis) wantHealthy(mtu int) {
	d.Helper()
	d.want(doctor.OK, "cm", "answers")
	d.wantLargest(doctor.OK, "by ping", mtu)
	d.want(doctor.OK, "peer-mtu", "")
	if strings.Contains(d.output, `"fail"`) {
		d.Error("something fails on a sound path")
	}
}

// ward is two hosts with a bridge or a router between, whose ports are to-a and to-b.
type ward struct {
	*testing.T
	a, b    *netns.Host
	between *netns.Namespace
}

func newWard(t *testing.T, routed bool, mtuA, mtuB int) *ward {
	w := &ward{T: t, between: netnstest.Namespace(t, "between")}
	host := func(name string, n byte, mtu int, ipv4, ipv6 string) *netns.Host {
		h := &netns.Host{
			Namespace: netnstest.Namespace(t, name), Link: "eth0", MAC: [6]byte{2, 0, 0, 0, 0, n},
			IPv4: netip.MustParsePrefix(ipv4), IPv6: netip.MustParsePrefix(ipv6),
		}
		port := "to-" + name
		netnstest.Must(t, errors.Join(h.AddVeth(h.Link, w.between, port), h.SetMAC(h.Link, h.MAC), h.SetMTU(h.Link, mtu),
			w.between.SetMTU(port, 9000), w.between.SetUp(port, true), h.Restore(), h.WaitRunning(h.Link), w.between.WaitRunning(port)))
		for _, own := range []netip.Prefix{h.IPv4, h.IPv6} {
			if gateway := own.Addr().Next(); routed {
				everywhere := netip.PrefixFrom(gateway, 0).Masked()
				netnstest.Must(t, errors.Join(w.between.AddAddr(port, netip.PrefixFrom(gateway, own.Bits())), h.AddRoute(h.Link, everywhere, gateway)))
			}
		}
		return h
	}
	w.a = host("a", 1, mtuA, "192.0.2.1/24", "2001:db8::1/64")
	if routed {
		netnstest.Must(t, errors.Join(w.between.Sysctl("ipv4/ip_forward", "1"), w.between.Sysctl("ipv6/conf/all/forwarding", "1")))
		w.b = host("b", 2, mtuB, "198.51.100.1/24", "2001:db8:1::1/64")
	} else {
		w.b = host("b", 2, mtuB, "192.0.2.2/24", "2001:db8::2/64")
		netnstest.Must(t, w.between.AddBridge("br0", "to-a", "to-b"))
	}
	return w
}

func (w *ward) run(ns *netns.Namespace, args ...string) (stdout string, status int) {
	w.Helper()
	ctx, cancel := context.WithTimeout(w.Context(), rig.Patience)
	defer cancel()
	var out bytes.Buffer
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Stdout, cmd.Stderr = &out, w.Output()
	if err := ns.Run(cmd); cmd.ProcessState == nil {
		w.Fatal(err)
	}
	return out.String(), cmd.ProcessState.ExitCode()
}

func (w *ward) doctor(h *netns.Host, args ...string) diagnosis {
	w.Helper()
	out, status := w.run(h.Namespace, append([]string{rig.Gorxe(w), "doctor", "--json"}, args...)...)
	return newDiagnosis(w.T, out, status)
}

// eachVersion runs doctor from a to b over IPv4 and IPv6.
func (w *ward) eachVersion(check func(diagnosis)) {
	w.Helper()
	check(w.doctor(w.a, w.b.IPv4.Addr().String()))
	check(w.doctor(w.a, w.b.IPv6.Addr().String()))
}

func (w *ward) daemon(h *netns.Host) {
	cmd := exec.CommandContext(w.Context(), rig.Gorxe(w), "daemon", "-i", h.Link)
	orFatal(w, h.Start(cmd))
	w.Cleanup(func() { cmd.Wait() })
	rig.Eventually(w, "the daemon", func() bool {
		_, status := w.run(h.Namespace, rig.Gorxe(w), "status")
		return status == 0
	})
}

func (w *ward) filter(family, rule string) {
	w.Helper()
	table := "table " + family + " ward { chain forward { type filter hook forward priority 0; " + rule + "; }; }"
	if _, status := w.run(w.between, netnstest.Tool(w, "nft"), table); status != 0 {
		w.Fatalf("nft refuses %s", table)
	}
}

func (w *ward) device(h *netns.Host, wrap func(link.Link) link.Link) *rxe.Device {
	l, err := link.Open(h.Link, link.Config{Namespace: h.Path()})
	orFatal(w, err)
	dev, err := rxe.New(wrap(l), rxe.Config{})
	orFatal(w, err)
	w.Cleanup(func() { dev.Close() })
	return dev
}

// swappedICRC is a link whose ICRCs leave in the wrong byte order.
type swappedICRC struct{ link.Link }

func (l swappedICRC) Send(packets []link.Packet) (int, error) {
	packets = slices.Clone(packets)
	for i := range packets {
		data := bytes.Clone(packets[i].Data)
		slices.Reverse(data[len(data)-roce.ICRCLen:])
		packets[i].Data = data
	}
	return l.Link.Send(packets)
}

// noPaddedPackets is a rule that stands for a peer which takes no CM message with
// padding inside its IPv4 packet.
const noPaddedPackets = "udp dport 4791 ip length > 308 drop"

func TestDoctorOnASoundPath(t *testing.T) {
	for _, routed := range []bool{false, true} {
		w := newWard(t, routed, 1500, 1500)
		w.doctor(w.a).want(doctor.OK, "port", "is free")
		w.eachVersion(func(d diagnosis) { d.want(doctor.Fail, "cm", "no RoCE device runs there") })
		w.daemon(w.b)
		w.eachVersion(func(d diagnosis) { d.wantHealthy(1500) })
		w.daemon(w.a)
		w.eachVersion(func(d diagnosis) {
			d.wantHealthy(1500)
			d.want(doctor.OK, "port", "held by gorxe (pid ")
		})
		if out, _ := w.run(w.b.Namespace, rig.Gorxe(t), "doctor", "-i", "eth0"); strings.Contains(out, "dropped") {
			t.Errorf("the probes count as mistakes at the peer:\n%s", out)
		}
	}
}

func TestDoctorWithoutAWay(t *testing.T) {
	w := newWard(t, false, 1500, 1500)
	w.doctor(w.a, "203.0.113.1").want(doctor.Fail, "route", "no route")
	w.doctor(w.a, "-i", "eth0", "203.0.113.1").want(doctor.Fail, "route", "no route")
	w.doctor(w.a, "192.0.2.9").want(doctor.Fail, "neighbour", "192.0.2.9")
	w.doctor(w.a, "-i", "eth7").want(doctor.Fail, "interface", "use one of: eth0")
	netnstest.Must(t, w.a.SetUp("eth0", false))
	w.doctor(w.a).want(doctor.Fail, "interface", "no Ethernet interface is ready")
	w.doctor(w.a, "-i", "eth0").want(doctor.Fail, "interface", "is down")
}

func TestDoctorWithoutPrivileges(t *testing.T) {
	w := newWard(t, false, 1500, 1500)
	w.daemon(w.b)
	unprivileged := func(link string) diagnosis {
		out, status := w.run(w.a.Namespace, netnstest.Tool(t, "setpriv"), "--bounding-set=-all", "--inh-caps=-all", "--ambient-caps=-all",
			rig.Gorxe(t), "doctor", "--json", "--link", link, "192.0.2.2")
		return newDiagnosis(t, out, status)
	}
	d := unprivileged("packet")
	d.want(doctor.Warn, "privileges", "no CAP_NET_RAW")
	d.want(doctor.OK, "gids", "use GID index 1")
	d.want(doctor.OK, "route", "use GID index 1")
	d.want(doctor.Unknown, "cm", "cannot be tried")
	unprivileged("udp").want(doctor.OK, "cm", "answers")
	w.daemon(w.a)
	unprivileged("auto").wantHealthy(1500)
}

func TestDoctorNamesMismatchedMTUs(t *testing.T) {
	w := newWard(t, false, 9000, 1500)
	w.daemon(w.b)
	w.eachVersion(func(d diagnosis) { d.wantLargest(doctor.Warn, "rejects a path MTU above 1024", 1500) })
	// Requests for a connection are the only way to tell gorxe from Linux.
	w.filter("bridge", "udp dport 4791 @th,352,16 0x10 drop")
	w.eachVersion(func(d diagnosis) { d.wantLargest(doctor.Fail, "the MTUs differ: eth0 has 9000", 1500) })

	w = newWard(t, false, 1500, 9000)
	w.daemon(w.b)
	w.eachVersion(func(d diagnosis) { d.want(doctor.Warn, "peer-mtu", "the MTUs differ: eth0 has 1500") })

	// These two give the same path MTU.
	w = newWard(t, false, 1500, 1600)
	w.daemon(w.b)
	w.eachVersion(func(d diagnosis) { d.wantHealthy(1500) })
}

func TestDoctorNamesAPathThatDropsLargePackets(t *testing.T) {
	for routed, text := range map[bool]string{false: "although the peer's own MTU is large enough", true: "whose next link has MTU 2000"} {
		w := newWard(t, routed, 9000, 9000)
		netnstest.Must(t, w.between.SetMTU("to-b", 2000))
		w.daemon(w.b)
		w.eachVersion(func(d diagnosis) { d.wantLargest(doctor.Fail, text, 2000) })
	}
	w := newWard(t, true, 1500, 1500)
	w.daemon(w.b)
	w.filter("inet", "udp dport 4791 meta length > 800 drop")
	w.eachVersion(func(d diagnosis) { d.wantLargest(doctor.Fail, "for UDP port 4791, though not large pings", 800) })

	w = newWard(t, false, 1500, 1500)
	w.daemon(w.b)
	w.filter("bridge", noPaddedPackets)
	// Where br_netfilter is loaded it strips a frame's padding, which a switch does not.
	w.between.Sysctl("bridge/bridge-nf-call-iptables", "0")
	w.between.Sysctl("bridge/bridge-nf-call-ip6tables", "0")
	w.filter("bridge", "udp dport 4791 meta length > 800 drop")
	w.eachVersion(func(d diagnosis) { d.wantLargest(doctor.Fail, "for UDP port 4791, though not large pings", 800) })
}

func TestDoctorNamesAFirewall(t *testing.T) {
	w := newWard(t, false, 1500, 1500)
	w.daemon(w.b)
	w.filter("bridge", "udp dport 4791 drop")
	w.doctor(w.a, "192.0.2.2").want(doctor.Fail, "cm", "silent on UDP port 4791: a firewall drops the port")

	w = newWard(t, true, 1500, 1500)
	w.daemon(w.b)
	w.filter("ip6", "ip6 daddr 2001:db8:1::1 udp checksum 0 drop")
	w.doctor(w.a, "2001:db8:1::1").want(doctor.Fail, "cm", "only packets with a UDP checksum")
	w.filter("inet", "udp dport 4791 reject")
	w.doctor(w.a, "198.51.100.1").want(doctor.Fail, "cm", "a firewall at 192.0.2.2 rejects UDP port 4791")
}

func TestDoctorAdmitsWhatItCannotTell(t *testing.T) {
	w := newWard(t, true, 1500, 1500)
	w.daemon(w.b)
	w.filter("inet", "icmp type echo-request drop")
	w.doctor(w.a, "198.51.100.1").wantLargest(doctor.OK, "towards the peer only", 1500)

	w = newWard(t, true, 1500, 1500)
	w.daemon(w.b)
	w.filter("inet", noPaddedPackets)
	w.doctor(w.a, "198.51.100.1").want(doctor.Unknown, "path", "a size limit on UDP port 4791 alone cannot be seen")
	w.filter("inet", "icmp type echo-request drop")
	d := w.doctor(w.a, "198.51.100.1")
	d.want(doctor.OK, "cm", "answers")
	d.want(doctor.Unknown, "path", "ignores ping")
}

func TestDoctorNamesAWrongICRC(t *testing.T) {
	w := newWard(t, false, 1500, 1500)
	mgr, err := cm.New(cm.Config{}, w.device(w.b, func(l link.Link) link.Link { return swappedICRC{l} }))
	orFatal(t, err)
	defer mgr.Close()
	w.daemon(w.a)
	w.doctor(w.a, "192.0.2.2").want(doctor.Fail, "cm", "answers with a wrong ICRC: ")
	w.doctor(w.a, "-i", "eth0").want(doctor.Warn, "drops", "bad_icrc, the last from 192.0.2.2")
	if out, _ := w.run(w.a.Namespace, rig.Gorxe(t), "stats"); !strings.Contains(out, "bad_icrc") {
		t.Errorf("stats does not name the ICRC:\n%s", out)
	}
}

func TestDoctorNamesAWrongGIDIndex(t *testing.T) {
	w := newWard(t, false, 1500, 1500)
	w.daemon(w.b)
	right := *w.doctor(w.a, "2001:db8::2").want(doctor.OK, "route", "not 0").GIDIndex
	dev := w.device(w.a, func(l link.Link) link.Link { return l })
	if index, err := dev.FindGID(w.a.IPv6.Addr()); err != nil || index != right {
		t.Fatalf("doctor recommends index %d, and the device has %d, %v", right, index, err)
	}
	pd, err := dev.AllocPD()
	orFatal(t, err)
	// Index 0 is refused at once for an IPv4 peer.
	if _, err := pd.CreateAH(t.Context(), rxe.AHAttr{Dest: w.b.IPv4.Addr()}); err == nil || !strings.Contains(err.Error(), "GID index 0") {
		t.Errorf("index 0 for an IPv4 peer: %v", err)
	}

	// Here the peer is told one address, and gets packets from another.
	mgr, err := cm.New(cm.Config{}, dev)
	orFatal(t, err)
	defer mgr.Close()
	conn, err := mgr.Dial(t.Context(), "[2001:db8::2]:7174", cm.ConnConfig{})
	orFatal(t, err)
	defer conn.Close()
	qp, err := pd.CreateQP(rxe.QPConfig{SendCQ: conn.CQ(), RecvCQ: conn.CQ()})
	orFatal(t, err)
	defer qp.Close()
	local, err := qp.Endpoint(0)
	orFatal(t, err)
	orFatal(t, qp.Connect(t.Context(), local, rxe.Endpoint{GID: w.b.IPv6.Addr(), QPN: conn.Info().RemoteQPN, MTU: 1024}))
	orFatal(t, qp.PostSend(rxe.SendWR{Op: rxe.OpWrite}))
	rig.Eventually(t, "stats to name the GID index", func() bool {
		out, _ := w.run(w.b.Namespace, rig.Gorxe(t), "stats")
		return strings.Contains(out, "check the GID index")
	})
	w.doctor(w.b, "-i", "eth0").want(doctor.Warn, "drops", "wrong_address, the last from fe80::ff:fe00:1")
}

func examineGuest(t *testing.T, r *rig.Rig, guest netip.Addr) diagnosis {
	p := r.Host.Start(t, "%s doctor --json %s", rig.Gorxe(t), guest)
	status := p.Wait(t)
	return newDiagnosis(t, p.Stdout(), status)
}

func TestDoctorAgainstKernelRxe(t *testing.T) {
	r := rig.Shared(t)
	examine := func(peer netip.Addr) diagnosis { return examineGuest(t, r, peer) }
	// A server that takes one connection must still have it to give afterwards.
	server := r.Guest.Start(t, "rping -s -C 1")
	r.WaitListening(t, 7174)
	for _, peer := range []netip.Addr{rig.GuestIPv4, rig.GuestIPv6} {
		d := examine(peer)
		d.wantHealthy(1500)
		d.want(doctor.OK, "path", "and padded CM messages")
	}
	r.Host.Run(t, "%s ping -c 1 %s", rig.Gorxe(t), rig.GuestIPv4)
	server.Succeed(t)

	// This rule cannot see a frame's padding, so the kernel must take that of the packet.
	for rule, peer := range map[string]netip.Addr{"ip length > 800": rig.GuestIPv4, "ip6 length > 760": rig.GuestIPv6} {
		r.Drop(t, rule)
		examine(peer).wantLargest(doctor.Fail, "for UDP port 4791, though not large pings", 800)
	}
	r.Drop(t, "oifname tap0")
	examine(rig.GuestIPv4).want(doctor.Fail, "cm", "a firewall drops the port")
}
