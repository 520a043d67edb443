package link

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/roce"
)

func openKind(t testing.TB, ns *netns.Namespace, name string, cfg Config) end {
	t.Helper()
	cfg.Namespace = ns.Path()
	s, err := Open(name, cfg)
	check(t, err)
	e := newEnd(t, s)
	e.viaStack = true
	return e
}

func mixedPair(t testing.TB, hosts *netns.Pair, a, b Kind) pair {
	return pair{openKind(t, hosts.A.Namespace, "eth0", Config{Kind: a}), openKind(t, hosts.B.Namespace, "eth0", Config{Kind: b}), vethHost{t, hosts}}
}

// carry sends packets of these sizes, and returns them as they arrive.
func (p pair) carry(t *testing.T, dst netip.Addr, sizes ...int) []Packet {
	t.Helper()
	packets := p.a.packetsTo(t, dst, sizes...)
	p.a.send(t, packets)
	return p.b.expect(t, packets)
}

func idsOf(packets []Packet) (ids []int) {
	for _, p := range packets {
		ids = append(ids, int(p.Header.ID))
	}
	return ids
}

// A packet link at the other end sees the headers as they are on the wire.
func TestUDPContract(t *testing.T) {
	for _, kinds := range [][2]Kind{{KindUDP, KindUDP}, {KindUDP, KindPacket}} {
		t.Run(fmt.Sprint(kinds[0], " to ", kinds[1]), func(t *testing.T) {
			if kinds[1] == KindPacket {
				needSuperFrames(t)
			}
			testContract(t, func(t testing.TB) pair { return mixedPair(t, netnstest.Pair(t, 0), kinds[0], kinds[1]) })
		})
	}
}

func TestUDPHeadersOnTheWire(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	stopOffloading(t, hosts.A) // so that each packet shows its own ID
	p := mixedPair(t, hosts, KindUDP, KindPacket)
	u := p.a.socket().sys.udp
	if n := u.numbering; !n.tested || !n.singles || !n.segments || !n.echoes {
		t.Errorf("the test on the loopback interface found %+v", n)
	}
	got := slices.Concat(p.carry(t, addrB4, 8), p.carry(t, addrB4, 8), p.carry(t, addrB4, 64, 64, 64, 8), p.carry(t, addrB4, 64, 64))
	want := []int{0, 0, 0, 1, 2, 3, 0, 1}
	if !kernelAtLeast(6, 11) { // which sends no super-frames where it must compute their checksums
		want = make([]int, len(got))
	}
	if h := got[0].Header; !slices.Equal(idsOf(got), want) || h.SrcPort != u.srcPort || h.SrcPort < firstSourcePort {
		t.Errorf("IDs %v from port %d, want %v from %d", idsOf(got), h.SrcPort, want, u.srcPort)
	}
}

func TestUDPKeepsClassHopLimitAndFlowLabel(t *testing.T) {
	for _, kinds := range [][2]Kind{{KindUDP, KindPacket}, {KindPacket, KindUDP}} {
		p := mixedPair(t, netnstest.Pair(t, 0), kinds[0], kinds[1])
		for _, dst := range []netip.Addr{addrB4, addrB6} {
			p.carry(t, dst, repeat(1024, 70)...)
			for ecn := range uint8(4) {
				packets := p.a.packetsTo(t, dst, 64)
				h := &packets[0].Header
				if h.TrafficClass, h.HopLimit = 0xb8|ecn, 255-84*ecn; dst.Is6() {
					h.FlowLabel = 0x54321 * uint32(ecn)
				}
				p.a.send(t, packets)
				p.b.expect(t, packets)
			}
		}
	}
}

func TestUDPSendsRunsAndGivesThemBackUnchanged(t *testing.T) {
	needSuperFrames(t)
	p := mixedPair(t, netnstest.Pair(t, 0), KindUDP, KindPacket)
	for _, dst := range []netip.Addr{addrB4, addrB6} {
		sizes := append(repeat(1024, 130), 8) // three frames
		want, run := p.a.packetsTo(t, dst, sizes...), p.a.packetsTo(t, dst, sizes...)[0]
		run.Segment, run.Data = len(run.Data), run.Data[:130*len(run.Data)+len(want[130].Data)]
		before := slices.Clone(run.Data)
		if n, err := p.a.Send([]Packet{run}); n != len(want) || err != nil || !bytes.Equal(run.Data, before) {
			t.Fatalf("Send took %d packets: %v; the run is unchanged: %v", n, err, bytes.Equal(run.Data, before))
		}
		p.b.expect(t, want)
	}
}

