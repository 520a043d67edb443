package cm_test

import (
	"errors"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

var ap = netip.MustParseAddrPort

func TestBindConflicts(t *testing.T) {
	reuse := func(id *cm.ID) { check(id.SetReuseAddr(true)) }
	v6Only := func(id *cm.ID) { check(id.SetV6Only(true)) }
	plain := func(*cm.ID) {}
	for _, c := range []struct {
		first, second string
		option        func(*cm.ID)
		want          error
	}{
		{"192.0.2.1:1", "192.0.2.1:1", plain, cm.ErrAddrInUse},
		{"192.0.2.1:1", "192.0.2.1:2", plain, nil},
		{"192.0.2.1:1", "127.0.0.1:1", plain, nil},
		{"192.0.2.1:1", "[::ffff:192.0.2.1]:1", plain, cm.ErrAddrInUse},
		{"192.0.2.1:1", "0.0.0.0:1", plain, cm.ErrAddrInUse},
		{"0.0.0.0:1", "192.0.2.1:1", plain, cm.ErrAddrInUse},
		{"0.0.0.0:1", "[2001:db8::1]:1", plain, nil},
		{"0.0.0.0:1", "[::]:1", plain, cm.ErrAddrInUse},
		{"[::]:1", "0.0.0.0:1", v6Only, nil},
		{"[::]:1", "[::]:1", v6Only, cm.ErrAddrInUse},
		{"0.0.0.0:1", "0.0.0.0:1", reuse, nil},
		{"0.0.0.0:0", "0.0.0.0:0", plain, nil},
		{"0.0.0.0:1", "192.0.2.2:2", plain, cm.ErrAddrNotAvailable},
	} {
		inWorld(t, func(w *world, a, _ *host) {
			first, second := a.id(), a.id()
			c.option(first)
			c.option(second)
			check(first.Bind(ap(c.first)))
			if err := second.Bind(ap(c.second)); !errors.Is(err, c.want) {
				w.t.Errorf("binding %s after %s: got %v, want %v", c.second, c.first, err, c.want)
			}
			check(a.udID().Bind(first.LocalAddr())) // another port space
		})
	}
}

func TestSharedPortCannotListen(t *testing.T) {
	inWorld(t, func(w *world, a, _ *host) {
		ids := []*cm.ID{a.id(), a.id(), a.id()}
		for _, id := range ids {
			check(id.SetReuseAddr(true))
		}
		check(errors.Join(ids[0].Bind(a.at(1)), ids[1].Bind(a.at(1))))
		fails(w.t, ids[0].Listen(0), cm.ErrAddrInUse, "192.0.2.1:1")
		check(errors.Join(ids[1].Close(), ids[0].Listen(0)))
		fails(w.t, ids[2].Bind(a.at(1)), cm.ErrAddrInUse, "")
	})
}

func TestOnlyOutgoingIDsShareEphemeralPorts(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		a := w.host(quiet)
		defer a.queue.Close()
		outgoing := a.route(a.id(), a.at(port))
		seen := map[uint16]bool{outgoing.LocalAddr().Port(): true}
		for range 28231 {
			id := must(a.NewID(a.queue))
			check(id.Bind(netip.AddrPort{}))
			if p := id.LocalAddr().Port(); seen[p] || p < 32768 || p > 60999 {
				w.t.Fatalf("got port %d", p)
			}
			seen[id.LocalAddr().Port()] = true
		}
		fails(w.t, a.id().Bind(netip.AddrPort{}), cm.ErrAddrInUse, "every ephemeral port")
		equal(w.t, "the shared port", a.route(a.id(), a.at(port)).LocalAddr(), outgoing.LocalAddr())
	})
}

