package link

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
)

// controls changes a host's interface.
type controls interface {
	SetUp(up bool)
	SetCarrier(carrier bool)
	SetMTU(mtu int)
	AddAddr(addr netip.Prefix)
	RemoveAddr(addr netip.Prefix)
	Remove()
}

// pair is two hosts on one cable, with prefixesA and prefixesB and an MTU of 1500.
type pair struct {
	a, b  end
	hostA controls
}

// testContract checks what [Link] and its optional interfaces promise.
func testContract(t *testing.T, newPair func(testing.TB) pair) {
	for name, test := range map[string]func(*testing.T, pair){
		"delivery":       contractDelivery,
		"send copies":    contractSendCopies,
		"loop":           contractLoop,
		"loop bounded":   contractLoopBounded,
		"too big":        contractTooBig,
		"down and up":    contractDown,
		"carrier":        contractCarrier,
		"removal":        contractRemoval,
		"sync":           contractSync,
		"wake":           contractWake,
		"resolve":        contractResolve,
		"resolve errors": contractResolveErrors,
		"multicast":      contractMulticast,
		"concurrency":    contractConcurrency,
		"close":          contractClose,
		"no allocation":  contractNoAllocation,
	} {
		t.Run(name, func(t *testing.T) { test(t, newPair(t)) })
	}
}

func contractDelivery(t *testing.T, p pair) {
	sizes := slices.Concat([]int{0, 1, 1024}, repeat(1024, 130), []int{7, 1400, 64, 64, 1024})
	for _, dst := range []netip.Addr{addrB4, addrB6} {
		packets := p.a.packetsTo(t, dst, sizes...)
		p.a.send(t, packets)
		for _, got := range p.b.expect(t, packets) {
			if got.Interface != p.b.iface.Index || got.Looped {
				t.Fatalf("packet arrived on interface %d, looped %v", got.Interface, got.Looped)
			}
		}
	}
	if got := p.a.Receive(); len(got) != 0 {
		t.Errorf("the sender received %d of its own packets", len(got))
	}
}

func contractSendCopies(t *testing.T, p pair) {
	for dst, to := range map[netip.Addr]end{addrB4: p.b, addrA4: p.a} {
		packets, want := p.a.packetsTo(t, dst, repeat(256, 200)...), p.a.packetsTo(t, dst, repeat(256, 200)...)
		for i := range packets {
			packets[i].Data = slices.Concat(packets[i].Data, []byte{0})[:len(want[i].Data)] // scatters them
		}
		p.a.send(t, packets)
		for i := range packets {
			if packets[i].Header != want[i].Header {
				t.Fatal("Send changed a header")
			}
			clear(packets[i].Data)
		}
		to.expect(t, want)
	}
}

func contractLoop(t *testing.T, p pair) {
	for _, dst := range []netip.Addr{addrA4, addrA6, addr("127.0.0.1"), addr("::1"), gidtable.DefaultGID(p.a.iface.MAC)} {
		if r := p.a.resolve(t, dst); r.MAC != p.a.iface.MAC || r.Src != dst {
			t.Errorf("%v resolves to %+v", dst, r)
		}
		packets := p.a.packetsTo(t, dst, 1024, 1024, 5)
		p.a.send(t, packets)
		if got := p.a.expect(t, packets)[0]; !got.Looped || got.Interface != p.a.iface.Index {
			t.Errorf("packet to %v: looped %v, interface %d", dst, got.Looped, got.Interface)
		}
	}
	marker := p.a.packetsTo(t, addrB4, 8)
	p.a.send(t, marker)
	p.b.expect(t, marker)
	if d := p.b.drops(t); d != (Drops{}) {
		t.Errorf("looped packets reached the peer: %+v", d)
	}
}

func contractLoopBounded(t *testing.T, p pair) {
	const rounds = 200
	packets := p.a.packetsTo(t, addrA4, repeat(1024, 100)...)
	for range rounds {
		p.a.send(t, packets)
	}
	kept := 0
	for batch := p.a.Receive(); len(batch) > 0; batch = p.a.Receive() {
		kept += len(batch)
	}
	if lost := int(p.a.drops(t).ReceiveFull); lost == 0 || kept < 8<<10 || kept+lost != rounds*len(packets) {
		t.Errorf("of %d packets, %d were kept and %d counted as lost", rounds*len(packets), kept, lost)
	}
}

