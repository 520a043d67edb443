package link

import (
	"errors"
	"net"
	"net/netip"
	"os"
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

func openOn(t *testing.T, ns *netns.Namespace, name string, buffer int) end {
	t.Helper()
	return openEnd(t, ns, name, SuperFramesAuto, buffer)
}

// raise gives an interface its addresses and waits until it is running.
func raise(t *testing.T, ns *netns.Namespace, name string, addrs ...string) net.Interface {
	t.Helper()
	for _, a := range addrs {
		check(t, ns.AddAddr(name, prefix(a)))
	}
	check(t, errors.Join(ns.SetUp(name, true), ns.WaitRunning(name)))
	iface, err := ns.Interface(name)
	check(t, err)
	return iface
}

// as returns the end with an upper in place of its own interface, for packetsTo.
func (e end) as(upper net.Interface) end {
	e.iface.Index, e.iface.MAC = upper.Index, roce.MAC(upper.HardwareAddr)
	return e
}

// expectOnce sends packets and then a marker, so that a second copy would show.
func expectOnce(t *testing.T, from, to end, dst netip.Addr) {
	t.Helper()
	for _, sizes := range [][]int{repeat(1024, 5), {8}} {
		packets := from.packetsTo(t, dst, sizes...)
		from.send(t, packets)
		if got := to.expect(t, packets)[0].Interface; got != to.iface.Index {
			t.Errorf("packets for %v arrived on interface %d, want %d", dst, got, to.iface.Index)
		}
	}
	if drops := to.drops(t); drops != (Drops{}) {
		t.Errorf("packets for %v left %+v", dst, drops)
	}
}

func TestUpperReachesTheWireAndContainers(t *testing.T) {
	for name, build := range map[string]func(host, container *netns.Namespace) error{
		"bridge": func(host, container *netns.Namespace) error {
			return errors.Join(host.AddVeth("port", container, "eth0"), host.AddBridge("up0", "eth0", "port"), host.SetMAC("up0", macB))
		},
		"macvlan": func(host, container *netns.Namespace) error {
			parent, err := host.Interface("eth0")
			handle, nsErr := os.Open(container.Path())
			if err = errors.Join(err, nsErr); err != nil {
				return err
			}
			defer handle.Close()
			// Linux 6.12 refuses a name that the parent's namespace has.
			attrs := netlink.LinkAttrs{Name: "child", ParentIndex: parent.Index, Namespace: netlink.NsFd(handle.Fd())}
			return errors.Join(host.AddMacvlan("up0", "eth0"), host.Sysctl("ipv4/conf/all/arp_ignore", "1"),
				host.Netlink().LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: netlink.MACVLAN_MODE_BRIDGE}), container.Rename("child", "eth0"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			forEachReceiver(t, func(t *testing.T, buffer int) {
				hosts, container := netnstest.Pair(t, 0), netnstest.Namespace(t, "container")
				b := openOn(t, hosts.B.Namespace, "eth0", buffer)
				check(t, errors.Join(hosts.B.RemoveAddr("eth0", hosts.B.IPv4), hosts.B.RemoveAddr("eth0", hosts.B.IPv6)))
				netnstest.Must(t, build(hosts.B.Namespace, container))
				raise(t, container, "eth0", "192.0.2.3/24", "2001:db8::3/64")
				b = b.as(raise(t, hosts.B.Namespace, "up0", "192.0.2.2/24", "2001:db8::2/64"))
				check(t, b.Sync(t.Context()))
				a, c := openOn(t, hosts.A.Namespace, "eth0", buffer), openOn(t, container, "eth0", buffer)
				for _, dst := range []netip.Addr{addrB4, addrB6, gidtable.DefaultGID(b.iface.MAC)} {
					expectOnce(t, a, b, dst)
					expectOnce(t, c, b, dst)
				}
				expectOnce(t, b, a, addrA4)
				expectOnce(t, b, c, addr("192.0.2.3"))
				expectOnce(t, b, c, addr("2001:db8::3"))
				expectOnce(t, c, b, addrB4) // and b has not counted its own frames as foreign
			})
		})
	}
}

// The filter keeps the socket from getting the frames of an upper twice, or those of other interfaces.
func TestFilterPassesEachFrameOnce(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	ns := hosts.B.Namespace
	check(t, errors.Join(ns.Flush("eth0"), ns.AddBridge("br0", "eth0")))
	raise(t, ns, "br0", "192.0.2.2/24", "2001:db8::2/64")
	addVethLoop(t, ns)
	p, v0, v1 := socketPair(t, hosts, SuperFramesAuto, receiveBuffer), openOn(t, ns, "v0", receiveBuffer), openOn(t, ns, "v1", receiveBuffer)
	exchange(t, v0, v1, v0.packetsTo(t, addr("198.51.100.2"), 8))
	for _, dst := range []netip.Addr{addrB4, addrB6} {
		packets := p.a.packetsTo(t, dst, 8)
		p.a.send(t, packets)
		p.b.expect(t, packets)
	}
	stats, err := unix.GetsockoptTpacketStats(p.b.socket().sys.rx.gate.socket, unix.SOL_PACKET, unix.PACKET_STATISTICS)
	if check(t, err); stats.Packets != 2 {
		t.Errorf("the socket got %d frames, want 2", stats.Packets)
	}
}