func TestFallbackListenerGivesWay(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		fallback := b.id()
		check(fallback.SetFallback(true))
		b.listen(fallback)
		taker := func(dst netip.AddrPort) *cm.ID {
			id := a.connecting(dst)
			defer id.Close()
			e := b.next(cm.EventConnectRequest)
			check(e.ID.Close())
			a.next(cm.EventRejected)
			return e.Listener
		}
		equal(w.t, "the first taker", taker(b.at(port)), fallback)

		own := b.id()
		check(own.Bind(b.at(port)))
		a.connecting(b.at(port))
		a.after(0, cm.EventRejected, 8)
		check(own.Listen(0))
		equal(w.t, "the taker beside a listener", taker(b.at(port)), own)
		equal(w.t, "the taker of another address", taker(ap("[2001:db8::2]:7174")), fallback)
		check(own.Close())
		equal(w.t, "the last taker", taker(b.at(port)), fallback)
	})
}

func TestListenerAtAnotherAddress(t *testing.T) {
	for _, bound := range []string{"127.0.0.1:7174", "[2001:db8::2]:7174"} {
		inWorld(t, func(_ *world, a, b *host) {
			id := b.id()
			check(errors.Join(id.Bind(ap(bound)), id.Listen(0)))
			a.connecting(b.at(port))
			a.after(0, cm.EventRejected, 28)
		})
	}
}

func TestWrongCallsChangeNothing(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		t, id := w.t, a.id()
		second := func(_ any, err error) error { return err }
		fails(t, second(a.NewID(b.queue)), cm.ErrInvalid, "this manager's NewQueue")
		fails(t, second(a.NewIDIn(a.queue, mad.PortSpaceTCP, rxe.UD)), cm.ErrInvalid, "tcp does not take")
		fails(t, second(a.NewIDIn(a.queue, 7, rxe.RC)), cm.ErrInvalid, "no port space")
		fails(t, second(cm.New(cm.Config{}, a.dev)), rxe.ErrBusy, "one connection manager")
		fails(t, a.RemoveDevice(b.dev), cm.ErrNoDevice, "")
		fails(t, id.ResolveRoute(), cm.ErrState, "ADDR_RESOLVED")
		fails(t, id.Connect(nil), cm.ErrState, "ResolveRoute first, and the ID is in IDLE")
		fails(t, second(id.CreateQP(a.verbs())), cm.ErrState, "resolved")
		fails(t, id.ResolveAddr(a.at(0), ap("[2001:db8::2]:1"), 0), cm.ErrInvalid, "different IP versions")
		fails(t, id.ResolveAddr(ap("127.0.0.1:0"), b.at(port), 0), cm.ErrInvalid, "loopback")
		fails(t, id.ResolveAddr(netip.AddrPort{}, netip.AddrPort{}, 0), cm.ErrInvalid, "no address")
		fails(t, id.SetACKTimeout(32), cm.ErrInvalid, "0 to 31")

		a.route(id, b.at(port))
		for _, err := range []error{
			id.Bind(a.at(1)), id.Listen(0), id.SetV6Only(true), id.Accept(nil), id.Reject(nil), id.Establish(), id.Notify(), id.Disconnect(),
		} {
			fails(t, err, cm.ErrState, "the ID is in ROUTE_RESOLVED")
		}
		fails(t, id.Connect(nil), cm.ErrInvalid, "CreateQP first")
		fails(t, second(id.CreateQP(b.verbs())), cm.ErrInvalid, "of the ID's device")
		a.withQP(id)
		fails(t, second(id.CreateQP(a.verbs())), cm.ErrState, "already has QP")
		_, _, err := id.InitQPAttr(rxe.StateRTR)
		fails(t, err, cm.ErrState, "RTR needs the peer's")
		fails(t, id.Connect(&cm.ConnParam{PrivateData: make([]byte, 57)}), cm.ErrInvalid, "at most 56 bytes")
		fails(t, id.Connect(&cm.ConnParam{InitiatorDepth: 129}), cm.ErrInvalid, "at most 128")

		b.listen(b.id())
		check(id.Connect(&cm.ConnParam{PrivateData: make([]byte, 56)}))
		child := b.withQP(b.own(b.next(cm.EventConnectRequest).ID))
		fails(t, child.Accept(&cm.ConnParam{PrivateData: make([]byte, 197)}), cm.ErrInvalid, "at most 196 bytes")
		fails(t, child.Reject(make([]byte, 149)), cm.ErrInvalid, "at most 148 bytes")
		check(child.Accept(&cm.ConnParam{PrivateData: make([]byte, 196)}))
		fails(t, child.Accept(nil), cm.ErrState, "neither answered")
		a.next(cm.EventEstablished)
		b.next(cm.EventEstablished)
		talk(t, id.QP(), child.QP())

		check(errors.Join(id.Close(), id.Close()))
		fails(t, id.Disconnect(), cm.ErrClosed, "the ID is closed")
	})
}

