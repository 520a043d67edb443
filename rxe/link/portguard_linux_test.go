package link

import (
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/roce"
)

// datagramsTo returns UD packets of a connection request's size for QP qpn of dst.
func (e end) datagramsTo(t testing.TB, dst netip.Addr, qpn uint32, count int) (packets []Packet) {
	t.Helper()
	for i, p := range e.packetsTo(t, dst, repeat(0, count)...) {
		packets = append(packets, datagram(p.Header, p.Interface, qpn, i))
	}
	return packets
}

// from returns the packets as if each had come from the address that src gives for its position.
func from(packets []Packet, src func(int) netip.Addr) []Packet {
	packets = slices.Clone(packets)
	for i, p := range packets {
		p.Header.Src = src(i)
		packets[i] = datagram(p.Header, p.Interface, roce.GSIQPN, i)
	}
	return packets
}

// judge sends the packets, and expects each to arrive with the verdict.
func (p pair) judge(t *testing.T, packets []Packet, want Verdict) {
	t.Helper()
	p.a.send(t, packets)
	wantVerdict(t, p.b.expect(t, packets), want)
}

// firewall gives a host one rule, until the function that it returns is called.
func firewall(t *testing.T, h *netns.Host, family, hook, rule string) (remove func()) {
	t.Helper()
	nft := func(script string) {
		var out strings.Builder
		cmd := exec.Command(netnstest.Tool(t, "nft"), script)
		if cmd.Stderr = &out; h.Run(cmd) != nil {
			t.Fatalf("nft %s: %s", script, &out)
		}
	}
	nft(fmt.Sprintf("table %s test { chain c { type filter hook %s priority 0; %s; }; }", family, hook, rule))
	return func() { nft("delete table " + family + " test") }
}

// forEachPort runs a test with the port held, with small buffers, and with the port in other hands.
func forEachPort(t *testing.T, test func(t *testing.T, hosts *netns.Pair, p pair)) {
	for name, buffer := range map[string]int{"held": receiveBuffer, "small": smallBuffer, "taken": receiveBuffer} {
		t.Run(name, func(t *testing.T) {
			t.Parallel() // it mostly waits for verdicts
			hosts := netnstest.Pair(t, 0)
			if name == "taken" {
				takePort(t, hosts.B)
			}
			test(t, hosts, socketPair(t, hosts, SuperFramesAuto, buffer))
		})
	}
}

func takePort(t *testing.T, h *netns.Host) {
	check(t, h.Do(func() error {
		port, err := net.ListenUDP("udp", &net.UDPAddr{Port: roce.Port})
		if err == nil {
			t.Cleanup(func() { port.Close() })
		}
		return err
	}))
}

func TestFirewallDecidesOnDatagrams(t *testing.T) {
	forEachPort(t, func(t *testing.T, hosts *netns.Pair, p pair) {
		dsts := []netip.Addr{addrB4, addrB6, gidtable.DefaultGID(p.b.iface.MAC), addr("239.1.2.3"), addr("ff0e::123")}
		var packets []Packet
		for _, dst := range dsts {
			if dst.IsMulticast() {
				check(t, p.b.socket().Join(dst, 0))
			}
			packets = slices.Concat(packets, p.a.datagramsTo(t, dst, roce.GSIQPN, 2), p.a.datagramsTo(t, dst, 17, 2))
		}
		connected := p.a.packetsTo(t, addrB4, repeat(1024, 10)...)
		for _, where := range [][2]string{{"inet", "input"}, {"inet", "prerouting"}, {"netdev", "ingress device eth0"}} {
			p.judge(t, packets, VerdictAdmitted)
			remove := firewall(t, hosts.B, where[0], where[1], "udp dport 4791 drop")
			p.judge(t, packets, VerdictFiltered)
			p.judge(t, connected, VerdictAdmitted)
			remove()
		}
		if gaps := p.b.socket().Unfiltered(); gaps != nil {
			t.Errorf("the firewall is said not to apply %v", gaps)
		}
	})
}