func TestBridgeAndPortsHaveOneOwner(t *testing.T) {
	ns := netnstest.Pair(t, 0).A.Namespace
	check(t, errors.Join(ns.AddVeth("eth1", ns, "far"), ns.AddBridge("br0", "eth0", "eth1"), ns.AddMacvlan("mv0", "br0")))
	names := []string{"eth0", "eth1", "br0", "mv0"}
	for _, first := range names {
		e := openOn(t, ns, first, receiveBuffer)
		for _, second := range names {
			_, err := Open(second, Config{Namespace: ns.Path()})
			wantError(t, err, ErrInUse, first, "this process")
		}
		check(t, e.Close())
	}
}

func TestOwnedInterfacesThatAreJoinedLater(t *testing.T) {
	ns := netnstest.Pair(t, 0).A.Namespace
	check(t, errors.Join(ns.AddBridge("br0"), ns.AddAddr("br0", prefix("198.51.100.1/24"))))
	port, bridge := openOn(t, ns, "eth0", receiveBuffer), openOn(t, ns, "br0", receiveBuffer)
	hasAddress := func(e gidtable.Event) bool { return e.Addr == prefix("198.51.100.1/24") }
	check(t, errors.Join(ns.SetMaster("eth0", "br0"), port.Sync(t.Context())))
	_, err := port.Resolve(t.Context(), addr("198.51.100.1"), addr("198.51.100.2"))
	if wantError(t, err, ErrNoAddress, "br0", "in use"); slices.ContainsFunc(port.Events(), hasAddress) {
		t.Error("the port's link reported the address of the bridge, which has an owner")
	}
	check(t, errors.Join(bridge.Close(), ns.SetMTU("eth0", 1400)))
	port.awaitEvent(t, "the bridge's address", hasAddress)
}

func TestTunnelIsANetworkOfItsOwn(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	p := socketPair(t, hosts, SuperFramesAuto, receiveBuffer)
	overlayA, overlayB := addr("198.51.100.1"), addr("198.51.100.2")
	tunnel := func(h *netns.Host, e end, remote netip.Addr, own string) end {
		vxlan := &netlink.Vxlan{LinkAttrs: netlink.LinkAttrs{Name: "vx0"}, VxlanId: 5, VtepDevIndex: e.iface.Index, Group: remote.AsSlice(), Port: 4789}
		if err := h.Netlink().LinkAdd(vxlan); err != nil {
			netnstest.Skip(t, "the kernel has no VXLAN: "+err.Error())
		}
		check(t, errors.Join(h.AddAddr("vx0", prefix(own)), h.SetUp("vx0", true), h.AddMacvlan("mv0", "vx0"), e.Sync(t.Context())))
		return openOn(t, h.Namespace, "vx0", receiveBuffer)
	}
	a, b := tunnel(hosts.A, p.a, addrB4, "198.51.100.1/24"), tunnel(hosts.B, p.b, addrA4, "198.51.100.2/24")
	if i := slices.IndexFunc(p.a.Events(), func(e gidtable.Event) bool { return e.Interface.Upper }); i >= 0 {
		t.Errorf("event %d of eth0 is about an upper", i)
	}
	if x := p.a.socket().Excluded(); len(x) != 2 || !slices.Equal(x[0].Addrs, []netip.Addr{overlayA}) || !strings.Contains(x[1].Reason, "mv0 lies on vx0") {
		t.Errorf("excluded are %+v", x)
	}
	check(t, hosts.A.AddRoute("eth0", prefix("0.0.0.0/0"), addrB4)) // which must not stand in
	for _, c := range []struct {
		src, dst netip.Addr
		kind     error
	}{{netip.Addr{}, overlayB, ErrNoRoute}, {addrA4, overlayB, ErrNoRoute}, {addrA4, overlayA, ErrNoRoute}, {overlayA, overlayB, ErrNoAddress}} {
		_, err := p.a.Resolve(t.Context(), c.src, c.dst)
		wantError(t, err, c.kind, "vxlan", "-i vx0")
	}

	expectOnce(t, a, b, overlayB)
	stopOffloading(t, hosts.B) // so that super-frames are cut up inside the tunnel
	expectOnce(t, b, a, overlayA)

	// A bare frame with the overlay's addresses reaches neither link.
	bare := a.packetsTo(t, overlayB, 8)
	bare[0].Interface = p.a.iface.Index
	marker := p.a.packetsTo(t, addrB4, 8)
	p.a.send(t, slices.Concat(bare, marker))
	if p.b.expect(t, marker); p.b.drops(t).Foreign != 1 || len(b.Receive()) != 0 {
		t.Errorf("a bare frame left %+v", p.b.drops(t))
	}
}

