package rxe_test

import (
	"context"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

var macA, macB, macC = roce.MAC{2, 9, 0, 0, 0, 0xa}, roce.MAC{2, 9, 0, 0, 0, 0xb}, roce.MAC{2, 9, 0, 0, 0, 0xc}

func TestEveryPathFollowsItsPeersMAC(t *testing.T) {
	move := func(s *script) {
		synctest.Wait()
		s.peer.SetMAC(macA)
		synctest.Wait()
	}
	t.Run("requester", func(t *testing.T) {
		scripted(t, rxe.RC, func(s *script) {
			move(s)
			s.post(s.qp, s.request(1, rxe.OpSend, 8))
			if len(s.drain()) != 1 || must(s.qp.Query()).AH.DestMAC != macA {
				s.t.Errorf("%d packets arrived, and the QP shows %v", len(s.got), must(s.qp.Query()).AH.DestMAC)
			}
		})
	})
	t.Run("responder", func(t *testing.T) {
		scripted(t, rxe.RC, func(s *script) {
			move(s)
			s.send(s.at(data(roce.WriteOnly, 0, 8), 0, 8))
			s.expectWire("ACK 0")
		})
	})
	t.Run("UC", func(t *testing.T) {
		scripted(t, rxe.UC, func(s *script) {
			move(s)
			s.post(s.qp, s.request(1, rxe.OpSend, 8))
			s.expectWire("UC_SEND_ONLY 0 [8]")
		})
	})
	t.Run("UD", func(t *testing.T) {
		scripted(t, rxe.UD, func(s *script) {
			datagram := data(roce.SendOnly.In(roce.ServiceUD), 0, 8)
			datagram.QKey, datagram.SrcQP = scriptQKey, scriptQPN
			s.postRecv(s.qp, 1, 0, 100)
			s.send(datagram)
			var handles []*rxe.AH
			for _, attr := range []rxe.AHAttr{
				{Dest: addr4(2), GIDIndex: ipv4Index},
				{Dest: addr6(2), GIDIndex: ipv6Index, DestMAC: s.header.SrcMAC},
				must(s.dev.Resolve(s.t.Context(), netip.Addr{}, addr4(2))),
				must(s.dev.ReplyAttr(s.expect(1, rxe.StatusSuccess), s.buf)),
			} {
				handles = append(handles, must(s.pd.CreateAH(s.t.Context(), attr)))
			}
			move(s)
			for i, ah := range handles {
				s.post(s.qp, rxe.SendWR{Op: rxe.OpSend, AH: ah, DestQP: scriptQPN, QKey: scriptQKey})
				if len(s.drain()) != 1 || ah.Attr().DestMAC != macA {
					s.t.Errorf("handle %d: %d datagrams arrived, and it shows %v", i, len(s.got), ah.Attr().DestMAC)
				}
			}
		})
	})
}

// tables is a link whose host has one gateway, as a test says.
type tables struct {
	link.Link
	notify func(link.RouteChange)

	mu            sync.Mutex
	gateway       netip.Addr // zero for no route
	mac           roce.MAC   // zero for no answer
	lookUps, uses int
	during        func() // runs in the next look-up, once that has its answer
	sent          []roce.MAC
}

func (l *tables) WatchRoutes(notify func(link.RouteChange)) { l.notify = notify }

func (l *tables) LookupRoute(src, _ netip.Addr, iface int, inUse bool) (link.Route, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.lookUps++; inUse {
		l.uses++
	}
	r := link.Route{Src: src, Interface: iface, NextHop: l.gateway, MAC: l.mac}
	if during := l.during; during != nil {
		l.during = nil
		during()
	}
	switch {
	case !l.gateway.IsValid():
		return link.Route{}, link.ErrNoRoute
	case r.MAC == roce.MAC{}:
		return r, link.ErrNoNeighbor
	}
	return r, nil
}

func (l *tables) Resolve(_ context.Context, src, dst netip.Addr) (link.Route, error) {
	return l.LookupRoute(src, dst, 0, true)
}

func (l *tables) Send(packets []link.Packet) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, p := range packets {
		l.sent = append(l.sent, p.Header.DstMAC)
	}
	return len(packets), nil
}

// routed is a device on tables, with a UD QP.
type routed struct {
	*host
	*tables
	qp *rxe.QP
}

func withGateway(t *testing.T, wrap func(*tables) link.Link, body func(r routed)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := routed{host: &host{t: t, wire: plugIn(link.NewNetwork(), 1), buf: make([]byte, 4096)}}
		r.tables = &tables{Link: r.wire, gateway: addr4(254), mac: macA}
		r.start(wrap(r.tables), rxe.Config{NoProbes: true})
		t.Cleanup(func() { check(t, r.dev.Close()) })
		r.qp = r.newQP(rxe.QPConfig{Type: rxe.UD})
		check(t, r.qp.Activate(scriptQKey))
		body(r)
	})
}

func watched(l *tables) link.Link { return l }

func far(n int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, byte(n >> 8), byte(n)}) }

func (r routed) handle(n int, mac, learned roce.MAC) *rxe.AH {
	defer synctest.Wait()
	return must(r.pd.CreateAH(r.t.Context(), rxe.AHAttr{Dest: far(n), GIDIndex: ipv4Index, DestMAC: mac, LearnedMAC: learned}))
}