// The twins differ only in what the rule looks at, and the one that it drops comes first.
func TestOnePacketDoesNotStandForAnother(t *testing.T) {
	forEachPort(t, func(t *testing.T, hosts *netns.Pair, p pair) {
		other := addr("192.0.2.12")
		check(t, hosts.B.AddAddr("eth0", netip.PrefixFrom(other, 24)))
		allowed := p.a.datagramsTo(t, addrB4, roce.GSIQPN, 1)
		for rule, change := range map[string]func(*roce.Header){
			"ip saddr 192.0.2.12": func(h *roce.Header) { h.Src = other },
			"ip daddr 192.0.2.12": func(h *roce.Header) { h.Dst = other },
			"udp sport 9":         func(h *roce.Header) { h.SrcPort = 9 },
		} {
			remove := firewall(t, hosts.B, "inet", "input", rule+" drop")
			twin := allowed[0]
			change(&twin.Header)
			p.a.send(t, []Packet{twin, allowed[0]})
			for _, got := range p.b.receive(t, 2) {
				if (got.Verdict == VerdictAdmitted) != (got.Header == allowed[0].Header) {
					t.Errorf("with %s dropped, %+v has verdict %d", rule, got.Header, got.Verdict)
				}
			}
			remove()
		}
	})
}

func TestSenderNeedsARouteBack(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	p := socketPair(t, hosts, SuperFramesAuto, receiveBuffer)
	for _, rpFilter := range []string{"0", "1"} {
		check(t, hosts.B.Sysctl("ipv4/conf/all/rp_filter", rpFilter))
		for _, dst := range []netip.Addr{addrB4, addrB6} {
			packets := p.a.datagramsTo(t, dst, roce.GSIQPN, 1)
			src := packets[0].Header.Src
			for _, kind := range []int{unix.RTN_BLACKHOLE, unix.RTN_UNREACHABLE, unix.RTN_PROHIBIT} {
				route := &netlink.Route{Type: kind, Dst: netlink.NewIPNet(src.AsSlice())}
				p.judge(t, packets, VerdictAdmitted)
				check(t, hosts.B.Netlink().RouteAdd(route))
				p.judge(t, packets, VerdictNoRouteBack)
				check(t, hosts.B.Netlink().RouteDel(route))
			}
		}
		stranger := addr("203.0.113." + rpFilter)
		packets := from(p.a.datagramsTo(t, addrB4, roce.GSIQPN, 1), func(int) netip.Addr { return stranger })
		p.judge(t, packets, VerdictNoRouteBack)
		check(t, hosts.B.AddRoute("eth0", netip.PrefixFrom(stranger, 32), addrA4))
		p.judge(t, packets, VerdictAdmitted)
	}
}

// The stack takes nothing for such an address, and so neither does kernel rxe.
func TestDefaultGIDWithoutItsAddressIsNoWayIn(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	p := socketPair(t, hosts, SuperFramesAuto, receiveBuffer)
	gid := gidtable.DefaultGID(p.b.iface.MAC)
	packets := p.a.datagramsTo(t, gid, roce.GSIQPN, 1)
	p.judge(t, packets, VerdictAdmitted)
	check(t, hosts.B.RemoveAddr("eth0", netip.PrefixFrom(gid, 64)))
	p.judge(t, packets, VerdictFiltered)

	looped := p.b.datagramsTo(t, gid, roce.GSIQPN, 1)
	p.b.send(t, looped)
	wantVerdict(t, p.b.expect(t, looped), VerdictAdmitted)
}