// This is how librdmacm drives an ID.
func TestCallerManagedQP(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		move := func(id *cm.ID, qp *rxe.QP, states ...rxe.State) {
			for _, state := range states {
				attr, mask, err := id.InitQPAttr(state)
				check(errors.Join(err, qp.Modify(w.t.Context(), attr, mask)))
				equal(w.t, "the mask", mask, map[rxe.State]rxe.QPAttrMask{rxe.StateInit: 0x39, rxe.StateRTR: 0x129181, rxe.StateRTS: 0x12e01}[state])
			}
		}
		create := func(h *host) *rxe.QP {
			pd, cfg := h.verbs()
			return must(pd.CreateQP(cfg))
		}
		b.listen(b.id())
		active, activeQP := a.id(), create(a)
		check(errors.Join(active.SetACKTimeout(12), active.SetMinRNRTimer(3)))
		move(a.route(active, b.at(port)), activeQP, rxe.StateInit)
		equal(w.t, "the route", [3]any{active.Route().LocalGID, active.Route().AH.Dest, active.Route().MTU}, [3]any{a.addr, b.addr, roce.MTU(1024)})
		check(active.Connect(&cm.ConnParam{QPN: activeQP.Num(), SRQ: true, RetryCount: 7}))

		request, passiveQP := b.next(cm.EventConnectRequest), create(b)
		equal(w.t, "the peer's QP", [2]any{request.Param.QPN, request.Param.SRQ}, [2]any{activeQP.Num(), true})
		move(b.own(request.ID), passiveQP, rxe.StateInit, rxe.StateRTR, rxe.StateRTS)
		check(request.ID.Accept(&cm.ConnParam{QPN: passiveQP.Num()}))

		a.next(cm.EventConnectResponse)
		move(active, activeQP, rxe.StateInit, rxe.StateRTR, rxe.StateRTS)
		synctest.Wait()
		equal(w.t, "b's events before Establish", b.queue.Len(), 0)
		check(active.Establish())
		b.next(cm.EventEstablished)
		talk(w.t, activeQP, passiveQP)
		info := must(activeQP.Query())
		equal(w.t, "the options", [2]int{int(info.Timeout), int(info.MinRNRTimer)}, [2]int{12, 3})
	})
}

func TestQueue(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		listener := b.listen(b.id())
		a.connecting(b.at(port))
		<-b.queue.Ready()

		old, gained := b.queue, 0
		b.queue = b.NewQueue()
		private.Of(b.queue).ActAsChannel(func(waiting int, _ bool) { gained = waiting })
		check(listener.Migrate(b.queue))
		equal(w.t, "the lengths and notifications", [3]int{old.Len(), b.queue.Len(), gained}, [3]int{0, 1, 1})
		b.accepting()
		a.next(cm.EventEstablished)
		b.next(cm.EventEstablished)
		select {
		case <-b.queue.Ready():
			w.t.Error("an empty queue is ready")
		default:
		}

		a.connecting(b.at(port))
		synctest.Wait()
		check(listener.Close())
		equal(w.t, "the length without the listener", b.queue.Len(), 0)
		a.after(0, cm.EventRejected, 28)

		time.AfterFunc(time.Second, func() { b.queue.Close() })
		_, err := b.queue.Get(w.t.Context())
		fails(w.t, err, cm.ErrClosed, "the event queue is closed")
		a.after(0, cm.EventDisconnected, 0)
		equal(w.t, "b's IDs", len(b.IDs()), 0)
	})
}

