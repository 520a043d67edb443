package link

import (
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/shaping"
	"github.com/gorxe/gorxe/roce"
)

func memoryPair(t testing.TB, n *Network) pair {
	a := n.AddHost("a", prefixesA...)
	return pair{newEnd(t, a), newEnd(t, n.AddHost("b", prefixesB...)), a}
}

func (e end) memory() *Memory { return e.Link.(*Memory) }

func TestMemoryContract(t *testing.T) {
	testContract(t, func(t testing.TB) pair { return memoryPair(t, NewNetwork()) })
}

// inBubble runs test on a pair of hosts in virtual time.
func inBubble(t *testing.T, test func(*testing.T, *Network, pair)) {
	synctest.Test(t, func(t *testing.T) {
		n := NewNetwork()
		test(t, n, memoryPair(t, n))
	})
}

func wantElapsed(t *testing.T, start time.Time, want time.Duration) {
	t.Helper()
	if got := time.Since(start); got != want {
		t.Errorf("took %v, want %v", got, want)
	}
}

func TestLatencyAndBandwidth(t *testing.T) {
	inBubble(t, func(t *testing.T, n *Network, p pair) {
		n.SetLatency(5 * time.Millisecond)
		packets := p.a.packetsTo(t, addrB4, repeat(1000-shaping.Overhead-28-16-2, 300)...) // padded to 1000 on the wire
		local := p.b.packetsTo(t, addrB4, 8)
		start := time.Now()
		p.a.send(t, packets)
		p.b.send(t, local)
		p.b.expect(t, local)
		wantElapsed(t, start, 0)
		p.b.expect(t, packets)
		wantElapsed(t, start, 5*time.Millisecond)

		n.SetBandwidth(8_000_000)
		perPacket := time.Duration(len(packets[0].Data)+28+shaping.Overhead) * time.Microsecond
		c := newEnd(t, n.AddHost("c", prefix("192.0.2.3/24")))
		more := c.packetsTo(t, addrB4, repeat(len(packets[0].Data)-16, 100)...)
		start = time.Now()
		p.a.send(t, packets)
		c.send(t, more)
		p.b.expect(t, packets[:1])
		wantElapsed(t, start, 5*time.Millisecond+perPacket)
		p.b.expect(t, slices.Concat(packets[1:], more))
		wantElapsed(t, start, 5*time.Millisecond+400*perPacket)
	})
}

func TestSwitchLosesLargePackets(t *testing.T) {
	inBubble(t, func(t *testing.T, n *Network, p pair) {
		p.hostA.SetMTU(9000)
		packets := p.a.packetsTo(t, addrB4, 4096, 1024, 512)
		p.a.send(t, packets)
		p.b.expect(t, packets[1:])
		n.SetSwitchMTU(1000)
		p.a.send(t, packets)
		p.b.expect(t, packets[2:])
	})
}

func TestPartition(t *testing.T) {
	inBubble(t, func(t *testing.T, n *Network, p pair) {
		c := newEnd(t, n.AddHost("c", prefix("192.0.2.3/24")))
		packets := p.a.packetsTo(t, addrB4, 8, 16)
		n.Partition(p.b.memory(), c.memory())
		p.a.send(t, packets[:1])
		inside := c.packetsTo(t, addrB4, 24)
		c.send(t, inside)
		p.b.expect(t, inside)

		start := time.Now()
		p.a.resolve(t, addrB4) // still in the cache
		wantElapsed(t, start, 0)
		time.Sleep(neighbourGrace)
		start = time.Now()
		_, err := p.a.Resolve(t.Context(), addrA4, addrB4)
		wantError(t, err, ErrNoNeighbor, "192.0.2.2", "3s")
		wantElapsed(t, start, 3*time.Second)

		start = time.Now()
		time.AfterFunc(1500*time.Millisecond, n.Heal)
		p.a.resolve(t, addrB4)
		wantElapsed(t, start, 2*time.Second)
		p.a.send(t, packets[1:])
		p.b.expect(t, packets[1:])
	})
}

func TestReopen(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *Network, p pair) {
		old := p.b.memory()
		check(t, old.Close())
		packets := p.a.packetsTo(t, addrB4, 8, 16) // the host still answers
		p.a.send(t, packets[:1])
		old.SetMTU(1400)

		b := newEnd(t, old.Reopen())
		want := p.b.iface
		if want.MTU = 1400; b.iface != want {
			t.Errorf("reopened as %+v, want %+v", b.iface, want)
		}
		p.a.send(t, packets[1:])
		b.expect(t, packets[1:])

		old.Remove()
		gone := newEnd(t, old.Reopen())
		wantError(t, b.Wait(), net.ErrClosed)
		_, err := gone.Send(packets)
		wantError(t, err, ErrRemoved)
	})
}

func TestAddressAndMACMove(t *testing.T) {
	inBubble(t, func(t *testing.T, n *Network, p pair) {
		stale := p.a.packetsTo(t, addrB4, 8)
		c := newEnd(t, n.AddHost("c", prefixesB[0]))
		p.b.memory().FlushAddrs()
		if got := p.b.memory().Addrs(); len(got) != 0 {
			t.Errorf("addresses after a flush: %v", got)
		}
		mac := roce.MAC{2, 9, 9, 9, 9, 9}
		c.memory().SetMAC(mac)
		packets := p.a.packetsTo(t, addrB4, 16)
		if got := packets[0].Header.DstMAC; got != mac || c.memory().Interface().MAC != mac {
			t.Errorf("the moved address is at %v, want %v", got, mac)
		}
		p.a.send(t, slices.Concat(stale, packets))
		c.expect(t, packets)
		p.b.expect(t, stale)
	})
}