func contractTooBig(t *testing.T, p pair) {
	const fits = 1500 - 28 - 16
	packets := p.a.packetsTo(t, addrB4, fits, fits, fits+4, 8)
	n, err := p.a.Send(packets)
	if wantError(t, err, ErrTooBig, "1504 > 1500"); n != 2 {
		t.Errorf("Send took %d packets, want 2", n)
	}
	p.b.expect(t, packets[:2])

	p.hostA.SetMTU(1300)
	check(t, p.a.Sync(t.Context()))
	_, err = p.a.Send(packets)
	wantError(t, err, ErrTooBig, "1300")
}

func contractDown(t *testing.T, p pair) {
	packets, replies := p.a.packetsTo(t, addrB4, 64, 64), p.b.packetsTo(t, addrA4, 64)
	p.hostA.SetUp(false)
	n, err := p.a.Send(packets)
	if wantError(t, err, ErrDown, p.a.remedy("bring it up", " with `ip link set "+p.a.iface.Name+" up`")); n != 0 {
		t.Errorf("Send took %d packets", n)
	}
	_, err = p.a.Resolve(t.Context(), netip.Addr{}, addrB4)
	wantError(t, err, ErrDown)
	p.a.awaitEvent(t, "down", func(e gidtable.Event) bool { return e.Kind == gidtable.LinkChanged && !e.Interface.Up })

	p.hostA.SetUp(true)
	p.a.awaitEvent(t, "up", func(e gidtable.Event) bool { return e.Kind == gidtable.LinkChanged && e.Interface.Carrier })
	p.a.send(t, packets)
	p.b.expect(t, packets)
	p.b.send(t, replies)
	p.a.expect(t, replies)
}

func contractCarrier(t *testing.T, p pair) {
	packets := p.a.packetsTo(t, addrB4, 16, 32)
	p.hostA.SetCarrier(false)
	p.a.awaitEvent(t, "no carrier", func(e gidtable.Event) bool { return e.Kind == gidtable.LinkChanged && !e.Interface.Carrier })
	p.a.send(t, packets[:1])
	wantError(t, p.a.resolveBriefly(t, addrB4), ErrNoNeighbor, "no carrier")

	p.hostA.SetCarrier(true)
	p.a.awaitEvent(t, "carrier", func(e gidtable.Event) bool { return e.Kind == gidtable.LinkChanged && e.Interface.Carrier })
	check(t, p.b.Sync(t.Context()))
	p.a.send(t, packets[1:])
	p.b.expect(t, packets[1:])
}

func contractRemoval(t *testing.T, p pair) {
	packets := p.a.packetsTo(t, addrB4, 16)
	p.hostA.Remove()
	p.a.awaitEvent(t, "removal", func(e gidtable.Event) bool { return e.Kind == gidtable.LinkRemoved })
	_, err := p.a.Send(packets)
	wantError(t, err, ErrRemoved, p.a.iface.Name)
	_, err = p.a.Resolve(t.Context(), netip.Addr{}, addrB4)
	wantError(t, err, ErrRemoved)
}

func contractSync(t *testing.T, p pair) {
	extra := prefix("198.51.100.1/24")
	p.hostA.AddAddr(extra)
	p.hostA.RemoveAddr(extra)
	check(t, p.a.Sync(t.Context()))
	var kinds []gidtable.EventKind
	for _, e := range p.a.Events() {
		if e.Addr == extra {
			kinds = append(kinds, e.Kind)
		}
	}
	if !slices.Equal(kinds, []gidtable.EventKind{gidtable.AddrAdded, gidtable.AddrRemoved}) {
		t.Errorf("after Sync the address's events are %v", kinds)
	}
}

// contractWake plays ping-pong with Wake alone, so one lost wake-up stops the game.
func contractWake(t *testing.T, p pair) {
	p.a.Wake()
	check(t, p.a.Wait())

	const rounds = 5000
	ball, done := make(chan struct{}, 1), make(chan struct{})
	go func() {
		for range rounds {
			ball <- struct{}{}
			p.a.Wake()
			<-done
		}
	}()
	for range rounds {
		p.a.until(t, "Wake", func() bool { p.a.Events(); return len(ball) > 0 })
		<-ball
		done <- struct{}{}
	}

	returns, stop := 0, make(chan struct{})
	time.AfterFunc(50*time.Millisecond, func() { close(stop); p.a.Wake() })
	p.a.until(t, "Wake", func() bool {
		p.a.Events()
		returns++
		select {
		case <-stop:
			return true
		default:
			return false
		}
	})
	if returns > 10 {
		t.Errorf("Wait returned %d times on an idle link", returns)
	}
}