func TestUDPSendsTheSameBytesTwice(t *testing.T) {
	needSuperFrames(t)
	p := mixedPair(t, netnstest.Pair(t, 0), KindUDP, KindPacket)
	p.carry(t, addrB4, 8) // the first frame of a flow leaves alone
	want, singles := p.a.packetsTo(t, addrB4, repeat(1024, 3)...), p.a.packetsTo(t, addrB4, repeat(1024, 3)...)
	run := singles[0]
	run.Segment, run.Data = len(run.Data), run.Data[:3*len(run.Data)]
	p.a.Send(slices.Concat([]Packet{run, run}, singles))
	p.b.expect(t, slices.Concat(want, want, want))
}

func TestUDPTakesWhatGROHasJoined(t *testing.T) {
	needSuperFrames(t)
	hosts := netnstest.Pair(t, 0)
	stopOffloading(t, hosts.A)
	check(t, hosts.B.Do(func() error {
		return withSocket(unix.AF_INET, unix.SOCK_DGRAM, func(fd int) error {
			_, err := ethtool(fd, "eth0", binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(nil, unix.ETHTOOL_SGRO), 1), 0)
			return err
		})
	}))
	p := mixedPair(t, hosts, KindPacket, KindUDP)
	packets := p.a.packetsTo(t, addrB4, repeat(1024, 40)...)
	p.a.send(t, packets)
	var ids []int
	runs := 0
	p.b.until(t, "packets", func() bool {
		batch := p.b.socket().ReceiveRuns()
		ids, runs = append(ids, idsOf(Split(nil, batch))...), runs+len(batch)
		return len(ids) >= len(packets)
	})
	if !slices.Equal(ids, idsOf(packets)) || runs == len(packets) || framesSent(t, hosts.A) < uint64(len(packets)) {
		t.Errorf("%d frames gave %d runs with the IDs %v", framesSent(t, hosts.A), runs, ids)
	}
}

func TestUDPSolvesForEachID(t *testing.T) {
	h := roce.Header{Src: addrA4, Dst: addrB4, IPFlags: roce.DontFragment}
	const damaged = -1
	for _, c := range []struct {
		ids  []int
		runs int
	}{
		{[]int{7}, 1}, {[]int{65534, 65535, 0, 1}, 1}, {[]int{9, 9, 9}, 3}, {[]int{0, 1, 2, 0, 1, 500}, 3},
		{[]int{damaged, 4, 5}, 2}, {[]int{3, 4, damaged, 6, 7}, 3},
	} {
		var data []byte
		for _, id := range c.ids {
			own := h
			own.ID = uint16(id)
			if data = (&roce.Packet{Opcode: roce.SendMiddle, Payload: make([]byte, 64)}).Append(data, &own); id == damaged {
				data[len(data)-9] ^= 1
			}
		}
		runs := appendSolved(nil, Packet{Header: h, Data: slices.Clone(data), Segment: len(data) / len(c.ids)})
		var ids []int
		for i, p := range Split(nil, runs) {
			if ids = append(ids, int(p.Header.ID)); !roce.Verify(&p.Header, p.Data) {
				ids[i] = damaged
			}
			if !bytes.Equal(p.Data, data[i*len(p.Data):][:len(p.Data)]) {
				t.Errorf("IDs %v: packet %d has changed", c.ids, i)
			}
		}
		if !slices.Equal(ids, c.ids) || len(runs) != c.runs {
			t.Errorf("got IDs %v in %d runs, want %v in %d", ids, len(runs), c.ids, c.runs)
		}
	}
}

