package link

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netdev"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/roce"
)

func TestOpenErrors(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	cfg := Config{Namespace: hosts.A.Path()}
	_, err := Open("eht0", cfg)
	wantError(t, err, ErrNoInterface, `"eht0"`, "one of: eth0")
	_, err = Open("eth0", Config{Namespace: "/run/netns/absent"})
	wantError(t, err, os.ErrNotExist, "absent")
	_, err = Open("eth0", Config{Namespace: os.DevNull})
	wantError(t, err, nil, "namespace file")
	_, err = Open("eth0", Config{Namespace: cfg.Namespace, SuperFrames: 9})
	wantError(t, err, nil, "link.SuperFramesAuto")
	_, err = Open("eth0", Config{Namespace: cfg.Namespace, Kind: 9})
	wantError(t, err, nil, "link.KindAuto")
	withCapabilities(t, hosts.A, 0, func() { _, err = Open("eth0", Config{Kind: KindPacket}) })
	wantError(t, err, os.ErrPermission, "CAP_NET_RAW", "setcap")
	_, err = Open("lo", cfg)
	wantError(t, err, ErrNotEthernet, "lo is not an Ethernet interface", "one of: eth0")
}

// withCapabilities calls f in the host's namespace, on a thread that has only those capabilities.
func withCapabilities(t *testing.T, h *netns.Host, mask uint32, f func()) {
	check(t, h.Do(func() error {
		header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		var all [2]unix.CapUserData
		if err := unix.Capget(&header, &all[0]); err != nil {
			return err
		}
		few := all
		few[0].Effective, few[1].Effective = mask, 0
		if err := unix.Capset(&header, &few[0]); err != nil {
			return err
		}
		defer unix.Capset(&header, &all[0])
		f()
		return nil
	}))
}

func TestOnlyNetRaw(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	b := openEnd(t, hosts.B.Namespace, hosts.B.Link, SuperFramesAuto, receiveBuffer)
	withCapabilities(t, hosts.A, 1<<unix.CAP_NET_RAW, func() {
		s, err := Open(hosts.A.Link, Config{})
		check(t, err)
		a := newEnd(t, s)
		wantError(t, s.sys.tables.useNeighbour(a.iface.Index, addrB4), unix.EPERM)
		for _, dst := range []netip.Addr{addrB4, addrB6} {
			packets := a.packetsTo(t, dst, 64, 64)
			a.send(t, packets)
			b.expect(t, packets)
		}
	})
	wantError(t, listenRoCE(hosts.A.Namespace, hosts.A.Link), unix.EADDRINUSE)
}

func TestOneOwner(t *testing.T) {
	if os.Getenv("LINK_TEST_RIVAL") != "" {
		_, err := Open("eth0", Config{})
		fmt.Println(err)
		return
	}
	hosts := netnstest.Pair(t, 0)
	a := openEnd(t, hosts.A.Namespace, "eth0", SuperFramesAuto, receiveBuffer)
	_, err := Open("eth0", Config{Namespace: hosts.A.Path()})
	wantError(t, err, ErrInUse, "this process", "stop it")

	self, err := os.Executable()
	check(t, err)
	var out strings.Builder
	rival := exec.Command(self, "-test.run=^TestOneOwner$")
	rival.Env, rival.Stdout = append(os.Environ(), "LINK_TEST_RIVAL=1", netnstest.QuickExit()), &out
	check(t, hosts.A.Run(rival))
	if want := fmt.Sprintf("(pid %d, uid 0)", os.Getpid()); !strings.Contains(out.String(), want) {
		t.Errorf("another process was told %q, without %q", out.String(), want)
	}

	check(t, a.Close())
	check(t, listenRoCE(hosts.A.Namespace, "eth0"))
	openEnd(t, hosts.A.Namespace, "eth0", SuperFramesAuto, receiveBuffer)
}

// Between its fork and its exec, a child has a copy of every descriptor.
func TestReopenWhileAChildIsStarting(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	a := openEnd(t, hosts.A.Namespace, "eth0", SuperFramesAuto, receiveBuffer)
	copied, err := unix.Dup(int(a.socket().sys.claim.descriptor))
	check(t, err)
	check(t, a.Close())
	check(t, hosts.A.Do(func() error {
		if who, owned := owner(a.iface.Index); owned {
			t.Errorf("after Close the owner is %s", who)
		}
		return nil
	}))
	time.AfterFunc(10*claimPause, func() { unix.Close(copied) })
	openEnd(t, hosts.A.Namespace, "eth0", SuperFramesAuto, receiveBuffer)
}

func TestTakenPortIsNoObstacle(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	var port net.PacketConn
	check(t, hosts.B.Do(func() (err error) {
		port, err = net.ListenUDP("udp", &net.UDPAddr{Port: roce.Port})
		return err
	}))
	defer port.Close()
	contractDelivery(t, socketPair(t, hosts, SuperFramesAuto, receiveBuffer))
}