func TestDatagramServiceAndMulticast(t *testing.T) {
	for _, c := range [][2]string{{"192.0.2.2:7174", "239.1.2.3"}, {"[2001:db8::2]:7174", "ff0e::123"}} {
		inWorld(t, func(w *world, a, b *host) {
			b.listen(b.udID())
			client := a.withQP(a.route(a.udID(), ap(c[0])))
			check(client.Connect(&cm.ConnParam{PrivateData: []byte("hi")}))
			request := b.next(cm.EventConnectRequest)
			equal(w.t, "the request's data", [2]any{text(request.Param.PrivateData), len(request.Param.PrivateData)}, [2]any{"hi", 180})
			server := b.withQP(b.own(request.ID))
			check(server.Accept(&cm.ConnParam{PrivateData: []byte("ho")}))
			found := a.next(cm.EventEstablished)
			equal(w.t, "the answer's data", text(found.Param.PrivateData), "ho")

			mr := must(server.QP().PD().RegisterMR(make([]byte, 64), rxe.AccessLocalWrite))
			defer mr.Close()
			arrives := func(to cm.Destination) bool {
				ah := must(client.QP().PD().CreateAH(w.t.Context(), to.AH))
				defer ah.Close()
				check(server.QP().PostRecv(rxe.RecvWR{SGL: []rxe.SGE{mr.SGE(0, 64)}}))
				check(client.QP().PostSend(rxe.SendWR{Op: rxe.OpSend, Inline: []byte("x"), AH: ah, DestQP: to.QPN, QKey: to.QKey}))
				synctest.Wait()
				return must(server.QP().Config().RecvCQ.Poll(make([]rxe.WC, 2))) == 1
			}
			equal(w.t, "whether a datagram arrives", arrives(found.UD), true)

			group := netip.MustParseAddr(c[1])
			check(errors.Join(server.JoinMulticast(group, cm.JoinFull), client.JoinMulticast(group, cm.JoinSendOnly)))
			fails(w.t, server.JoinMulticast(group, cm.JoinFull), cm.ErrAddrInUse, "already joined")
			fails(w.t, server.JoinMulticast(b.addr, cm.JoinFull), cm.ErrInvalid, "not a multicast group")
			joined := a.next(cm.EventMulticastJoin)
			equal(w.t, "the group", joined.Group, group)
			equal(w.t, "whether multicast arrives", arrives(joined.UD), true)
			check(server.LeaveMulticast(group))
			equal(w.t, "whether it arrives after leaving", arrives(joined.UD), false)
			fails(w.t, server.LeaveMulticast(group), cm.ErrAddrNotAvailable, "not joined")
			b.silent() // leaving withdrew the event

			check(a.route(a.udID(), ap(c[0])).Connect(nil))
			check(b.own(b.next(cm.EventConnectRequest).ID).Reject([]byte("no")))
			equal(w.t, "the refusal's data", text(a.after(0, cm.EventUnreachable, 2).Param.PrivateData), "no")
		})
	}
}

func TestSeveralDevices(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		a.serve(":7174", cm.ListenConfig{})
		b.serve(":7174", cm.ListenConfig{})
		far := link.NewNetwork()
		second := must(rxe.New(far.AddHost("eth9", netip.MustParsePrefix("198.51.100.1/24")), rxe.Config{Name: "rxe1"}))
		third := must(rxe.New(far.AddHost("c", netip.MustParsePrefix("198.51.100.2/24")), rxe.Config{}))
		c := must(cm.New(cm.Config{}, third))
		defer func() { check(errors.Join(c.Close(), third.Close(), a.RemoveDevice(second), second.Close())) }()
		(&host{Manager: c, t: w.t}).serve(":7174", cm.ListenConfig{})
		check(a.AddDevice(second))
		equal(w.t, "the number of devices", len(a.Devices()), 2)

		for _, hop := range []struct {
			from    *cm.Manager
			address string
			via     *rxe.Device
		}{
			{a.Manager, "192.0.2.2:7174", a.dev}, {a.Manager, "198.51.100.2:7174", second},
			{a.Manager, "198.51.100.1:7174", second}, {c, "198.51.100.1:7174", third},
		} {
			conn := must(hop.from.Dial(w.t.Context(), hop.address, cm.ConnConfig{}))
			equal(w.t, "the device for "+hop.address, conn.Device(), hop.via)
			check(conn.Close())
		}
		pd, _ := a.verbs()
		_, err := a.Dial(w.t.Context(), "198.51.100.2:7174", cm.ConnConfig{PD: pd})
		fails(w.t, err, link.ErrNoRoute, "")
	})
}