// Fault rules damage packets on purpose, and a program may send anything.
func TestUDPLeavesBadPacketsBad(t *testing.T) {
	p := mixedPair(t, netnstest.Pair(t, 0), KindUDP, KindUDP)
	for _, dst := range []netip.Addr{addrB4, addrB6} {
		packets := p.a.packetsTo(t, dst, 64, 64, 64, 64, 64)
		packets[1].Data[20] ^= 1
		packets[3].Data, packets[4].Data = packets[3].Data[:15], nil
		p.a.send(t, packets)
		for i, got := range p.b.receive(t, len(packets)) {
			if good := roce.Verify(&got.Header, got.Data); good != (i == 0 || i == 2) || len(got.Data) != len(packets[i].Data) {
				t.Errorf("packet %d to %v has %d bytes, and a good ICRC: %v", i, dst, len(got.Data), good)
			}
		}
	}
}

func nft(t *testing.T, h *netns.Host, script string) {
	t.Helper()
	var out strings.Builder
	cmd := exec.Command(netnstest.Tool(t, "nft"), script)
	if cmd.Stderr = &out; h.Run(cmd) != nil {
		t.Fatalf("nft %s: %s", script, &out)
	}
}

// A user namespace may not have rules that change the ID or DF. The interop tests have those.
func TestUDPNoticesWhatSpoilsTheICRC(t *testing.T) {
	for _, c := range []struct {
		chain, rule string
		dst         netip.Addr
		says        string
	}{
		{"nat hook postrouting", "snat ip to 192.0.2.77", addrB4, "NAT changes the source address to 192.0.2.77"},
		{"nat hook postrouting", "snat ip6 to 2001:db8::77", addrB6, "NAT changes the source address to 2001:db8::77"},
		{"nat hook postrouting", "snat ip to 192.0.2.1:999", addrB4, "NAT changes the source port"},
		{"nat hook output", "dnat ip to 192.0.2.22", addrB4, "NAT changes the destination to 192.0.2.22"},
		{"nat hook postrouting", "snat ip to 192.0.2.1", addrB4, ""},
	} {
		t.Run(c.rule, func(t *testing.T) {
			hosts := netnstest.Pair(t, 0)
			var log bytes.Buffer
			a := openKind(t, hosts.A.Namespace, "eth0", Config{Kind: KindUDP, Logger: slog.New(slog.NewTextHandler(&log, nil))})
			runIP(t, hosts.A, "neigh add 192.0.2.22 dev eth0 lladdr "+roce.MAC(hosts.B.MAC).String())
			packets := a.packetsTo(t, c.dst, 64, 64)
			nft(t, hosts.A, fmt.Sprintf("table inet test { chain c { type %s priority 0; udp dport 4791 %s; }; }", c.chain, c.rule))
			n, err := a.Send(packets)
			if c.says == "" {
				check(t, err)
				return
			}
			if wantError(t, err, ErrAltered, c.says, "exempt UDP port 4791"); n != 0 || !strings.Contains(log.String(), c.says) {
				t.Errorf("Send took %d packets, and the log has %q", n, &log)
			}
		})
	}
}

const sourceNAT = "table ip test { chain c { type nat hook postrouting priority 0; snat to 192.0.2.77; }; }"

func TestUDPNoticesARuleThatComesAndGoes(t *testing.T) {
	t.Parallel() // it mostly waits
	hosts := netnstest.Pair(t, 0)
	p := mixedPair(t, hosts, KindUDP, KindUDP)
	packets := p.a.packetsTo(t, addrB4, 64)
	await := func(want error) {
		for deadline := time.Now().Add(patience); ; time.Sleep(20 * time.Millisecond) {
			if _, err := p.a.Send(packets); errors.Is(err, want) {
				return
			} else if time.Now().After(deadline) {
				t.Fatalf("Send fails with %v, want %v", err, want)
			}
		}
	}
	await(nil)
	nft(t, hosts.A, sourceNAT)
	await(ErrAltered)
	nft(t, hosts.A, "flush ruleset")
	await(nil)
}

