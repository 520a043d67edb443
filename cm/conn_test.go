package cm_test

import (
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestWhereItRuns(t *testing.T) {
	for _, c := range []struct {
		address, client string
		self            bool
	}{
		{"192.0.2.2:7174", "192.0.2.1", false},
		{"[2001:db8::2]:7174", "2001:db8::1", false},
		{"[fe80::b%eth1]:7174", "", false},
		{"10.0.0.2:7174", "10.0.0.1", false}, // a VLAN
		{"192.0.2.1:7174", "192.0.2.1", true},
		{"127.0.0.1:7174", "127.0.0.1", true},
		{"[::1]:7174", "::1", true},
		{"0.0.0.0:7174", "127.0.0.1", true},
	} {
		t.Run(c.address, func(t *testing.T) {
			inWorld(t, func(w *world, a, b *host) {
				a.wire.AddVLAN(100, netip.MustParsePrefix("10.0.0.1/24"))
				b.wire.AddVLAN(100, netip.MustParsePrefix("10.0.0.2/24"))
				b.wire.AddAddr(netip.MustParsePrefix("fe80::b/64"))
				synctest.Wait()
				if c.self {
					b = a
				}
				if c.client == "" {
					c.client = gidtable.DefaultGID(a.wire.Interface().MAC).WithZone("eth2").String()
				}
				client, server := pair(a, b, c.address, cm.ConnConfig{PrivateData: []byte("hi")}, cm.ConnConfig{PrivateData: []byte("ho")})
				talk(w.t, client.QP(), server.QP())
				equal(w.t, "the client, as the server sees it", server.RemoteAddr().Addr().String(), c.client)
				equal(w.t, "its port", server.RemoteAddr().Port(), client.LocalAddr().Port())
				equal(w.t, "the private data", text(server.PrivateData())+text(client.PrivateData()), "hiho")
			})
		})
	}
}

func TestConnConfig(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		a.wire.SetMTU(9000)
		b.wire.SetMTU(9000)
		synctest.Wait()
		pd, qp := a.verbs()
		client, server := pair(a, b, "192.0.2.2:7174", cm.ConnConfig{
			LocalAddr: a.at(4000), PD: pd, QP: qp, TOS: 0x20, ACKTimeout: 10,
			ResponderResources: -1, InitiatorDepth: 4, RetryCount: 2, RNRRetryCount: -1,
		}, cm.ConnConfig{MinRNRTimer: 1})
		equal(w.t, "the client's objects", [3]any{client.PD(), client.CQ(), client.SendCQ()}, [3]any{pd, qp.RecvCQ, qp.SendCQ})
		equal(w.t, "the client's address", server.RemoteAddr(), a.at(4000))
		describe := func(c *cm.Conn) [7]int {
			q := must(c.QP().Query())
			return [7]int{q.MaxRdAtomic, q.MaxDestRdAtomic, q.RetryCount, q.RNRRetry, int(q.MinRNRTimer), int(q.AH.TrafficClass), int(q.PathMTU)}
		}
		equal(w.t, "the client's QP", describe(client), [7]int{4, 0, 2, 7, 12, 0x20, 4096})
		equal(w.t, "the server's QP", describe(server), [7]int{0, 4, 2, 0, 1, 0x20, 4096})
		equal(w.t, "the client's timeout", must(client.QP().Query()).Timeout, 10)
		check(client.Close())
		must(qp.SendCQ.Poll(make([]rxe.WC, 1))) // still the caller's

		uc := cm.ConnConfig{QP: rxe.QPConfig{Type: rxe.UC}}
		client, server = pair(a, b, "192.0.2.2:7174", uc, uc)
		talk(w.t, client.QP(), server.QP())
	})
}