func TestLifecycleTrace(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		b.untidy = true
		listener := b.listen(b.id())
		active, passive := connect(a, b)
		check(active.Disconnect())
		b.next(cm.EventDisconnected)
		check(passive.Disconnect())
		a.next(cm.EventDisconnected)
		check(active.Close())
		var story []string
		for _, e := range a.traced(trace.ObjectCreate, trace.ObjectDestroy) {
			if e.Object.Kind == trace.KindID {
				story = append(story, e.State)
				fails(w.t, errors.New(e.Site), nil, "_test.go:")
			}
		}
		equal(w.t, "the ID's story", [2]string(story), [2]string{"", "TIMEWAIT"})

		check(b.Close())
		equal(w.t, "the leaked IDs", len(b.traced(trace.ObjectLeak)), 2)
		fails(w.t, listener.Listen(0), cm.ErrClosed, "")
		_, err := b.NewID(b.NewQueue())
		fails(w.t, err, cm.ErrClosed, "the connection manager is closed")
	})
}

func TestUnreadFailuresAreBounded(t *testing.T) {
	inWorld(t, func(w *world, a, _ *host) {
		id := a.id()
		resolve := func() error {
			defer synctest.Wait()
			return id.ResolveAddr(netip.AddrPort{}, ap("198.51.100.1:1"), 0)
		}
		for range 16 {
			check(resolve())
		}
		fails(w.t, resolve(), cm.ErrState, "take them before calling ResolveAddr again")
		a.next(cm.EventAddrError)
		check(resolve())
	})
}

func TestUnreadMulticastFailuresAreBounded(t *testing.T) {
	inWorld(t, func(w *world, a, _ *host) {
		id := a.udID()
		check(id.Bind(a.at(0)))
		a.withQP(id)
		a.wire.FlushAddrs() // so that the QP cannot be attached
		a.sync()
		join := func() error { return id.JoinMulticast(netip.MustParseAddr("239.1.2.3"), cm.JoinFull) }
		for range 16 {
			check(join())
		}
		fails(w.t, join(), cm.ErrState, "take them before calling JoinMulticast again")
		a.next(cm.EventMulticastError)
		check(join())
	})
}

func TestFailedResolveAddrLeavesAnOrdinaryID(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		b.serve(":7174", cm.ListenConfig{Fallback: true})
		id := b.id()
		fails(w.t, id.ResolveAddr(ap("192.0.2.99:0"), a.at(1), 0), cm.ErrAddrNotAvailable, "")
		check(id.Bind(b.at(port))) // takes the port from the fallback, as an outgoing ID would not
		a.connecting(b.at(port))
		a.after(0, cm.EventRejected, 8)
	})
}

func TestManagerCloseFinishesAQueueThatIsClosing(t *testing.T) {
	const connections = 130 // more than go before the first pause
	for name, c := range map[string]struct {
		end   func(*cm.Queue)
		leaks int
	}{
		"Close":   {func(q *cm.Queue) { check(q.Close()) }, 0},
		"Abandon": {func(q *cm.Queue) { private.Of(q).Abandon() }, connections},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world, a, b *host) {
				a.untidy = true
				b.wire.Close() // so that no request is answered
				q := a.NewQueue()
				for range connections {
					id := a.route(must(a.NewID(a.queue)), b.at(port))
					check(errors.Join(id.Migrate(q), id.Connect(&cm.ConnParam{QPN: 17})))
				}
				go c.end(q)
				_, err := q.Get(w.t.Context())
				fails(w.t, err, cm.ErrClosed, "the event queue")
				check(a.Close())
				time.Sleep(time.Second)
				equal(w.t, "the IDs reported as leaked", len(a.traced(trace.ObjectLeak)), c.leaks)
			})
		})
	}
}