// set changes the tables without telling the device.
func (r routed) set(gateway netip.Addr, mac roce.MAC) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.gateway, r.mac = gateway, mac
}

func (r routed) reroute(gateway netip.Addr, mac roce.MAC) {
	r.set(gateway, mac)
	r.notify(link.RouteChange{})
	synctest.Wait()
}

func (r routed) announce(mac roce.MAC) {
	r.notify(link.RouteChange{Interface: r.wire.Interface().Index, NextHop: addr4(254), MAC: mac})
}

// expectGoesTo sends a datagram and checks its MAC, which is zero if it must not leave.
func (r routed) expectGoesTo(ah *rxe.AH, want roce.MAC) {
	r.t.Helper()
	r.post(r.qp, rxe.SendWR{Op: rxe.OpSend, AH: ah, DestQP: scriptQPN})
	r.expect(0, rxe.StatusSuccess)
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	if got := append(r.sent, roce.MAC{})[0]; got != want {
		r.t.Fatalf("the datagram went to %v, want %v", got, want)
	}
	r.sent = nil
}

func (r routed) expectLookUps(all, inUse int) {
	r.t.Helper()
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.lookUps != all || r.uses != inUse {
		r.t.Fatalf("%d look-ups, %d of them for a use; want %d and %d", r.lookUps, r.uses, all, inUse)
	}
	r.lookUps, r.uses = 0, 0
}

func TestNextHopsCostLittle(t *testing.T) {
	const destinations = 200
	withGateway(t, watched, func(r routed) {
		var handles []*rxe.AH
		for i := range 5 * destinations {
			handles = append(handles, r.handle(i%destinations, macA, macA))
		}
		r.expectLookUps(destinations, 0)
		time.Sleep(time.Hour)
		r.set(addr4(254), macB)
		r.announce(macB)
		r.expectLookUps(0, 0)
		for range 300 {
			r.expectGoesTo(handles[7], macB)
			time.Sleep(10*time.Millisecond - 1)
		}
		r.expectLookUps(3, 3)
		r.reroute(addr4(253), macC)
		r.expectLookUps(destinations, 0)
		r.announce(macA) // of the former gateway
		for _, ah := range handles {
			if got := ah.Attr().DestMAC; got != macC {
				r.t.Fatalf("after the route changed, a handle has %v", got)
			}
			check(r.t, ah.Close())
		}
		r.reroute(addr4(254), macA)
		r.expectLookUps(0, 0)
	})
}

func TestChosenMACStays(t *testing.T) {
	withGateway(t, watched, func(r routed) {
		chosen, learned := r.handle(1, macC, roce.MAC{}), r.handle(1, macC, macC)
		r.expectGoesTo(learned, macA)
		for _, mac := range []roce.MAC{macB, {}} {
			r.reroute(addr4(254), mac)
			r.expectGoesTo(chosen, macC)
			r.expectGoesTo(learned, macB)
		}
		r.expectGoesTo(r.handle(1, macC, macC), macC) // a frame's source is newer than what the host has forgotten
		r.reroute(netip.Addr{}, roce.MAC{})
		r.expectGoesTo(chosen, macC)
		r.expectGoesTo(r.handle(2, macC, macC), macC)
	})
}

func TestChangeDuringALookUpIsKept(t *testing.T) {
	withGateway(t, watched, func(r routed) {
		r.during = func() { r.announce(macB) }
		if got := r.handle(1, macA, macA).Attr().DestMAC; got != macB {
			r.t.Errorf("the handle has %v", got)
		}
	})
}

func TestRemovedRouteStopsPackets(t *testing.T) {
	withGateway(t, watched, func(r routed) {
		ah, qp := r.handle(1, macA, macA), r.newQP(rxe.QPConfig{})
		check(r.t, qp.Connect(r.t.Context(), must(qp.Endpoint(ipv4Index)), rxe.Endpoint{GID: far(1), QPN: scriptQPN}))
		r.reroute(netip.Addr{}, roce.MAC{})
		r.expectGoesTo(ah, roce.MAC{})
		r.expectDrops("no_route", 1)
		r.post(qp, rxe.SendWR{ID: 1})
		r.expect(1, rxe.StatusRetryExceeded, "no route")
		r.reroute(addr4(254), macB)
		r.expectGoesTo(ah, macB)
	})
}

func TestPacketsForADownInterfaceAreLeftToTheLink(t *testing.T) {
	withGateway(t, watched, func(r routed) {
		ah := r.handle(1, macA, macA)
		r.wire.SetUp(false)
		r.reroute(netip.Addr{}, roce.MAC{})
		r.expectGoesTo(ah, macA)
		r.expectDrops("no_route", 0)
	})
}

func TestLinkWithoutNotificationsIsAskedWhileInUse(t *testing.T) {
	withGateway(t, func(l *tables) link.Link { return struct{ link.Link }{l} }, func(r routed) {
		ah := r.handle(1, macA, macA)
		r.set(addr4(254), macB)
		r.expectGoesTo(ah, macA)
		r.expectGoesTo(ah, macB)
	})
}
