package link

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/spin"
	"github.com/gorxe/gorxe/roce"
)

// smallBuffer is Debian's net.core.rmem_max, which makes a link use its ring.
const smallBuffer = 212992

func TestMain(m *testing.M) {
	netnstest.Main()
	goleak.VerifyTestMain(m)
}

// vethHost controls the first host of a veth pair.
type vethHost struct {
	t testing.TB
	*netns.Pair
}

func (h vethHost) set(host *netns.Host, up bool) {
	check(h.t, host.SetUp(host.Link, up))
	if up {
		check(h.t, h.A.WaitRunning(h.A.Link))
		check(h.t, h.B.WaitRunning(h.B.Link))
	}
}

func (h vethHost) SetUp(up bool)                { h.set(h.A, up) }
func (h vethHost) SetCarrier(carrier bool)      { h.set(h.B, carrier) }
func (h vethHost) SetMTU(mtu int)               { check(h.t, h.A.SetMTU(h.A.Link, mtu)) }
func (h vethHost) AddAddr(addr netip.Prefix)    { check(h.t, h.A.AddAddr(h.A.Link, addr)) }
func (h vethHost) RemoveAddr(addr netip.Prefix) { check(h.t, h.A.RemoveAddr(h.A.Link, addr)) }
func (h vethHost) Remove()                      { check(h.t, h.A.Remove(h.A.Link)) }

func openEnd(t testing.TB, ns *netns.Namespace, name string, super SuperFrames, buffer int) end {
	t.Helper()
	s, err := openSized(name, Config{Namespace: ns.Path(), SuperFrames: super}, buffer)
	check(t, err)
	return newEnd(t, s)
}

func socketPair(t testing.TB, hosts *netns.Pair, super SuperFrames, buffer int) pair {
	return pair{
		openEnd(t, hosts.A.Namespace, hosts.A.Link, super, buffer),
		openEnd(t, hosts.B.Namespace, hosts.B.Link, super, buffer),
		vethHost{t, hosts},
	}
}

func (e end) socket() *Socket { return e.Link.(*Socket) }

// forEachReceiver runs a test with the usual buffer, and with one so small that there is a ring.
func forEachReceiver(t *testing.T, test func(t *testing.T, buffer int)) {
	t.Run("buffer", func(t *testing.T) { test(t, receiveBuffer) })
	t.Run("ring", func(t *testing.T) { test(t, smallBuffer) })
}

func TestSocketContract(t *testing.T) {
	forEachReceiver(t, func(t *testing.T, buffer int) {
		testContract(t, func(t testing.TB) pair { return socketPair(t, netnstest.Pair(t, 0), SuperFramesAuto, buffer) })
	})
}

func needSuperFrames(t *testing.T) {
	if !kernelAtLeast(6, 2) {
		netnstest.Skip(t, "super-frames need Linux 6.2")
	}
}

func framesSent(t *testing.T, h *netns.Host) uint64 {
	l, err := h.Netlink().LinkByName(h.Link)
	check(t, err)
	return l.Attrs().Statistics.TxPackets
}

func TestSuperFramesOnAndOff(t *testing.T) {
	needSuperFrames(t)
	for super, packed := range map[SuperFrames]bool{SuperFramesAuto: true, SuperFramesOn: true, SuperFramesOff: false} {
		hosts := netnstest.Pair(t, 9000)
		p := socketPair(t, hosts, super, receiveBuffer)
		for _, dst := range []netip.Addr{addrB4, addrB6} {
			packets := p.a.packetsTo(t, dst, repeat(4096, 60)...)
			before := framesSent(t, hosts.A)
			p.a.send(t, packets)
			p.b.expect(t, packets)
			if frames := framesSent(t, hosts.A) - before; frames < 30 != packed || p.a.socket().SuperFrames() != packed {
				t.Errorf("super-frames %v: 60 packets to %v took %d frames", super, dst, frames)
			}
		}
	}
}