func contractResolve(t *testing.T, p pair) {
	localA, localB := gidtable.DefaultGID(p.a.iface.MAC), gidtable.DefaultGID(p.b.iface.MAC)
	second := addr("192.0.2.11")
	p.hostA.AddAddr(netip.PrefixFrom(second, 24))
	for _, c := range []struct{ src, dst, wantSrc, wantHop netip.Addr }{
		{dst: addrB4, wantSrc: addrA4, wantHop: addrB4},
		{src: addr("0.0.0.0"), dst: addr("::ffff:192.0.2.2"), wantSrc: addrA4, wantHop: addrB4},
		{src: second, dst: addrB4, wantSrc: second, wantHop: addrB4},
		{dst: addrB6, wantSrc: addrA6, wantHop: addrB6},
		{dst: localB, wantSrc: localA, wantHop: localB},
		{dst: localB.WithZone(p.a.iface.Name), wantSrc: localA, wantHop: localB},
	} {
		got, err := p.a.Resolve(t.Context(), c.src, c.dst)
		if want := (Route{c.wantSrc, p.a.iface.Index, c.wantHop, p.b.iface.MAC}); got != want || err != nil {
			t.Errorf("Resolve(%v, %v) = %+v, %v, want %+v", c.src, c.dst, got, err, want)
		}
	}
}

func contractResolveErrors(t *testing.T, p pair) {
	resolve := func(src, dst netip.Addr) error {
		_, err := p.a.Resolve(t.Context(), src, dst)
		return err
	}
	var none netip.Addr
	wantError(t, resolve(none, none), ErrNoRoute)
	wantError(t, resolve(none, addr("203.0.113.9")), ErrNoRoute, "203.0.113.9", p.a.remedy("check the address", ", or add a route with `ip route add`"))
	wantError(t, resolve(none, addr("2001:db8:9::9")), ErrNoRoute)
	wantError(t, resolve(none, addr("fe80::9%other")), ErrNoRoute, "other")
	wantError(t, resolve(addr("127.0.0.1"), addrB4), ErrNoRoute, "loopback")
	wantError(t, resolve(addr("192.0.2.77"), addrB4), ErrNoAddress, "192.0.2.77")
	wantError(t, resolve(addrA6, addrB4), ErrNoAddress, "IP version")
	silent := p.a.resolveBriefly(t, addr("192.0.2.99"))
	wantError(t, silent, ErrNoNeighbor, "192.0.2.99", "host is up")
	wantError(t, silent, context.DeadlineExceeded)
	p.hostA.RemoveAddr(prefixesA[0])
	wantError(t, resolve(none, addrB4), ErrNoAddress, "no IPv4 address", p.a.remedy("add one", " with `ip addr add"))
}

func contractMulticast(t *testing.T, p pair) {
	a, _ := Find[Multicaster](p.a.Link)
	b, _ := Find[Multicaster](p.b.Link)
	wantError(t, a.Join(addrB4, p.a.iface.Index), nil, "not a multicast address")
	wantError(t, a.Join(addr("239.1.2.3"), 999), ErrRemoved)
	marker := p.a.packetsTo(t, addrB4, 4)
	for _, group := range []netip.Addr{addr("239.1.2.3"), addr("ff0e::123")} {
		packets := p.a.packetsTo(t, group, 64)
		if packets[0].Header.DstMAC != roce.MulticastMAC(group) {
			t.Errorf("%v resolves to %v", group, packets[0].Header.DstMAC)
		}
		check(t, a.Join(group, p.a.iface.Index))
		check(t, b.Join(group, p.b.iface.Index))
		check(t, b.Join(group, p.b.iface.Index))
		check(t, b.Leave(group, p.b.iface.Index))
		p.a.send(t, packets)
		p.a.expect(t, packets)
		p.b.expect(t, packets)

		mixed := p.a.packetsTo(t, group, 8, 12, 16)
		mixed[1].LoopOnly = true
		p.a.send(t, mixed)
		p.a.expect(t, mixed)
		p.b.expect(t, []Packet{mixed[0], mixed[2]})

		check(t, a.Leave(group, p.a.iface.Index))
		check(t, b.Leave(group, p.b.iface.Index))
		wantError(t, b.Leave(group, p.b.iface.Index), nil, "not joined")
		p.a.send(t, slices.Concat(packets, marker))
		p.b.expect(t, marker)
		if len(p.a.Receive()) != 0 {
			t.Errorf("%v is still looped after Leave", group)
		}
	}
}