func TestKernelRxeIsAnOwner(t *testing.T) {
	sys := fstest.MapFS{
		"class/net/eth0/address":       {Data: []byte("02:00:00:00:00:02\n")},
		"class/net/eth1/address":       {Data: []byte("02:00:00:00:00:02\n")},
		"class/infiniband/rxe7/parent": {Data: []byte("eth0\n")},
	}
	wantError(t, checkKernelRxe(sys, &netlink.LinkAttrs{Name: "eth0", HardwareAddr: macB[:]}), ErrInUse, "rdma link delete rxe7")
	check(t, checkKernelRxe(sys, &netlink.LinkAttrs{Name: "eth1", HardwareAddr: macB[:]}))
	check(t, checkKernelRxe(sys, &netlink.LinkAttrs{Name: "eth0", HardwareAddr: net.HardwareAddr{2, 0, 0, 0, 0, 3}}))

	const gid = "class/infiniband/rxe7/ports/1/gids/0"
	sys[gid] = &fstest.MapFile{Data: []byte("fe80:0000:0000:0000:0000:00ff:fe00:0002\n")}
	wantError(t, checkKernelRxe(sys, &netlink.LinkAttrs{Name: "eth0", HardwareAddr: macB[:]}), ErrInUse, "rxe7")
	sys[gid] = &fstest.MapFile{Data: []byte("fe80:0000:0000:0000:0000:00ff:fe00:0009\n")} // on the eth0 of another namespace
	check(t, checkKernelRxe(sys, &netlink.LinkAttrs{Name: "eth0", HardwareAddr: macB[:]}))
}

func TestWhatCutsSuperFrames(t *testing.T) {
	attrs := func(index int, name string, parent, master int) netlink.LinkAttrs {
		return netlink.LinkAttrs{Index: index, Name: name, ParentIndex: parent, MasterIndex: master, NetNsID: -1}
	}
	all := []netlink.Link{
		&netlink.Device{LinkAttrs: attrs(1, "plain", 0, 0)},
		&netlink.Device{LinkAttrs: attrs(2, "clever", 0, 3)},
		&netlink.Bond{LinkAttrs: attrs(3, "bond", 0, 0)},
		&netlink.Vlan{LinkAttrs: attrs(4, "bond.7", 3, 0)},
		&netlink.Vlan{LinkAttrs: attrs(5, "plain.7", 1, 0)},
		&netlink.Veth{LinkAttrs: attrs(6, "veth", 2, 7)},
		&netlink.Bridge{LinkAttrs: attrs(7, "bridge", 0, 0)},
	}
	for i, want := range []cutter{byKernel, byNIC, byNIC, byNIC, byKernel, byFarEnd, byFarEnd} {
		if got := cutterOf(all[i], netdev.Index(all), func(name string) bool { return name != "plain" }, 0); got != want {
			t.Errorf("%s: got %d, want %d", all[i].Attrs().Name, got, want)
		}
	}
}

func TestGateway(t *testing.T) {
	t.Parallel() // it mostly waits for a silent gateway
	hosts := netnstest.Pair(t, 0)
	a := openEnd(t, hosts.A.Namespace, "eth0", SuperFramesAuto, receiveBuffer)
	check(t, hosts.A.AddRoute("eth0", prefix("203.0.113.0/24"), addrB4))
	check(t, hosts.A.AddRoute("eth0", prefix("2001:db8:9::/48"), addrB6))
	check(t, hosts.A.AddRoute("eth0", prefix("198.51.100.0/24"), addr("192.0.2.99")))
	for dst, want := range map[netip.Addr]Route{
		addr("203.0.113.9"):   {addrA4, a.iface.Index, addrB4, hosts.B.MAC},
		addr("2001:db8:9::9"): {addrA6, a.iface.Index, addrB6, hosts.B.MAC},
	} {
		if got := a.resolve(t, dst); got != want {
			t.Errorf("%v: got %+v, want %+v", dst, got, want)
		}
	}
	_, err := a.Resolve(t.Context(), netip.Addr{}, addr("198.51.100.9"))
	wantError(t, err, ErrNoNeighbor, "192.0.2.99, the gateway to 198.51.100.9", "3s")
	_, err = a.Resolve(t.Context(), netip.Addr{}, addr("192.0.2.255"))
	wantError(t, err, ErrNoRoute)
}

func TestNeighbourEntries(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	a := openEnd(t, hosts.A.Namespace, "eth0", SuperFramesAuto, receiveBuffer)
	absent := addr("192.0.2.99")
	for _, c := range []struct{ before, after int }{
		{unix.NUD_STALE, unix.NUD_DELAY | unix.NUD_PROBE},
		{unix.NUD_PERMANENT, unix.NUD_PERMANENT},
	} {
		check(t, hosts.A.Netlink().NeighSet(&netlink.Neigh{LinkIndex: a.iface.Index, IP: absent.AsSlice(), HardwareAddr: macB[:], State: c.before}))
		r := a.resolve(t, absent)
		entry, err := a.socket().sys.tables.neighbour(a.iface.Index, absent)
		if check(t, err); r.MAC != macB || entry.State&c.after == 0 {
			t.Errorf("an entry in state %#x gave %v and went to state %#x", c.before, r.MAC, entry.State)
		}
	}
}