// udpSum returns the one's complement sum that is 0xffff for a good checksum.
func udpSum(p Packet) uint32 {
	frame := append(p.Header.AppendFrame(nil, len(p.Data)), p.Data...)
	covered := frame[len(frame)-len(p.Data)-udpLen-p.Header.Dst.BitLen()/4:]
	sum := uint32(protocolUDP + udpLen + len(p.Data))
	for word := range slices.Chunk(covered, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return sum
}

// stopOffloading makes the kernel segment and checksum what leaves the host.
func stopOffloading(t *testing.T, h *netns.Host) {
	check(t, h.Do(func() error {
		return withSocket(unix.AF_INET, unix.SOCK_DGRAM, func(fd int) error {
			const feature = "tx-checksum-ip-generic"
			before, _ := featureActive(fd, h.Link, feature)
			_, err := ethtool(fd, h.Link, binary.NativeEndian.AppendUint32(nil, unix.ETHTOOL_STXCSUM), 4)
			if after, _ := featureActive(fd, h.Link, feature); !before || after {
				t.Errorf("%s read as %v and then %v", feature, before, after)
			}
			return err
		})
	}))
}

func TestKernelSegmentationKeepsChecksums(t *testing.T) {
	needSuperFrames(t)
	hosts := netnstest.Pair(t, 0)
	stopOffloading(t, hosts.A)
	p := socketPair(t, hosts, SuperFramesOn, receiveBuffer)
	for _, dst := range []netip.Addr{addrB4, addrB6} {
		packets := p.a.packetsTo(t, dst, append(repeat(1024, 100), 20)...)
		p.a.send(t, packets)
		for i, got := range p.b.expect(t, packets) {
			if got.HasAltID || udpSum(got) != 0xffff {
				t.Fatalf("packet %d to %v: merged %v, UDP checksum %#x", i, dst, got.HasAltID, got.Header.Checksum)
			}
		}
	}
}

func TestSingleFrameHasAChecksumOnlyIfAsked(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	stopOffloading(t, hosts.A)
	p := socketPair(t, hosts, SuperFramesOn, receiveBuffer)
	for _, dst := range []netip.Addr{addrB4, addrB6} {
		packets := p.a.packetsTo(t, dst, 100, 200, 300)
		packets[1].Checksummed, packets[2].Checksummed, packets[2].Alone = true, true, true
		p.a.send(t, packets)
		got := p.b.expect(t, packets)
		if got[0].Header.Checksum != 0 || udpSum(got[1]) != 0xffff || got[2].Header.Checksum != 0 {
			t.Errorf("to %v the checksums are %#x, %#x and %#x; want a right one in the middle only",
				dst, got[0].Header.Checksum, got[1].Header.Checksum, got[2].Header.Checksum)
		}
	}
}

func TestUnreliableServicesShareFramesOnlyWhereTheKernelCutsThem(t *testing.T) {
	needSuperFrames(t)
	ethtool := netnstest.Tool(t, "ethtool")
	for name, service := range map[string]roce.Service{"UC": roce.ServiceUC, "UD": roce.ServiceUD} {
		t.Run(name, func(t *testing.T) {
			t.Parallel() // it mostly waits for the link to look again
			hosts := netnstest.Pair(t, 0)
			p := socketPair(t, hosts, SuperFramesAuto, receiveBuffer)
			packets := p.a.packetsTo(t, addrB4, repeat(1024, 8)...)
			for i := range packets {
				packets[i].Data[0] = byte(roce.SendOnly.In(service))
				roce.Seal(&packets[i].Header, packets[i].Data)
			}
			packed := func() bool { // the kernel gives what it cuts a checksum
				before := framesSent(t, hosts.A)
				p.a.send(t, packets)
				got := p.b.receive(t, len(packets))
				wantVerdict(t, got, VerdictAdmitted)
				return framesSent(t, hosts.A)-before < uint64(len(packets)) || got[1].Header.Checksum != 0
			}
			for _, offload := range []string{"on", "off", "on"} {
				cmd := exec.Command(ethtool, "-K", hosts.A.Link, "tx-udp-segmentation", offload, "tx", offload)
				check(t, cmp.Or(hosts.A.Start(cmd), cmd.Wait()))
				for same, deadline := 0, time.Now().Add(patience); same < 20; time.Sleep(time.Millisecond) {
					if same++; packed() != (offload == "off") {
						same = 0
					}
					if time.Now().After(deadline) {
						t.Fatalf("with tx-udp-segmentation %s, super-frames: %t", offload, packed())
					}
				}
			}
		})
	}
}

func TestRefusedSuperFrameFallsBack(t *testing.T) {
	p := socketPair(t, netnstest.Pair(t, 0), SuperFramesOn, receiveBuffer)
	s, packets := p.a.socket(), p.a.packetsTo(t, addrB4, 8, 1024, 1024, 1024)
	w := s.borrowSender()
	w.run, w.via = packets, s.view.Load().base()
	frames, _ := w.build(packets, 0, sendFrames)
	w.headers[1][1] = 0x7f // a kind of segmentation that this kernel knows as little as Linux 6.1 knows UDP's
	check(t, s.sys.tx.raw.Control(func(fd uintptr) {
		w.flush(fd, frames)
		w.transmitRun(fd)
	}))
	if p.b.expect(t, packets); s.SuperFrames() || w.taken != len(packets) || w.err != nil {
		t.Errorf("super-frames %v, %d packets taken, error %v", s.SuperFrames(), w.taken, w.err)
	}
}

func TestRingHoldsWhatTheBufferCannot(t *testing.T) {
	p := socketPair(t, netnstest.Pair(t, 9000), SuperFramesOff, smallBuffer)
	packets := p.a.packetsTo(t, addrB4, repeat(4096, 1000)...)
	for range 3 { // so that the ring wraps
		p.a.send(t, packets)
		p.b.expect(t, packets)
	}
}

func TestOverflowIsCounted(t *testing.T) {
	needSuperFrames(t)
	const frames, perFrame = 400, 62
	forEachReceiver(t, func(t *testing.T, buffer int) {
		p := socketPair(t, netnstest.Pair(t, 0), SuperFramesOn, buffer)
		packets := p.a.packetsTo(t, addrB4, repeat(1024, perFrame)...)
		for range frames {
			p.a.send(t, packets)
		}
		kept := 0
		for deadline := time.Now().Add(patience); kept/perFrame+int(p.b.drops(t).ReceiveFull) != frames; {
			if kept += len(p.b.Receive()); time.Now().After(deadline) {
				t.Fatalf("%d frames kept of %d, and %+v", kept/perFrame, frames, p.b.drops(t))
			}
		}
		if kept == 0 || kept == frames*perFrame {
			t.Errorf("kept %d packets of %d", kept, frames*perFrame)
		}
		p.a.send(t, packets)
		p.b.expect(t, packets)
	})
}

func TestFullSendQueueIsLoss(t *testing.T) {
	for name, limit := range map[string]uint32{"qdisc": 8 << 10, "socket": 64 << 20} {
		t.Run(name, func(t *testing.T) {
			hosts := netnstest.Pair(t, 0)
			p := socketPair(t, hosts, SuperFramesOff, receiveBuffer)
			packets := p.a.packetsTo(t, addrB4, repeat(1024, 8000)...)
			attrs := netlink.QdiscAttrs{LinkIndex: p.a.iface.Index, Parent: netlink.HANDLE_ROOT}
			if err := hosts.A.Netlink().QdiscAdd(&netlink.Tbf{QdiscAttrs: attrs, Rate: 1000, Limit: limit, Buffer: 1 << 26}); err != nil {
				netnstest.Skip(t, "the kernel has no tbf qdisc: "+err.Error())
			}
			if p.a.send(t, packets); p.a.drops(t).SendFull == 0 {
				t.Error("no loss was counted")
			}
		})
	}
}

// A full queue may run empty between its refusal of a frame and the link's look at it.
func TestFrameThatAnEmptyQueueRefusesIsTriedOnceMore(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	p := socketPair(t, hosts, SuperFramesOff, receiveBuffer)
	const rate, burst = 1e6, 512 // it refuses every longer frame
	attrs := netlink.QdiscAttrs{LinkIndex: p.a.iface.Index, Parent: netlink.HANDLE_ROOT}
	if err := hosts.A.Netlink().QdiscAdd(&netlink.Tbf{QdiscAttrs: attrs, Rate: rate, Limit: 1 << 20, Buffer: netlink.Xmittime(rate, burst)}); err != nil {
		netnstest.Skip(t, "the kernel has no tbf qdisc: "+err.Error())
	}
	p.a.send(t, p.a.packetsTo(t, addrB4, repeat(2*burst, 3)...))
	qdiscs, err := hosts.A.Netlink().QdiscList(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: p.a.iface.Index}})
	netnstest.Must(t, err)
	if tries, lost := qdiscs[0].Attrs().Statistics.Queue.Drops, p.a.drops(t).SendFull; tries != 4 || lost != 3 {
		t.Errorf("%d packets were lost in %d tries, want 3 in 4", lost, tries)
	}
}