func TestDialErrors(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		dial := func(address string, cfg cm.ConnConfig) error {
			ctx, cancel := context.WithTimeout(w.t.Context(), 5*time.Second)
			defer cancel()
			_, err := a.Dial(ctx, address, cfg)
			return err
		}
		const server = "192.0.2.2:7174"
		var none cm.ConnConfig
		fails(w.t, dial("192.0.2.2", none), cm.ErrInvalid, "such as 192.0.2.2:7174")
		fails(w.t, dial("192.0.2.2:70000", none), cm.ErrInvalid, "0 to 65535")
		fails(w.t, dial(server, cm.ConnConfig{RetryCount: 8}), cm.ErrInvalid, "at most 7")
		fails(w.t, dial(server, cm.ConnConfig{PrivateData: make([]byte, 57)}), cm.ErrInvalid, "at most 56")
		fails(w.t, dial(server, cm.ConnConfig{QP: rxe.QPConfig{SendDepth: -1}}), cm.ErrInvalid, "SendDepth")
		fails(w.t, dial(server, cm.ConnConfig{Setup: func(*cm.Conn) error { return errors.ErrUnsupported }}), errors.ErrUnsupported, "")
		fails(w.t, dial("198.51.100.1:7174", none), link.ErrNoRoute, "cannot reach 198.51.100.1")
		fails(w.t, dial("192.0.2.99:7174", none), link.ErrNoNeighbor, "")
		fails(w.t, dial(server, none), nil, "rejected by 192.0.2.2:7174: nothing listens on that port (reason 8)")

		l := must(b.Listen(server, cm.ListenConfig{}))
		defer l.Close()
		err := dial(server, none)
		fails(w.t, err, context.DeadlineExceeded, "2 tries in 5s; the peer has it, but its program has not decided")
		if timeout, ok := errors.AsType[*cm.TimeoutError](err); !ok || timeout.Message != mad.AttrREQ {
			w.t.Errorf("the error is %#v", err)
		}

		fails(w.t, dial(server, cm.ConnConfig{ECE: mad.ECE{VendorID: 1 << 24}}), cm.ErrInvalid, "only 24 bits")
		b.fault("drop op=req")
		fails(w.t, dial(server, none), context.DeadlineExceeded, "nothing blocks UDP port 4791")
		a.fault("carrier-loss op=req")
		fails(w.t, dial(server, none), context.DeadlineExceeded, "eth1 has no carrier")

		empty := must(cm.New(cm.Config{}))
		defer empty.Close()
		_, err = empty.Dial(w.t.Context(), server, none)
		fails(w.t, err, cm.ErrNoDevice, "")
	})
}

func TestEndOfAConnection(t *testing.T) {
	for name, c := range map[string]struct {
		end  func(a, b *host, client *cm.Conn)
		want error
	}{
		"the peer closes":           {func(_, _ *host, c *cm.Conn) { check(c.Close()) }, cm.ErrDisconnected},
		"its first DREQ is lost":    {func(a, _ *host, c *cm.Conn) { a.fault("drop op=dreq count=1"); check(c.Close()) }, cm.ErrDisconnected},
		"the peer's manager closes": {func(a, _ *host, _ *cm.Conn) { a.untidy = true; check(a.Close()) }, cm.ErrDisconnected},
		"the manager closes":        {func(_, b *host, _ *cm.Conn) { b.untidy = true; check(b.Close()) }, cm.ErrClosed},
		"the interface goes":        {func(_, b *host, _ *cm.Conn) { b.wire.Remove() }, cm.ErrNoDevice},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world, a, b *host) {
				s := session{receives: 1}
				client, server := pair(a, b, "192.0.2.2:7174", cm.ConnConfig{}, cm.ConnConfig{Setup: s.setup})
				equal(w.t, "the error while connected", server.Err(), nil)
				c.end(a, b, client)
				equal(w.t, "the receive's status", completion(w.t, server.CQ()).Status, rxe.StatusFlushed)
				<-server.Done()
				fails(w.t, server.Err(), c.want, "")
			})
		})
	}
}