// A socket that leaves DF to the route gets other IDs, and so stands for a kernel that numbers differently.
func TestUDPOnAKernelThatNumbersOtherwise(t *testing.T) {
	needSuperFrames(t)
	hosts := netnstest.Pair(t, 0)
	p := mixedPair(t, hosts, KindUDP, KindPacket)
	u := p.a.socket().sys.udp
	for _, mode := range []int{unix.IP_PMTUDISC_WANT, unix.IP_PMTUDISC_DONT} {
		check(t, hosts.A.Do(func() error {
			return withSocket(unix.AF_INET, unix.SOCK_DGRAM, func(fd int) error {
				err := unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, mode)
				u.numbering = testNumbering(descriptor(fd))
				return err
			})
		}))
		_, err := p.a.Resolve(t.Context(), netip.Addr{}, addrB4)
		wantError(t, err, ErrAltered, "IPv4 ID 0", "use IPv6")
		_, err = p.a.Send(makePackets(roce.Header{Src: addrA4, Dst: addrB4}, 0, 64))
		wantError(t, err, ErrAltered)
		p.carry(t, addrB6, 64) // and nothing before it
	}
	u.numbering.singles = true
	u.flows.forget()
	if ids := idsOf(p.carry(t, addrB4, 64, 64, 64)); !slices.Equal(ids, []int{0, 0, 0}) {
		t.Errorf("the IDs are %v, so the packets shared a frame", ids)
	}
}