// This needs no VLAN interface, which the kernel may lack. The interop tests have real ones.
func TestTaggedFrames(t *testing.T) {
	forEachReceiver(t, func(t *testing.T, buffer int) {
		p := socketPair(t, netnstest.Pair(t, 0), SuperFramesOn, buffer)
		tagged, priority := p.a.packetsTo(t, addrB4, repeat(1400, 10)...), p.a.packetsTo(t, addrB4, 8)
		for i := range tagged {
			tagged[i].Header.VLAN = 5<<13 | 7
		}
		priority[0].Header.VLAN = 5 << 13
		p.a.send(t, slices.Concat(tagged, priority))
		if p.b.expect(t, priority); p.b.drops(t).Foreign != 10 {
			t.Errorf("frames for an unknown VLAN left %+v", p.b.drops(t))
		}
	})
}

func TestMacvlanUpper(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	p := socketPair(t, hosts, SuperFramesAuto, receiveBuffer)
	netnstest.Must(t, hosts.B.AddMacvlan("mv0", hosts.B.Link))
	check(t, hosts.B.Sysctl("ipv4/conf/all/arp_ignore", "1"))
	check(t, hosts.B.AddAddr("mv0", prefix("198.51.100.2/24")))
	check(t, hosts.B.SetUp("mv0", true))
	check(t, hosts.B.WaitRunning("mv0"))
	check(t, p.b.Sync(t.Context()))
	p.hostA.AddAddr(prefix("198.51.100.1/24"))
	upper, err := hosts.B.Interface("mv0")
	check(t, err)

	packets := p.a.packetsTo(t, addr("198.51.100.2"), 64, 64)
	p.a.send(t, packets)
	if got, back := p.b.expect(t, packets)[0], p.b.resolve(t, addr("198.51.100.1")); got.Interface != upper.Index || back.Interface != upper.Index {
		t.Errorf("in by %d and out by %d, want %d", got.Interface, back.Interface, upper.Index)
	}
	wantError(t, listenRoCE(hosts.B.Namespace, "mv0"), unix.EADDRINUSE)
	_, err = Open("mv0", Config{Namespace: hosts.B.Path()})
	wantError(t, err, ErrInUse, "through eth0")
	if name, err := InterfaceFor(addr("198.51.100.1"), Config{Namespace: hosts.B.Path()}); name != "eth0" {
		t.Errorf("InterfaceFor gives %q, %v", name, err)
	}
}