// contractConcurrency also shows the race detector that sending comes before receiving.
func contractConcurrency(t *testing.T, p pair) {
	const senders, each = 4, 100
	var written [senders]bool
	var wg sync.WaitGroup
	defer wg.Wait()
	for s := range senders {
		packets := p.a.packetsTo(t, addrB4, repeat(64, each)...)
		wg.Go(func() {
			written[s] = true
			for i := range packets {
				packets[i].Header.TrafficClass = uint8(s)
			}
			for chunk := range slices.Chunk(packets, 7) {
				if _, err := p.a.Send(chunk); err != nil {
					t.Error(err)
				}
			}
		})
	}
	var next [senders]roce.PSN
	for _, got := range p.b.receive(t, senders*each) {
		var packet roce.Packet
		check(t, packet.Parse(got.Data))
		s := got.Header.TrafficClass
		if packet.PSN != next[s] || !written[s] {
			t.Fatalf("sender %d: got PSN %d, want %d", s, packet.PSN, next[s])
		}
		next[s]++
	}
}

func contractClose(t *testing.T, p pair) {
	packets, back := p.b.packetsTo(t, addrA4, 100), p.a.packetsTo(t, addrB4, 100)
	p.b.send(t, packets)
	var batch []Packet
	p.a.until(t, "a packet", func() bool { batch = p.a.Receive(); return len(batch) > 0 })

	kept := slices.Clone(batch[0].Data)
	ended := make(chan error)
	go func() {
		for {
			p.a.Events()
			if err := p.a.Wait(); err != nil {
				ended <- err
				return
			}
		}
	}()
	go func() {
		_, err := p.a.Resolve(context.Background(), netip.Addr{}, addr("192.0.2.99"))
		ended <- err
	}()
	time.Sleep(10 * time.Millisecond) // usually lets them block; either order must work
	check(t, p.a.Close())
	check(t, p.a.Close())
	wantError(t, <-ended, net.ErrClosed)
	wantError(t, <-ended, net.ErrClosed)

	if !slices.Equal(batch[0].Data, kept) {
		t.Error("Close spoilt the last batch")
	}
	_, err := p.a.Send(back)
	wantError(t, err, net.ErrClosed)
	wantError(t, p.a.Sync(t.Context()), net.ErrClosed)
	m, _ := Find[Multicaster](p.a.Link)
	wantError(t, m.Join(addr("239.1.2.3"), p.a.iface.Index), net.ErrClosed)
	p.a.Wake()
	if p.a.drops(t); len(p.a.Receive()) != 0 {
		t.Error("a closed link received packets")
	}
}

// exchange sends packets and waits until to has received as many.
func exchange(t testing.TB, from, to end, packets []Packet) {
	from.send(t, packets)
	for left := len(packets); left > 0; {
		to.Events()
		check(t, to.Wait())
		left -= len(to.Receive())
	}
}

func contractNoAllocation(t *testing.T, p pair) {
	defer time.AfterFunc(patience, func() { p.a.Close(); p.b.Close() }).Stop()
	remote, local := p.a.packetsTo(t, addrB4, repeat(1024, 128)...), p.a.packetsTo(t, addrA4, repeat(1024, 128)...)
	round := func() {
		exchange(t, p.a, p.b, remote)
		exchange(t, p.a, p.b, remote[:1])
		exchange(t, p.a, p.a, local)
	}
	for range 20 {
		round()
	}
	// The count is the whole process's, so a late netlink message can spoil one try.
	var counts []float64
	for range 5 {
		if counts = append(counts, testing.AllocsPerRun(50, round)); slices.Min(counts) == 0 {
			return
		}
	}
	t.Errorf("%v allocations for each round", counts)
}

// benchmarkLink measures one thread sending and receiving, so no packet is lost.
func benchmarkLink(b *testing.B, p pair, size, count int) {
	packets := p.a.packetsTo(b, addrB4, repeat(size, count)...)
	b.SetBytes(int64(size * count))
	b.ReportAllocs()
	for b.Loop() {
		p.a.send(b, packets)
		for left := count; left > 0; {
			left -= len(p.b.Receive())
		}
	}
}