func TestDatagramsFromAnotherInterfaceOfTheHost(t *testing.T) {
	ns := netnstest.Namespace(t, "both")
	addVethLoop(t, ns)
	p := pair{a: openEnd(t, ns, "v1", SuperFramesAuto, receiveBuffer), b: openEnd(t, ns, "v0", SuperFramesAuto, receiveBuffer)}
	packets := p.a.datagramsTo(t, addr("198.51.100.1"), roce.GSIQPN, 1)

	forged := slices.Clone(packets)
	forged[0].Header.SrcMAC = macB
	p.judge(t, forged, VerdictFiltered)
	forged = from(packets, func(int) netip.Addr { return addr("198.51.100.1") })
	forged[0].Header.SrcMAC = p.b.iface.MAC
	p.judge(t, forged, VerdictNoRouteBack)
	if gaps := p.b.socket().Unfiltered(); gaps != nil {
		t.Errorf("the firewall is said not to apply %v", gaps)
	}

	p.judge(t, packets, VerdictAdmitted)
	if gaps := p.b.socket().Unfiltered(); len(gaps) != 1 || !strings.Contains(gaps[0], "another interface of this host") {
		t.Errorf("the firewall is said not to apply %v", gaps)
	}
}

func TestFirewallOnUppers(t *testing.T) {
	for name, stack := range map[string]func(*netns.Host) error{
		"bridge":  func(h *netns.Host) error { return h.AddBridge("up0", h.Link) },
		"macvlan": func(h *netns.Host) error { return h.AddMacvlan("up0", h.Link) },
	} {
		t.Run(name, func(t *testing.T) {
			hosts := netnstest.Pair(t, 0)
			p := socketPair(t, hosts, SuperFramesAuto, receiveBuffer)
			netnstest.Must(t, stack(hosts.B))
			check(t, hosts.B.Sysctl("ipv4/conf/all/arp_ignore", "1"))
			check(t, hosts.B.AddAddr("up0", prefix("198.51.100.2/24")))
			check(t, hosts.B.SetUp("up0", true))
			check(t, hosts.B.WaitRunning("up0"))
			check(t, p.b.Sync(t.Context()))
			p.hostA.AddAddr(prefix("198.51.100.1/24"))
			packets := p.a.datagramsTo(t, addr("198.51.100.2"), roce.GSIQPN, 2)
			p.judge(t, packets, VerdictAdmitted)
			firewall(t, hosts.B, "inet", "input", "iifname up0 drop")
			p.judge(t, packets, VerdictFiltered)
		})
	}
}

// Receive offload merges datagrams that have a UDP checksum, as this sender does.
func TestDatagramsInASuperFrame(t *testing.T) {
	needSuperFrames(t)
	forEachPort(t, testDatagramsInASuperFrame)
}

func testDatagramsInASuperFrame(t *testing.T, hosts *netns.Pair, p pair) {
	var frame []byte
	packets := p.a.datagramsTo(t, addrB4, 17, 5)
	for _, packet := range packets {
		frame = append(frame, packet.Data...)
	}
	judge := func(want Verdict) {
		check(t, hosts.A.Do(func() error {
			return withSocket(unix.AF_INET, unix.SOCK_DGRAM, func(fd int) error {
				check(t, unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_SEGMENT, len(packets[0].Data)))
				return unix.Sendto(fd, frame, 0, &unix.SockaddrInet4{Addr: addrB4.As4(), Port: roce.Port})
			})
		}))
		got := p.b.receive(t, len(packets))
		if wantVerdict(t, got, want); !got[1].HasAltID {
			t.Error("the frame did not arrive whole")
		}
	}
	judge(VerdictAdmitted)
	firewall(t, hosts.B, "inet", "input", "udp dport 4791 drop")
	judge(VerdictFiltered)
}

// unprivilegedPair has a receiver with only CAP_NET_RAW, and the buffers of Debian's net.core.rmem_max.
func unprivilegedPair(t *testing.T) (p pair, strangers func(int) netip.Addr) {
	hosts := netnstest.Pair(t, 0)
	check(t, hosts.B.AddRoute("eth0", prefix("198.18.0.0/15"), addrA4))
	p.a = openEnd(t, hosts.A.Namespace, "eth0", SuperFramesAuto, receiveBuffer)
	withCapabilities(t, hosts.B, 1<<unix.CAP_NET_RAW, func() {
		s, err := openSized("eth0", Config{}, smallBuffer)
		check(t, err)
		p.b = newEnd(t, s)
	})
	return p, func(i int) netip.Addr { return netip.AddrFrom4([4]byte{198, 18, byte(i >> 8), byte(i)}) }
}