func TestUDPWithoutLoopbackOrPrivilege(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	check(t, hosts.A.SetUp("lo", false))
	p := pair{b: openKind(t, hosts.B.Namespace, "eth0", Config{Kind: KindUDP})}
	var log bytes.Buffer
	withCapabilities(t, hosts.A, 0, func() {
		s, err := Open("eth0", Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
		check(t, err)
		p.a = newEnd(t, s)
		p.carry(t, addrB4, 64, 64)
		p.carry(t, addrB6, 64, 64)
	})
	if p.a.socket().Kind() != KindUDP || strings.Count(log.String(), "\n") != 1 || !strings.Contains(log.String(), "UDP link, since this process has no CAP_NET_RAW") {
		t.Errorf("the link is of kind %v, and logged %q", p.a.socket().Kind(), &log)
	}
}

func TestUDPSaysWhenItCannotSeeWhatLeaves(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	if hosts.A.Sysctl("core/tstamp_allow_data", "0") != nil {
		netnstest.Skip(t, "the kernel has no net.core.tstamp_allow_data for each namespace")
	}
	var log bytes.Buffer
	p := pair{
		a: openKind(t, hosts.A.Namespace, "eth0", Config{Kind: KindUDP, Logger: slog.New(slog.NewTextHandler(&log, nil))}),
		b: openKind(t, hosts.B.Namespace, "eth0", Config{Kind: KindUDP}),
	}
	p.carry(t, addrB4, 64, 64)
	if p.carry(t, addrB6, 64, 64); strings.Count(log.String(), "would spoil their ICRCs unnoticed") != 1 {
		t.Errorf("the log has %q", &log)
	}
}

func TestUDPPortIsTaken(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	takePort(t, hosts.A)
	descriptors := func() int {
		all, err := os.ReadDir("/proc/self/fd")
		check(t, err)
		return len(all)
	}
	before := descriptors()
	_, err := Open("eth0", Config{Namespace: hosts.A.Path(), Kind: KindUDP})
	wantError(t, err, unix.EADDRINUSE, "UDP port 4791", "the packet link")

	b := openKind(t, hosts.B.Namespace, "eth0", Config{Kind: KindUDP})
	b.send(t, b.packetsTo(t, addrA4, 64))
	for _, kind := range []Kind{KindUDP, KindPacket} {
		_, err = Open("eth0", Config{Namespace: hosts.B.Path(), Kind: kind})
		wantError(t, err, ErrInUse, "pid")
	}
	if check(t, b.Close()); descriptors() != before {
		t.Errorf("%d descriptors before, %d after", before, descriptors())
	}
}

func TestUDPPathMTU(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	p := mixedPair(t, hosts, KindUDP, KindUDP)
	runIP(t, hosts.A, "route add 192.0.2.2 dev eth0 mtu 1300; route add 2001:db8::2 dev eth0 mtu 1300")
	for _, dst := range []netip.Addr{addrB4, addrB6} {
		packets := p.a.packetsTo(t, dst, 64, 1400, 1400, 1400)
		packets[0].Alone = true
		n, err := p.a.Send(packets)
		if wantError(t, err, ErrTooBig, "the route to "+dst.String()+" has an MTU of 1300"); n != 1 {
			t.Errorf("Send took %d packets", n)
		}
		p.b.expect(t, packets[:1])
	}
}

func TestUDPCountsWhatTheHostLoses(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	p := mixedPair(t, hosts, KindUDP, KindUDP)
	packets, packets6 := p.a.packetsTo(t, addrB4, 64, 64, 64), p.a.packetsTo(t, addrB6, 64, 64)
	remove := firewall(t, hosts.A, "inet", "output", "udp dport 4791 drop")
	p.a.send(t, packets)
	remove()
	runIP(t, hosts.A, "route del 2001:db8::/64 dev eth0")
	if p.a.send(t, packets6); p.a.drops(t) != (Drops{Filtered: 3, NoRoute: 2}) {
		t.Errorf("counted %+v", p.a.drops(t))
	}

	// Unlike the packet link, this one keeps RC behind the firewall.
	remove = firewall(t, hosts.B, "inet", "input", "udp dport 4791 drop")
	p.a.send(t, packets)
	remove()
	p.carry(t, addrB4, 8)

	const frames = 400
	packets = p.a.packetsTo(t, addrB4, repeat(1024, 62)...)
	for range frames {
		p.a.send(t, packets)
	}
	if p.b.drops(t).ReceiveFull == 0 {
		t.Error("a full buffer is not counted")
	}

	attrs := netlink.QdiscAttrs{LinkIndex: p.a.iface.Index, Parent: netlink.HANDLE_ROOT}
	if err := hosts.A.Netlink().QdiscAdd(&netlink.Tbf{QdiscAttrs: attrs, Rate: 1000, Limit: 8 << 10, Buffer: 1 << 26}); err != nil {
		netnstest.Skip(t, "the kernel has no tbf qdisc: "+err.Error())
	}
	for range 10 { // It reports no loss as long as some packet of a frame fits.
		p.a.send(t, packets)
	}
	if p.a.drops(t).SendFull == 0 {
		t.Error("a full qdisc is not counted")
	}
}

// One socket sends to every peer, and must not let one that is gone cost another a packet or room.
func TestUDPPeersThatAreGoneHarmNoOther(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	p := mixedPair(t, hosts, KindUDP, KindUDP)
	check(t, errors.Join(hosts.B.AddAddr("eth0", prefix("192.0.2.3/24")), hosts.B.Sysctl("ipv4/icmp_ratemask", "0")))
	firewall(t, hosts.B, "ip", "input", "ip daddr 192.0.2.3 reject")
	refused := p.a.packetsTo(t, addr("192.0.2.3"), 64)
	for range 20 {
		p.a.send(t, refused)
		p.carry(t, addrB4, 64, 64)
	}

	silent := makePackets(roce.Header{Src: addrA4, Dst: addr("192.0.2.99"), HopLimit: 64}, p.a.iface.Index, repeat(1024, 100)...)
	for range 5 {
		p.a.send(t, silent)
	}
	if queued := p.a.socket().sys.tx.backlog.Queued(); queued != 0 || p.a.drops(t) != (Drops{}) {
		t.Errorf("%d bytes hold the sender back, and it counted %+v", queued, p.a.drops(t))
	}
}

func TestUDPSenderNeedsARouteBack(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	p := mixedPair(t, hosts, KindUDP, KindUDP)
	p.judge(t, p.a.datagramsTo(t, addrB4, roce.GSIQPN, 2), VerdictAdmitted)
	runIP(t, hosts.B, "route add blackhole 192.0.2.1")
	p.judge(t, p.a.datagramsTo(t, addrB4, roce.GSIQPN, 2), VerdictNoRouteBack)
}

func TestUDPBetweenTwoInterfacesOfOneHost(t *testing.T) {
	ns := netnstest.Namespace(t, "a")
	addVethLoop(t, ns)
	check(t, errors.Join(ns.AddAddr("v0", prefixesA[1]), ns.AddAddr("v1", prefixesB[1]), ns.WaitRunning("v0"), ns.WaitRunning("v1")))
	v0, v1 := openKind(t, ns, "v0", Config{Kind: KindUDP}), openKind(t, ns, "v1", Config{Kind: KindUDP})
	expectOnce(t, v1, v0, addr("198.51.100.1"))
	expectOnce(t, v0, v1, addr("198.51.100.2"))
	expectOnce(t, v0, v1, addrB6)
}

func TestUDPOnUppers(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	p := mixedPair(t, hosts, KindUDP, KindUDP)
	group := addr("239.1.2.3")
	check(t, errors.Join(p.b.socket().Join(group, 0), hosts.B.Flush("eth0"), hosts.B.AddBridge("br0", "eth0"), hosts.B.SetMAC("br0", macB)))
	b := p.b.as(raise(t, hosts.B.Namespace, "br0", "192.0.2.2/24", "2001:db8::2/64"))
	check(t, b.Sync(t.Context()))
	for _, dst := range []netip.Addr{addrB4, addrB6, gidtable.DefaultGID(macB)} {
		expectOnce(t, p.a, b, dst)
	}
	expectOnce(t, b, p.a, addrA4)
	p.judge(t, p.a.datagramsTo(t, group, roce.MulticastQPN, 2), VerdictAdmitted)

	check(t, errors.Join(hosts.B.Remove("br0"), hosts.B.Restore(), p.b.Sync(t.Context()), hosts.A.Flush("eth0"), hosts.A.Restore()))
	expectOnce(t, p.a, p.b, addrB4)
	if ports := len(p.b.socket().sys.udp.rx.ports); ports != 1 {
		t.Errorf("the link holds %d ports", ports)
	}
}

// addTun gives a host the interface tun0, and returns its other end.
func addTun(t *testing.T, h *netns.Host) *os.File {
	tun := &netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: "tun0"}, Mode: netlink.TUNTAP_MODE_TUN, Flags: netlink.TUNTAP_NO_PI, Queues: 1}
	netnstest.Must(t, h.Do(func() error { return netlink.LinkAdd(tun) }))
	t.Cleanup(func() { tun.Fds[0].Close() })
	check(t, h.Remove("eth0"))
	return tun.Fds[0]
}