// listenRoCE tries to take the RoCE port on an interface.
func listenRoCE(ns *netns.Namespace, name string) error {
	return ns.Do(func() error {
		return withSocket(unix.AF_INET, unix.SOCK_DGRAM, func(fd int) error {
			if err := unix.BindToDevice(fd, name); err != nil {
				return err
			}
			return unix.Bind(fd, &unix.SockaddrInet4{Port: roce.Port})
		})
	})
}

// The sender is an ordinary socket, which learns of "port unreachable" on its next write.
func TestHostStackStaysQuiet(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	b := openEnd(t, hosts.B.Namespace, hosts.B.Link, SuperFramesAuto, receiveBuffer)
	dial := func(dst netip.Addr, port uint16) (conn net.Conn) {
		check(t, hosts.A.Do(func() (err error) {
			conn, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(dst, port)))
			return err
		}))
		t.Cleanup(func() { conn.Close() })
		return conn
	}
	for _, dst := range []netip.Addr{addrB4, addrB6} {
		other, conn := dial(dst, roce.Port+1), dial(dst, roce.Port)
		other.Write([]byte("not RoCE"))
		for i := range 3 {
			text := fmt.Sprint("datagram ", i)
			_, err := conn.Write([]byte(text))
			check(t, err)
			if got := b.receive(t, 1); len(got) != 1 || string(got[0].Data) != text {
				t.Fatalf("received %+v", got)
			}
		}
		other.SetReadDeadline(time.Now().Add(patience))
		_, err := other.Read(make([]byte, 1))
		wantError(t, err, unix.ECONNREFUSED)
	}
}