func TestMemoryVLAN(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *Network, p pair) {
		a, b, dst := p.a.memory(), p.b.memory(), addr("10.0.0.2")
		onA := a.AddVLAN(100, prefix("10.0.0.1/24"))
		if a.AddVLAN(100) != 0 || a.AddVLAN(0) != 0 {
			t.Error("AddVLAN took a repeated or zero ID")
		}
		b.AddVLAN(200, prefix("10.0.0.2/24"))
		_, err := a.Resolve(t.Context(), netip.Addr{}, dst)
		wantError(t, err, ErrNoNeighbor, "a.100")

		onB := b.AddVLAN(100, prefix("10.0.0.2/24"))
		packets := p.a.packetsTo(t, dst, 8)
		packets[0].Header.VLAN = 3 << 13
		p.a.send(t, packets)
		if got := p.b.receive(t, 1)[0]; packets[0].Interface != onA || got.Interface != onB || got.Header.VLAN != 3<<13|100 {
			t.Errorf("sent on %d, arrived on %d with tag %#x", packets[0].Interface, got.Interface, got.Header.VLAN)
		}

		b.Change(func(m *gidtable.Model) []gidtable.Event { return m.Remove(onB) })
		if p.a.send(t, packets); len(b.Receive()) != 0 || b.Drops().Foreign != 1 {
			t.Errorf("a packet for an unknown VLAN left %+v", b.Drops())
		}
		a.Change(func(m *gidtable.Model) []gidtable.Event { return m.SetUp(onA, false) })
		_, err = a.Send(packets)
		wantError(t, err, ErrDown, "a.100")
	})
}

func TestWireQueueIsBounded(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *Network, p pair) {
		packets := p.a.packetsTo(t, addrB4, repeat(1024, 100)...)
		for range 200 {
			p.a.send(t, packets)
		}
		lost := int(p.b.drops(t).ReceiveFull)
		if kept := len(p.b.receive(t, 200*100-lost)); lost == 0 || kept+lost != 200*100 {
			t.Errorf("kept %d and lost %d", kept, lost)
		}
	})
}

func TestLoopback(t *testing.T) {
	for want, addrs := range map[netip.Addr][]netip.Prefix{addrA4: {prefixesA[1], prefixesA[0]}, addr("127.0.0.1"): nil} {
		table, l := gidtable.New(), NewLoopback(gidtable.Interface{Index: 7, Name: "eth0", MTU: 9000}, addrs...)
		for _, e := range l.Events() {
			table.Apply(e)
		}
		if index, _ := table.Lookup(want, 0); index != 1 || !table.Port().Active {
			t.Errorf("%v is GID %d of %v, on port %+v", want, index, table.Entries(), table.Port())
		}
		e := end{Link: l, iface: l.Interface()}
		packets := e.packetsTo(t, want, 4096)
		e.send(t, packets)
		e.expect(t, packets)
		_, err := l.Resolve(t.Context(), netip.Addr{}, addr("198.51.100.1"))
		wantError(t, err, ErrNoRoute, "private")
	}
}

func TestLoopbackWaitsForAnAbsentNeighbour(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		_, err := NewLoopback(gidtable.Interface{}, prefixesA...).Resolve(t.Context(), netip.Addr{}, addrB4)
		wantError(t, err, ErrNoNeighbor, "private")
		if took := time.Since(start); took != neighbourTimeout {
			t.Errorf("it gave up after %v", took)
		}
	})
}

func TestHostsAreCheap(t *testing.T) {
	const count = 1000
	heap := func() int {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc)
	}
	before, n := heap(), NewNetwork()
	var hosts []end
	hostAddr := func(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)}) }
	for i := range count {
		m := n.AddHost(fmt.Sprint("h", i), netip.PrefixFrom(hostAddr(i), 8))
		hosts = append(hosts, end{Link: m, iface: m.Interface()})
	}
	for i, h := range hosts {
		exchange(t, h, hosts[(i+1)%count], h.packetsTo(t, hostAddr((i+1)%count), 256))
	}
	if each := (heap() - before) / count; each > 8<<10 {
		t.Errorf("a host takes %d bytes", each)
	}
	runtime.KeepAlive(n)
}

func BenchmarkMemory(b *testing.B) { benchmarkLink(b, memoryPair(b, NewNetwork()), 1024, 128) }

// A poller may empty the queue at any moment of another goroutine's Wait.
func TestWaitWhileAnotherReceives(t *testing.T) {
	p := memoryPair(t, NewNetwork())
	packets := p.a.packetsTo(t, addrB4, 4)
	var waiter sync.WaitGroup
	waiter.Go(func() {
		for p.b.Wait() == nil {
		}
	})
	for range 100000 {
		p.a.Send(packets)
		if got := len(p.b.Receive()); got != 1 {
			t.Errorf("received %d packets, want 1", got)
			break
		}
	}
	p.b.Close()
	waiter.Wait()
}
