package link

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/diagnose"
	"github.com/gorxe/gorxe/internal/shaping"
	"github.com/gorxe/gorxe/roce"
)

// Network is an Ethernet switch in memory, with hosts plugged into it. It carries
// every VLAN and has no router. It starts no goroutine and needs no closing, and
// it works inside a testing/synctest bubble if its hosts are added there.
// A Network comes from [NewNetwork]. Its methods may be called concurrently.
//
//	network := link.NewNetwork()
//	a := network.AddHost("a", netip.MustParsePrefix("192.0.2.1/24"))
type Network struct {
	mu        sync.RWMutex
	hosts     []*host
	byMAC     directory[roce.MAC]
	byAddr    directory[vlanAddr]
	lastIndex int
	lastSide  int
	shape     shaping.Shape
	starts    map[netip.Addr]int // see Memory.CountStart
}

type vlanAddr struct {
	vlan uint16
	addr netip.Addr
}

// directory finds the hosts that claim a key, the latest claim last.
type directory[K comparable] map[K][]*host

func (d directory[K]) add(key K, h *host) { d[key] = append(d[key], h) }

func (d directory[K]) remove(key K, h *host) {
	if d[key] = slices.DeleteFunc(d[key], func(x *host) bool { return x == h }); len(d[key]) == 0 {
		delete(d, key)
	}
}

// host is what outlives a link: its interfaces and its place on the switch.
// The network's mu guards the fields that change.
type host struct {
	network *Network
	index   int
	private bool

	model      *gidtable.Model
	link       *Memory // the latest, which may be closed
	side       int     // of a partition
	neighbours map[vlanAddr]neighbour

	out, in shaping.Cable
}

// NewNetwork returns a network without hosts, delay, limit on bandwidth or loss.
func NewNetwork() *Network {
	return &Network{byMAC: directory[roce.MAC]{}, byAddr: directory[vlanAddr]{}, lastIndex: 1}
}

// AddHost plugs in a host and returns its link. Its interface has that name and those
// addresses, an MTU of 1500, and a MAC that follows from the number of hosts before
// it. It is up, and so also has an IPv6 link-local address.
func (n *Network) AddHost(name string, addrs ...netip.Prefix) *Memory {
	return n.addHost(gidtable.Interface{Name: name}, addrs, false)
}

// NewLoopback returns a link that only loops: it reaches its own addresses, 127.0.0.1,
// ::1 and the groups that it joins, and has no route to anything else. Its interface
// is as described but always starts up, and a zero Index, Name, MAC or MTU gets a
// default. An IPv4 address is reported first, so that it becomes GID 1: the first in
// addrs, or else 127.0.0.1.
func NewLoopback(iface gidtable.Interface, addrs ...netip.Prefix) *Memory {
	iface.Name = cmp.Or(iface.Name, "lo")
	if !slices.ContainsFunc(addrs, func(p netip.Prefix) bool { return p.Addr().Is4() }) {
		addrs = append([]netip.Prefix{netip.MustParsePrefix("127.0.0.1/8")}, addrs...)
	}
	return NewNetwork().addHost(iface, addrs, true)
}

func (n *Network) addHost(iface gidtable.Interface, addrs []netip.Prefix, private bool) *Memory {
	n.mu.Lock()
	defer n.mu.Unlock()
	iface.Index = cmp.Or(iface.Index, n.lastIndex+1)
	n.lastIndex = iface.Index
	if number := len(n.hosts) + 1; iface.MAC == (roce.MAC{}) {
		iface.MAC = roce.MAC{0x02, 0, 0, byte(number >> 16), byte(number >> 8), byte(number)}
	}
	iface.Up, iface.Carrier = true, true
	h := &host{network: n, index: iface.Index, private: private, model: gidtable.NewModel(iface)}
	for _, addr := range addrs {
		h.model.AddAddr(iface.Index, addr)
	}
	h.link = newMemory(h, h.model.Events())
	n.hosts = append(n.hosts, h)
	h.listLocked(n.byMAC.add, n.byAddr.add)
	return h.link
}

// listLocked calls the functions for each MAC and address that the host has.
func (h *host) listLocked(mac func(roce.MAC, *host), addr func(vlanAddr, *host)) {
	for _, n := range h.link.view.Load().netifs {
		mac(n.MAC, h)
		for _, p := range n.addrs {
			addr(vlanAddr{n.VLAN, p.Addr()}, h)
		}
	}
}