func TestCloseWaitsForAHandler(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		var handled atomic.Int32
		cq := must(a.dev.CreateCQEx(rxe.CQConfig{Handler: func(rxe.WC) {
			time.Sleep(time.Second)
			handled.Add(1)
		}}))
		defer cq.Close()
		s := session{receives: 3}
		client, _ := pair(a, b, "192.0.2.2:7174", cm.ConnConfig{QP: rxe.QPConfig{RecvCQ: cq}, Setup: s.setup}, cm.ConnConfig{})
		check(client.Close())
		equal(w.t, "the flushes handled", handled.Load(), 3)
		_, err := client.RegisterMR(nil, 0)
		fails(w.t, err, cm.ErrClosed, "the connection is closed")
	})
}

func TestAcceptOutlivesBadPeers(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		setupErr := errors.ErrUnsupported
		l := must(b.Listen(":7174", cm.ListenConfig{Conn: cm.ConnConfig{Setup: func(*cm.Conn) error { return setupErr }}}))
		p := w.peer(b)
		p.send(p.req())
		_, err := l.Accept(w.t.Context())
		fails(w.t, err, errors.ErrUnsupported, "preparing the connection from 192.0.2.3:50000")
		equal(w.t, "the reason", expect[*mad.REJ](p).Reason, mad.RejectConsumer)

		setupErr = nil
		p.send(p.req()) // never confirms
		start := time.Now()
		a.connecting(b.at(port))
		conn := must(l.Accept(w.t.Context()))
		defer conn.Close()
		equal(w.t, "the client and its wait", [2]any{conn.RemoteAddr().Addr(), time.Since(start)}, [2]any{a.addr, time.Duration(0)})
		expect[*mad.REP](p)

		time.AfterFunc(time.Second, func() { l.Close() })
		_, err = l.Accept(w.t.Context())
		fails(w.t, err, cm.ErrClosed, "the listener is closed")
		expect[*mad.REJ](p)
	})
}

func TestRequest(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		l := must(h.Listen(":0", cm.ListenConfig{}))
		defer l.Close()
		req := p.req()
		req.ServiceID = mad.NewServiceID(mad.PortSpaceTCP, l.Addr().Port())
		p.send(req)
		r := must(l.Next(h.t.Context()))
		equal(h.t, "the request", [2]any{r.LocalAddr(), r.Device()}, [2]any{h.at(l.Addr().Port()), h.dev})
		_, err := r.Accept(h.t.Context(), cm.ConnConfig{})
		fails(h.t, err, nil, "no answer from 192.0.2.2:50000 to the connection reply: 16 tries in 1m5.536s")
		fails(h.t, r.Reject(nil), cm.ErrState, "answered already")

		// A client whose RTU is lost may send, and leave, before the server knows of it.
		p.inbox = p.collect()[:0]
		p.send(req)
		r = must(l.Next(h.t.Context()))
		go func() {
			time.Sleep(time.Second)
			rep := expect[*mad.REP](p)
			p.inject(mad.MAD{Message: &mad.DREQ{LocalID: peerID, RemoteID: rep.LocalID, RemoteQPN: rep.QPN}}.Append(nil))
		}()
		conn := must(r.Accept(h.t.Context(), cm.ConnConfig{}))
		fails(h.t, conn.Err(), cm.ErrDisconnected, "")
		expect[*mad.DREP](p)
		check(conn.Close())
	})
}

func TestListenerLosesItsDevice(t *testing.T) {
	inWorld(t, func(w *world, a, _ *host) {
		bound, wildcard := must(a.Listen("192.0.2.1:1", cm.ListenConfig{})), must(a.Listen(":2", cm.ListenConfig{}))
		errs := make(chan error)
		for _, l := range []*cm.Listener{bound, bound, bound, wildcard} {
			go func() {
				_, err := l.Accept(w.t.Context())
				errs <- err
			}()
		}
		synctest.Wait()
		a.wire.Remove()
		for range 4 {
			fails(w.t, <-errs, cm.ErrNoDevice, "was removed")
		}
		check(errors.Join(bound.Close(), wildcard.Close()))
	})
}

func TestAnswersGoToTheFramesSender(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		p.header.Src = netip.MustParseAddr("203.0.113.9") // behind a router, to which h has no route
		repSent(h, p)
		equal(h.t, "the next hop", p.seen.DstMAC, p.header.SrcMAC)
	})
}

