package fault_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

const healthy = "LinkUp 192.0.2.1 2001:db8::1"

func expectErr(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("got error %v, want %v", got, want)
	}
}

func TestOutages(t *testing.T) {
	for _, c := range []struct {
		rule, state, passes string
		send, resolve       error
	}{
		{"link-down", "Disabled 192.0.2.1", "", link.ErrDown, link.ErrDown},
		{"carrier-loss", "Polling 192.0.2.1 2001:db8::1", "", nil, link.ErrNoNeighbor},
		{"ifdown", "Disabled", "", link.ErrDown, link.ErrDown},
		{"addr-remove", "LinkUp", "1", nil, link.ErrNoAddress},
		{"addr-remove addr=192.0.2.1", "LinkUp 2001:db8::1", "1", nil, link.ErrNoAddress},
	} {
		inBubble(t, c.rule, func(t *testing.T, w *wire) {
			start := time.Now()
			w.add(c.rule + " after=2s for=1m")
			for w.a.state() == healthy {
				w.a.Wait()
			}
			expect(t, time.Since(start), 2*time.Second)
			expect(t, w.a.state(), c.state)
			expect(t, w.a.List()[0].InForce, true)
			_, err := w.a.Send(w.a.packets(w.b, writes(1)...))
			expectErr(t, err, c.send)
			expect(t, w.b.arrived(), c.passes)
			expect(t, w.pass(w.b, w.a, writes(1)...), c.passes)
			_, err = w.a.Resolve(t.Context(), netip.Addr{}, addrB)
			expectErr(t, err, c.resolve)
			expect(t, w.a.host.Interface().Carrier, true)

			sleep(time.Minute)
			expect(t, w.a.state(), healthy)
			expect(t, w.pass(w.a, w.b, writes(2)...), "2")
			_, err = w.a.Resolve(t.Context(), addrA, addrB)
			expectErr(t, err, nil)
			expect(t, w.a.List()[0].Done, true)
		})
	}
}

func TestOutageOnAPacket(t *testing.T) {
	inBubble(t, "sent", func(t *testing.T, w *wire) {
		w.add("link-down nth=3")
		n, err := w.a.Send(w.a.packets(w.b, writes(1, 2, 3, 4)...))
		expect(t, n, 2)
		expectErr(t, err, link.ErrDown)
		expect(t, w.b.arrived(), "1 2")
		w.a.Clear()
		expect(t, w.a.state(), healthy)
	})
	inBubble(t, "received, twice", func(t *testing.T, w *wire) {
		w.add("carrier-loss skip=1 count=2 for=1s")
		for _, want := range []string{"1", "", "1 2 3"} {
			expect(t, w.pass(w.b, w.a, writes(1, 2, 3)...), want)
			sleep(time.Second)
		}
		expect(t, w.a.List()[0].Hits, 2)
	})
	inBubble(t, "a while after, losing a delayed packet", func(t *testing.T, w *wire) {
		w.add("delay nth=2 by=2s; device-remove op=write after=1s")
		sleep(time.Hour)
		expect(t, w.pass(w.a, w.b, writes(1, 2)...), "1")
		sleep(time.Hour)
		w.a.Clear()
		expect(t, w.b.arrived(), "")
		expect(t, w.a.state(), "Disabled")
		expect(t, len(w.a.table.Entries()), 0)
		_, err := w.a.Send(w.a.packets(w.b, writes(1)...))
		expectErr(t, err, link.ErrRemoved)
	})
}

func TestOutagesOverlapEachOtherAndRealChanges(t *testing.T) {
	w := newWire(t)
	down := w.add("link-down")
	w.add("carrier-loss")
	w.a.host.AddAddr(netip.MustParsePrefix("198.51.100.1/24"))
	expect(t, w.a.state(), "Disabled 192.0.2.1 198.51.100.1")
	w.a.Remove(down)
	w.a.host.RemoveAddr(netip.PrefixFrom(addrA, 24))
	w.a.state()
	expect(t, w.a.table.Port().Interface.Carrier, false)
	w.a.Clear()
	expect(t, w.a.state(), "LinkUp 198.51.100.1 2001:db8::1")
}

func TestMulticastIsLoopedWithoutCarrier(t *testing.T) {
	group := netip.MustParseAddr("239.1.2.3")
	for name, pull := range map[string]func(*wire){
		"real":          func(w *wire) { w.a.host.SetCarrier(false) },
		"simulated":     func(w *wire) { w.add("carrier-loss") },
		"by the packet": func(w *wire) { w.add("carrier-loss op=write") },
		"while delayed": func(w *wire) { w.add("delay by=2ms; carrier-loss after=1ms") },
	} {
		inBubble(t, name, func(t *testing.T, w *wire) {
			expectErr(t, errors.Join(w.a.host.Join(group, 0), w.b.host.Join(group, 0)), nil)
			pull(w)
			h := roce.Header{Src: addrA, Dst: group, DstMAC: roce.MulticastMAC(group)}
			_, err := w.a.Send([]link.Packet{{Header: h, Data: writes(1)[0].Append(nil, &h)}})
			expectErr(t, err, nil)
			sleep(time.Second)
			expect(t, w.a.arrived(), "1")
			expect(t, w.b.arrived(), "")
		})
	}
}