// Nothing is read until the whole burst has arrived.
func TestBurstOfRequestsWithoutNetAdmin(t *testing.T) {
	p, strangers := unprivilegedPair(t)
	packets := p.a.datagramsTo(t, addrB4, roce.GSIQPN, 512)
	p.judge(t, from(packets, strangers), VerdictAdmitted)
	p.judge(t, packets, VerdictAdmitted)
}

func TestPortOverflow(t *testing.T) {
	const burst = 4500 // more than the port holds, and fewer than the ring does
	p, strangers := unprivilegedPair(t)
	packets := p.a.datagramsTo(t, addrB4, roce.GSIQPN, burst)
	p.a.send(t, from(packets, strangers))
	verdicts := map[Verdict]int{}
	for _, got := range p.b.receive(t, burst) {
		verdicts[got.Verdict]++
	}
	if verdicts[VerdictPortFull] == 0 || verdicts[VerdictAdmitted] < 512 || len(verdicts) != 2 {
		t.Errorf("the verdicts are %v", verdicts)
	}
}

func TestConnectedTrafficStaysOutOfThePort(t *testing.T) {
	forEachPort(t, func(t *testing.T, _ *netns.Pair, p pair) {
		for _, dst := range []netip.Addr{addrB4, addrB6} {
			packets := p.a.packetsTo(t, dst, append(repeat(1024, 20), 8, 64, 256)...)
			p.a.send(t, packets)
			p.b.expect(t, packets)
		}
		p.b.socket().sys.ports.collect(func(src netip.AddrPort, _ netip.Addr, data []byte) {
			t.Errorf("the port has %d bytes from %v", len(data), src)
		})
	})
}

// Without CAP_NET_RAW an interface whose port is taken cannot be watched either.
func TestStackThatCannotBeAsked(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	takePort(t, hosts.B)
	p := socketPair(t, hosts, SuperFramesAuto, receiveBuffer)
	s := p.b.socket()
	check(t, s.sys.watcher.Close()) // which would try again, with every capability
	withCapabilities(t, hosts.B, 0, func() {
		s.sys.ports.follow(&view{removed: true})
		s.sys.ports.follow(s.view.Load())
	})
	firewall(t, hosts.B, "inet", "input", "udp dport 4791 drop")
	p.judge(t, p.a.datagramsTo(t, addrB4, roce.GSIQPN, 1), VerdictAdmitted)
	if gaps := s.Unfiltered(); len(gaps) != 1 || !strings.Contains(gaps[0], "on eth0") || !strings.Contains(gaps[0], "not permitted") {
		t.Errorf("the firewall is said not to apply %v", gaps)
	}
}

func TestDatagramsAllocateNothing(t *testing.T) {
	p := socketPair(t, netnstest.Pair(t, 0), SuperFramesAuto, receiveBuffer)
	packets := p.a.datagramsTo(t, addrB4, 17, 64)
	// The route is looked up every 100 ms, which may spoil a try.
	var counts []float64
	for range 20 {
		if counts = append(counts, testing.AllocsPerRun(50, func() { exchange(t, p.a, p.b, packets) })); slices.Min(counts) == 0 {
			return
		}
	}
	t.Errorf("%v allocations for each round", counts)
}

func BenchmarkDatagrams(b *testing.B) {
	for _, count := range []int{1, 32} {
		b.Run(fmt.Sprint("batch=", count), func(b *testing.B) {
			p := socketPair(b, netnstest.Pair(b, 0), SuperFramesAuto, receiveBuffer)
			packets := p.a.datagramsTo(b, addrB4, 17, count)
			for b.Loop() {
				p.a.send(b, packets)
				for left := count; left > 0; {
					left -= len(p.b.Receive())
				}
			}
		})
	}
}