// A request whose device closes while it is being prepared is no error of a
// listener that has other devices, or may get them.
func TestAcceptOutlivesADeviceThatClosesDuringSetup(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		b.untidy = true
		check(b.AddDevice(w.spareDevice()))
		l := must(b.Listen(":7174", cm.ListenConfig{Conn: cm.ConnConfig{Setup: func(c *cm.Conn) error {
			check(b.dev.Close())
			_, err := c.RegisterMR(make([]byte, 8), 0)
			return err
		}}}))
		defer l.Close()
		a.connecting(b.at(port))
		ctx, cancel := context.WithTimeout(w.t.Context(), time.Second)
		defer cancel()
		_, err := l.Accept(ctx)
		fails(w.t, err, context.DeadlineExceeded, "")
	})
}

func (w *world) spareDevice() *rxe.Device {
	wire, _ := w.plug()
	dev := must(rxe.New(wire, rxe.Config{}))
	w.t.Cleanup(func() { dev.Close() })
	return dev
}

func TestFlushedRequestsSayThatThePeerDisconnected(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		client, server := pair(a, b, "192.0.2.2:7174", cm.ConnConfig{}, cm.ConnConfig{})
		check(server.Close())
		<-client.Done()
		check(client.QP().PostRecv(rxe.RecvWR{}))
		wc := make([]rxe.WC, 1)
		must(client.CQ().Poll(wc))
		equal(w.t, "the error", wc[0].Err.Error(), "request flushed: disconnected from 192.0.2.2:7174")
	})
}

// Setup sees a connection that may never send its request.
func TestConnOfAFailedDial(t *testing.T) {
	inWorld(t, func(w *world, a, _ *host) {
		var kept *cm.Conn
		_, err := a.Dial(w.t.Context(), "192.0.2.2:7174", cm.ConnConfig{Setup: func(c *cm.Conn) error {
			kept = c
			fails(w.t, c.Disconnect(w.t.Context()), cm.ErrState, "needs an established connection")
			return errors.ErrUnsupported
		}})
		fails(w.t, err, errors.ErrUnsupported, "")
		fails(w.t, kept.Disconnect(w.t.Context()), cm.ErrClosed, "")
		check(kept.Close())
	})
}

func TestAcceptEndsWithItsContextThoughRequestsWait(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		ctx, cancel := context.WithCancel(h.t.Context())
		defer cancel()
		l := must(h.Listen(":7174", cm.ListenConfig{Conn: cm.ConnConfig{Setup: func(*cm.Conn) error { cancel(); return nil }}}))
		defer l.Close()
		p.flood(0, 10)
		synctest.Wait()
		_, err := l.Accept(ctx)
		fails(h.t, err, context.Canceled, "")
		equal(h.t, "the requests that it answered", len(p.collect()), 1)
	})
}

func TestRequestThatEndsBeforeItsAnswer(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		l := must(h.Listen(":7174", cm.ListenConfig{}))
		defer l.Close()
		withdrawn := func() *cm.Request {
			p.send(p.req())
			r := must(l.Next(h.t.Context()))
			rej := &mad.REJ{LocalID: peerID, Subject: mad.SubjectOther, Reason: mad.RejectTimeout, InfoLen: 8}
			binary.BigEndian.PutUint64(rej.Info[:], peerGUID)
			p.send(rej)
			return r
		}
		_, err := withdrawn().Accept(h.t.Context(), cm.ConnConfig{})
		fails(h.t, err, nil, "the peer gave up waiting")
		check(withdrawn().Reject(nil))
		p.quietFor(time.Hour)
	})
}

func TestPrivateDataIsCopied(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		greeting := []byte("ho")
		b.serve(":7174", cm.ListenConfig{Conn: cm.ConnConfig{PrivateData: greeting}})
		clear(greeting)
		conn := must(a.Dial(w.t.Context(), "192.0.2.2:7174", cm.ConnConfig{}))
		defer conn.Close()
		clear(conn.PrivateData())
		equal(w.t, "the acceptance's data", text(conn.PrivateData()), "ho")
	})
}