func TestRouteChangesAreReported(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	a, far := openOn(t, hosts.A.Namespace, "eth0", receiveBuffer), addr("203.0.113.9")
	s, changes := a.socket(), make(chan RouteChange, 1000)
	check(t, s.Sync(t.Context()))
	s.WatchRoutes(func(c RouteChange) { changes <- c })
	await := func(want RouteChange) {
		t.Helper()
		for deadline := time.After(patience); ; {
			select {
			case c := <-changes:
				if c == want {
					return
				}
			case <-deadline:
				t.Fatalf("still waiting for %+v", want)
			}
		}
	}
	_, err := s.LookupRoute(addrA4, far, a.iface.Index, true)
	wantError(t, err, ErrNoRoute)
	check(t, hosts.A.AddRoute("eth0", prefix("203.0.113.0/24"), addrB4))
	await(RouteChange{})

	for _, inUse := range []bool{false, false, true} { // Only the last has the kernel ask.
		r, err := s.LookupRoute(addrA4, far, a.iface.Index, inUse)
		if wantError(t, err, ErrNoNeighbor, "the gateway"); r.NextHop != addrB4 {
			t.Errorf("the route is %+v", r)
		}
	}
	await(RouteChange{a.iface.Index, addrB4, macB})

	moved := roce.MAC{2, 9, 9, 9, 9, 9}
	check(t, errors.Join(hosts.B.Sysctl("ipv4/conf/all/arp_notify", "1"), hosts.B.SetMAC("eth0", moved)))
	await(RouteChange{a.iface.Index, addrB4, moved})
	if r, err := s.LookupRoute(addrA4, far, a.iface.Index, false); err != nil || r.MAC != moved {
		t.Errorf("after the change the route is %+v, %v", r, err)
	}
}

func TestLoopedPacketArrivesOnItsAddressesInterface(t *testing.T) {
	ns := netnstest.Pair(t, 0).A.Namespace
	netnstest.Must(t, errors.Join(ns.AddMacvlan("mv0", "eth0"), ns.AddMacvlan("mv1", "eth0")))
	raise(t, ns, "mv0", "198.51.100.1/24")
	want := raise(t, ns, "mv1", "203.0.113.1/24").Index
	e := openOn(t, ns, "eth0", receiveBuffer)
	for _, src := range []netip.Addr{addrA4, addr("198.51.100.1"), addr("203.0.113.1")} {
		r, err := e.Resolve(t.Context(), src, addr("203.0.113.1"))
		check(t, err)
		packets := makePackets(roce.Header{Src: src, Dst: r.NextHop}, r.Interface, 8)
		if e.send(t, packets); e.expect(t, packets)[0].Interface != want {
			t.Errorf("a packet from %v did not arrive on mv1", src)
		}
	}
}

func TestAddressInAnotherVRFIsNotLooped(t *testing.T) {
	var c core
	c.init(true)
	for i, own := range []netip.Prefix{prefixesA[0], prefixesB[0]} {
		iface := gidtable.Interface{Index: i + 1, Up: true, Upper: i > 0, VRF: 10 * i}
		c.report([]gidtable.Event{{Kind: gidtable.LinkChanged, Interface: iface}, {Kind: gidtable.AddrAdded, Interface: iface, Addr: own}})
	}
	v := c.view.Load()
	q, err := v.newQuery(addrA4, addrB4)
	check(t, err)
	_, direct, _ := v.resolveDirect(q)
	looped, onWire := c.loopBack(v, q.via, makePackets(roce.Header{Src: addrA4, Dst: addrB4}, 1, 8))
	if direct || looped || !onWire {
		t.Errorf("resolved without a route: %v, looped: %v, on the wire: %v", direct, looped, onWire)
	}
}

func TestGroupJoinedOnABridgesPort(t *testing.T) {
	hosts := netnstest.Pair(t, 0)
	p := socketPair(t, hosts, SuperFramesAuto, receiveBuffer)
	before, after := addr("239.1.2.3"), addr("ff0e::123")
	check(t, errors.Join(p.b.socket().Join(before, 0), hosts.B.Flush("eth0"), hosts.B.AddBridge("br0", "eth0")))
	raise(t, hosts.B.Namespace, "br0", "192.0.2.2/24", "2001:db8::2/64")
	check(t, errors.Join(p.b.Sync(t.Context()), p.b.socket().Join(after, 0)))
	for _, group := range []netip.Addr{before, after} {
		p.judge(t, p.a.datagramsTo(t, group, roce.MulticastQPN, 2), VerdictAdmitted)
	}
}

// Each packet is awaited before the next, so none finds a buffer full.
func TestFirstUpperLosesNoPacket(t *testing.T) {
	forEachReceiver(t, func(t *testing.T, buffer int) {
		hosts := netnstest.Pair(t, 0)
		p := socketPair(t, hosts, SuperFramesAuto, buffer)
		packets, added := p.a.packetsTo(t, addrB4, 8), make(chan error, 1)
		go func() { added <- errors.Join(hosts.B.AddMacvlan("mv0", "eth0"), p.b.Sync(t.Context())) }()
		for len(added) == 0 {
			p.a.send(t, packets)
			p.b.expect(t, packets)
		}
		netnstest.Must(t, <-added)
		expectOnce(t, p.a, p.b, addrB4)
	})
}