func TestUDPOverTun(t *testing.T) {
	hosts := [2]*netns.Host{netnstest.Pair(t, 0).A, netnstest.Pair(t, 0).B}
	files := [2]*os.File{addTun(t, hosts[0]), addTun(t, hosts[1])}
	var ends [2]end
	for i, h := range hosts {
		raise(t, h.Namespace, "tun0", h.IPv4.String(), h.IPv6.String())
		_, err := Open("tun0", Config{Namespace: h.Path(), Kind: KindPacket})
		wantError(t, err, ErrNotEthernet, "take the UDP link")
		ends[i] = openKind(t, h.Namespace, "tun0", Config{})
		go func() { // until the file is closed
			for packet := make([]byte, 1500); ; {
				n, err := files[i].Read(packet)
				if err != nil {
					return
				}
				var h roce.Header
				if data, err := h.ParseIP(packet[:n]); err == nil && h.Src != addr("192.0.2.77") && !roce.Verify(&h, data) {
					t.Errorf("a packet with the header %+v has a wrong ICRC", h)
				}
				_, _ = files[1-i].Write(packet[:n])
			}
		}()
	}
	if name, err := InterfaceFor(addrB4, Config{Namespace: hosts[0].Path()}); name != "tun0" || ends[0].iface.MAC == ends[1].iface.MAC {
		t.Errorf("InterfaceFor = %q, %v, and the MACs are %v and %v", name, err, ends[0].iface.MAC, ends[1].iface.MAC)
	}
	expectOnce(t, ends[0], ends[1], addrB4)
	expectOnce(t, ends[1], ends[0], addrA6)

	nft(t, hosts[0], sourceNAT)
	ends[0].socket().sys.udp.flows.forget()
	_, err := ends[0].Send(ends[0].packetsTo(t, addrB4, 64))
	wantError(t, err, ErrAltered)
}