func TestJoinFailsOnceTheDeviceIsRemoved(t *testing.T) {
	group := netip.MustParseAddr("239.1.2.3")
	for name, remove := range map[string]func(*wire){
		"real":      func(w *wire) { w.a.host.Remove() },
		"simulated": func(w *wire) { w.add("device-remove") },
	} {
		inBubble(t, name, func(t *testing.T, w *wire) {
			l, _ := link.Find[link.Multicaster](w.a.Link)
			w.add("link-down") // which is no obstacle
			expectErr(t, l.Join(group, 0), nil)
			remove(w)
			expectErr(t, l.Join(group, 0), link.ErrRemoved)
			expectErr(t, l.Leave(group, 0), nil)
		})
	}
}

func TestJoinNeedsAnInnerLinkWithMulticast(t *testing.T) {
	l, group := fault.Wrap(sink{Link: newWire(t).a.host}), netip.MustParseAddr("239.1.2.3")
	expectErr(t, l.Join(group, 0), errors.ErrUnsupported)
	expectErr(t, l.Leave(group, 0), errors.ErrUnsupported)
}

func TestLoopedPacketTakesNoReorderedOnePastAnOutage(t *testing.T) {
	inBubble(t, "carrier", func(t *testing.T, w *wire) {
		w.add("reorder count=1")
		expect(t, w.pass(w.a, w.b, writes(1)...), "")
		w.add("carrier-loss")
		expect(t, w.pass(w.a, w.a, writes(2)...), "2")
		expect(t, w.b.arrived(), "")
	})
}

func TestBriefOutageStillKillsHeldGIDs(t *testing.T) {
	w := newWire(t)
	ref, err := w.a.table.Hold(2)
	expectErr(t, err, nil)
	w.a.Remove(w.add("link-down"))
	expect(t, w.a.state(), healthy)
	expect(t, ref.Valid(), false)
}

func TestOutageBeforeTheFirstEvents(t *testing.T) {
	w := newWire(t)
	w.a = &end{Link: fault.Wrap(w.a.host.Reopen()), table: gidtable.New()}
	w.add("link-down")
	expect(t, w.a.state(), "Disabled 192.0.2.1")
	w.a.Clear()
	expect(t, w.a.state(), healthy)
}

func TestResolveDuringOutages(t *testing.T) {
	inBubble(t, "carrier", func(t *testing.T, w *wire) {
		w.add("carrier-loss for=2s")
		expect(t, w.pass(w.a, w.a, writes(1)...), "1")
		start := time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := w.a.Resolve(ctx, addrA, addrB)
		expectErr(t, err, context.DeadlineExceeded)
		_, err = w.a.Resolve(t.Context(), addrA, addrB)
		expectErr(t, err, nil)
		expect(t, time.Since(start), 2*time.Second)

		w.add("carrier-loss")
		time.AfterFunc(time.Second, func() { w.a.Close() })
		_, err = w.a.Resolve(t.Context(), addrA, addrB)
		expectErr(t, err, net.ErrClosed)
	})
	inBubble(t, "another source", func(t *testing.T, w *wire) {
		other := netip.MustParsePrefix("192.0.2.9/16")
		w.a.host.AddAddr(other)
		w.a.state()
		w.add("addr-remove addr=192.0.2.1")
		for _, unchosen := range []netip.Addr{{}, netip.IPv4Unspecified()} {
			route, err := w.a.Resolve(t.Context(), unchosen, addrB)
			expectErr(t, err, nil)
			expect(t, route.Src, other.Addr())
		}
		_, err := w.a.Resolve(t.Context(), addrA, addrB)
		expectErr(t, err, link.ErrNoAddress)
	})
}

func TestCaptureShowsOnlyWhatIsTaken(t *testing.T) {
	for rule, want := range map[string]int{
		"link-down": 0, "ifdown": 0, "device-remove": 0, "link-down nth=3": 2, "delay nth=1 by=1s; link-down nth=4": 3,
		"carrier-loss": 4, "drop nth=2": 4, "duplicate": 4, "drop op=req": 4,
	} {
		inBubble(t, rule, func(t *testing.T, w *wire) {
			w.add(rule)
			capture, seen := link.NewCapture(w.a.Link), 0
			capture.Attach(func(link.Record) { seen++ })
			taken, _ := capture.Send(w.a.packets(w.b, writes(1, 2, 3, 4)...))
			expect(t, taken, want)
			expect(t, seen, want)
		})
	}
	inBubble(t, "refused by the interface below", func(t *testing.T, w *wire) {
		w.add("drop op=req")
		w.a.host.SetUp(false)
		capture := link.NewCapture(w.a.Link)
		capture.Attach(func(link.Record) { t.Error("the tap saw a packet") })
		_, err := capture.Send(w.a.packets(w.b, writes(1)...))
		expectErr(t, err, link.ErrDown)
	})
}