// SetLatency sets the one-way delay between any two hosts.
func (n *Network) SetLatency(d time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.shape.Latency = max(d, 0)
}

// SetBandwidth sets the rate of each host's cable in each direction, Ethernet's
// overhead included. Zero means no limit.
func (n *Network) SetBandwidth(bitsPerSecond int64) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.shape.Bandwidth = max(bitsPerSecond, 0)
}

// SetSwitchMTU makes the switch silently lose IP packets of more than mtu bytes.
// Zero means no limit. A host's own MTU is set by [Memory.SetMTU].
func (n *Network) SetSwitchMTU(mtu int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.shape.MTU = max(mtu, 0)
}

// Partition cuts the given hosts off from all others. They still reach each other,
// and nobody loses carrier. Packets that are already on their way arrive.
func (n *Network) Partition(side ...*Memory) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.lastSide++
	for _, m := range side {
		if m.host.network == n {
			m.host.side = n.lastSide
		}
	}
}

// Heal undoes every Partition.
func (n *Network) Heal() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, h := range n.hosts {
		h.side = 0
	}
}

// reachesLocked reports whether frames get from h to peer's port.
func (h *host) reachesLocked(peer *host) bool {
	return h != peer && h.side == peer.side && h.pluggedLocked() && peer.pluggedLocked()
}

func (h *host) pluggedLocked() bool {
	v := h.link.view.Load()
	return !v.removed && v.base().Up && v.base().Carrier
}

// forward switches packets that share their interface and IP destination.
func (n *Network) forward(from *host, via *netif, packets []Packet) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	for len(packets) > 0 {
		first, count := &packets[0].Header, 1
		for count < len(packets) && packets[count].Header.DstMAC == first.DstMAC && packets[count].Header.VLAN == first.VLAN {
			count++
		}
		header := *first
		header.VLAN = via.tag(first)
		for _, to := range n.receiversLocked(&header) {
			n.deliverLocked(from, to, &header, packets[:count])
		}
		packets = packets[count:]
	}
}

// receiversLocked returns the hosts to whose ports the switch sends a frame.
func (n *Network) receiversLocked(header *roce.Header) []*host {
	switch to := n.byMAC[header.DstMAC]; {
	case len(to) > 0:
		return to[len(to)-1:]
	case header.Dst.IsMulticast():
		return n.hosts
	}
	return nil
}

// deliverLocked queues packets, whose addresses and tag are those of header, for a host.
func (n *Network) deliverLocked(from, to *host, header *roce.Header, packets []Packet) {
	m := to.link
	if !from.reachesLocked(to) || m.closed.Load() {
		return
	}
	v := m.view.Load()
	in := v.arrival(header, &m.groups)
	if in == nil {
		if !header.Dst.IsMulticast() {
			r := diagnose.Refusal{Packets: Count(packets), Header: *header, Transport: packets[0].Data}
			v.whyForeign(v.base(), &r)
			m.refuse(&r)
		}
		return
	}
	passes := func(size int) bool { return size <= v.base().MTU && n.shape.Passes(size) }
	defer m.Wake()
	m.wire.mu.Lock()
	defer m.wire.mu.Unlock()
	for _, run := range packets {
		// Each packet of a run has its own time on a cable, and the last may be the only one that fits.
		count := run.Run().Len()
		if n.shape.Bandwidth != 0 || !passes(header.IPLen()+run.Segment) {
			count = 1
		}
		for more := true; more; more = len(run.Data) > 0 {
			part := run.Take(count)
			size := header.IPLen() + len(part.Run().First())
			switch {
			case !passes(size):
			case !m.wire.hasRoom(&part):
				m.receiveFull.Add(uint64(count))
			default:
				p := m.wire.putLocked(&part, n.dueLocked(from, to, size))
				p.Header.VLAN, p.Interface = header.VLAN, in.Index
			}
		}
	}
}

// dueLocked books both cables for an IP packet and returns when it will have arrived.
func (n *Network) dueLocked(from, to *host, size int) time.Time {
	if n.shape.Bandwidth == 0 && n.shape.Latency == 0 {
		return time.Time{}
	}
	start, _ := n.shape.Book(&from.out, time.Now(), size)
	_, end := n.shape.Book(&to.in, start, size)
	return end.Add(n.shape.Latency)
}