func TestJoinReachesTheKernel(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	a := openEnd(t, hosts.A.Namespace, hosts.A.Link, SuperFramesAuto, receiveBuffer)
	for _, group := range []netip.Addr{addr("239.1.2.3"), addr("ff0e::123")} {
		if inFilter(t, hosts.A, group) {
			t.Errorf("%v is joined from the start", group)
		}
		if check(t, a.socket().Join(group, 0)); !inFilter(t, hosts.A, group) {
			t.Errorf("%v is not joined", group)
		}
		if check(t, a.socket().Leave(group, a.iface.Index)); inFilter(t, hosts.A, group) {
			t.Errorf("%v is still joined", group)
		}
	}
}

// inFilter reports whether the interface's filter lets the group in.
func inFilter(t *testing.T, h *netns.Host, group netip.Addr) bool {
	var table []byte
	check(t, h.Do(func() (err error) {
		table, err = os.ReadFile("/proc/thread-self/net/dev_mcast")
		return err
	}))
	mac := roce.MulticastMAC(group)
	return bytes.Contains(table, fmt.Appendf(nil, "%x", mac[:]))
}

func TestSpinIsBounded(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	s := openEnd(t, hosts.A.Namespace, hosts.A.Link, SuperFramesAuto, receiveBuffer).socket()
	if !s.Spin(0) {
		t.Error("the first try was refused")
	}
	if time.Sleep(2 * spin.Time); s.Spin(1) {
		t.Error("a late try was allowed")
	}
}

// Packets arrive before, during and after a spin that takes none of them, and each must end a Wait.
func TestSpinningLosesNoWakeUp(t *testing.T) {
	t.Parallel() // it mostly waits for mutes to end
	forEachReceiver(t, func(t *testing.T, buffer int) {
		t.Parallel()
		p := socketPair(t, netnstest.Pair(t, 0), SuperFramesAuto, buffer)
		s, packets := p.b.socket(), p.a.packetsTo(t, addrB4, 8)
		arrived := make(chan struct{}, 1)
		go func() {
			for s.Wait() == nil {
				if s.Events(); len(s.Receive()) > 0 {
					arrived <- struct{}{}
				}
			}
		}()
		giveUp := func() { s.Spin(spin.MaxTries) }
		spin := func() { s.Spin(0) }
		send := func() { p.a.send(t, packets) }
		for round := range 200 {
			for i, steps := range [][]func(){{spin, send}, {send, spin}, {spin, send, giveUp}, {spin, giveUp, send}} {
				for _, step := range steps {
					step()
				}
				select {
				case <-arrived:
				case <-time.After(patience):
					t.Fatalf("round %d, order %d: Wait slept through a packet", round, i)
				}
			}
		}
	})
}

func BenchmarkSocket(b *testing.B) {
	for _, c := range []struct {
		size, mtu int
		super     SuperFrames
		buffer    int
	}{
		{1024, 1500, SuperFramesOn, receiveBuffer}, {1024, 1500, SuperFramesOff, receiveBuffer}, {1024, 1500, SuperFramesOn, smallBuffer},
		{4096, 9000, SuperFramesOn, receiveBuffer}, {4096, 9000, SuperFramesOff, receiveBuffer}, {64, 1500, SuperFramesOn, receiveBuffer},
	} {
		b.Run(fmt.Sprintf("size=%d/super=%v/ring=%v", c.size, c.super, c.buffer == smallBuffer), func(b *testing.B) {
			benchmarkLink(b, socketPair(b, netnstest.Pair(b, c.mtu), c.super, c.buffer), c.size, min(124, 256<<10/c.size))
		})
	}
}

// BenchmarkRoundTrip bounces 64 bytes between two goroutines that spin and then wait.
func BenchmarkRoundTrip(b *testing.B) {
	p := socketPair(b, netnstest.Pair(b, 0), SuperFramesAuto, receiveBuffer)
	await := func(s *Socket) bool {
		for try := 0; len(s.Receive()) == 0; try++ {
			if s.Events(); !s.Spin(try) && s.Wait() != nil {
				return false
			}
		}
		return true
	}
	ping, pong := p.a.packetsTo(b, addrB4, 64), p.b.packetsTo(b, addrA4, 64)
	go func() {
		for await(p.b.socket()) {
			p.b.Send(pong)
		}
	}()
	b.ReportAllocs()
	for b.Loop() {
		p.a.send(b, ping)
		await(p.a.socket())
	}
}