// addVethLoop gives a namespace both ends of a cable, with 198.51.100.1 and .2.
func addVethLoop(t *testing.T, ns *netns.Namespace) {
	check(t, ns.AddVeth("v0", ns, "v1"))
	for i, name := range []string{"v0", "v1"} {
		check(t, ns.AddAddr(name, prefix(fmt.Sprintf("198.51.100.%d/24", i+1))))
		check(t, ns.SetUp(name, true))
	}
	check(t, ns.WaitRunning("v0"))
	check(t, ns.WaitRunning("v1"))
}

func TestTwoInterfacesOfOneHost(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	ns := hosts.A.Namespace
	addVethLoop(t, ns)
	v0, v1 := openEnd(t, ns, "v0", SuperFramesAuto, receiveBuffer), openEnd(t, ns, "v1", SuperFramesAuto, receiveBuffer)
	packets := v1.packetsTo(t, addr("198.51.100.1"), 64)
	v1.send(t, packets)
	v0.expect(t, packets)

	// The kernel prefers v0 for this subnet, and eth0 for the other.
	neighbour := addr("198.51.100.9")
	check(t, ns.Netlink().NeighSet(&netlink.Neigh{LinkIndex: v1.iface.Index, IP: neighbour.AsSlice(), HardwareAddr: macB[:], State: unix.NUD_PERMANENT}))
	if got, want := v1.resolve(t, neighbour), (Route{addr("198.51.100.2"), v1.iface.Index, neighbour, macB}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	_, err := v1.Resolve(t.Context(), netip.Addr{}, addrB4)
	wantError(t, err, ErrNoRoute, "through v1")
}

func TestInterfaceFor(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	addVethLoop(t, hosts.A.Namespace)
	cfg := Config{Namespace: hosts.A.Path()}
	want := func(dst, want string) {
		t.Helper()
		if got, err := InterfaceFor(addr(dst), cfg); got != want || err != nil {
			t.Errorf("InterfaceFor(%s) = %q, %v, want %q", dst, got, err, want)
		}
	}
	want("192.0.2.2", "eth0")
	want("2001:db8::2", "eth0")
	want("198.51.100.9", "v0")
	want("198.51.100.2", "v1")
	want("fe80::9%v1", "v1")
	want("127.0.0.1", "eth0")
	openEnd(t, hosts.A.Namespace, "v1", SuperFramesAuto, receiveBuffer)
	want("::1", "v1")
	for dst, target := range map[string]error{"203.0.113.9": ErrNoRoute, "fe80::9": ErrNoRoute, "fe80::9%v9": ErrNoInterface} {
		_, err := InterfaceFor(addr(dst), cfg)
		wantError(t, err, target)
	}

	_, err := InterfaceFor(addr("127.0.0.1"), Config{Namespace: netnstest.Namespace(t, "bare").Path()})
	wantError(t, err, nil, "no Ethernet interface here")
}

func TestOpenWhileDown(t *testing.T) {
	forEachReceiver(t, func(t *testing.T, buffer int) {
		hosts := netnstest.Pair(t, 0)
		check(t, hosts.B.SetUp("eth0", false))
		p := socketPair(t, hosts, SuperFramesAuto, buffer)
		p.hostA.SetCarrier(true)
		check(t, p.b.Sync(t.Context()))
		for _, c := range []struct {
			from, to end
			dst      netip.Addr
		}{{p.a, p.b, addrB4}, {p.b, p.a, addrA4}} {
			packets := c.from.packetsTo(t, c.dst, repeat(1024, 10)...)
			c.from.send(t, packets)
			c.to.expect(t, packets)
		}
	})
}

func TestCloseLeavesNothing(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	held := func() string {
		descriptors, err := os.ReadDir("/proc/self/fd")
		check(t, err)
		maps, err := os.ReadFile("/proc/self/maps")
		check(t, err)
		return fmt.Sprintf("%d descriptors and %d rings", len(descriptors), strings.Count(string(maps), "socket:"))
	}
	before := held()
	p := socketPair(t, hosts, SuperFramesAuto, smallBuffer)
	check(t, p.a.socket().Join(addr("239.1.2.3"), 0))
	exchange(t, p.a, p.b, p.a.packetsTo(t, addrB4, 64))
	for _, name := range []string{"eth0", "absent"} {
		_, err := Open(name, Config{Namespace: hosts.A.Path()})
		wantError(t, err, nil)
	}
	check(t, p.a.Close())
	check(t, p.b.Close())
	if after := held(); after != before {
		t.Errorf("%s before, %s after", before, after)
	}
}
