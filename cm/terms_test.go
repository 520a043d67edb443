package cm_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

func TestDifferentMTUs(t *testing.T) {
	for _, c := range []struct {
		client, server int
		want           roce.MTU
	}{{9000, 1500, 1024}, {1500, 9000, 1024}, {9000, 2200, 2048}, {9000, 576, 256}} {
		t.Run(fmt.Sprint(c.client, c.server), func(t *testing.T) {
			inWorld(t, func(w *world, a, b *host) {
				a.wire.SetMTU(c.client)
				b.wire.SetMTU(c.server)
				a.sync()
				b.sync()
				setups, start := 0, time.Now()
				client, server := pair(a, b, "192.0.2.2:7174",
					cm.ConnConfig{PrivateData: []byte("hi"), Setup: func(*cm.Conn) error { setups++; return nil }}, cm.ConnConfig{})
				equal(w.t, "the wait, the calls of Setup and the private data",
					[3]any{time.Since(start), setups, text(server.PrivateData())}, [3]any{time.Duration(0), 1, "hi"})

				const size = 10000
				local := must(client.RegisterMR(make([]byte, size), rxe.AccessLocalWrite))
				remote := must(server.RegisterMR(make([]byte, size), rxe.AccessLocalWrite|rxe.AccessRemote))
				for _, op := range []rxe.Op{rxe.OpWrite, rxe.OpRead} {
					check(client.QP().PostSend(rxe.SendWR{Op: op, SGL: []rxe.SGE{local.SGE(0, size)}, Remote: remote.Remote(0)}))
					check(completion(w.t, client.CQ()).Err)
				}
				equal(w.t, "the path MTUs", [2]roce.MTU{must(client.QP().Query()).PathMTU, must(server.QP().Query()).PathMTU}, [2]roce.MTU{c.want, c.want})
			})
		})
	}
}

func TestPeerThatTakesNoMTU(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		id := h.connecting(p.at())
		for _, want := range []roce.MTU{1024, 512, 256} {
			req := expect[*mad.REQ](p)
			equal(h.t, "the request", [3]any{req.PathMTU, id.Route().MTU, req.QPN}, [3]any{want, want, id.QP().Num()})
			reject := &mad.REJ{RemoteID: req.LocalID, Reason: mad.RejectInvalidMTU}
			p.send(reject)
			p.send(reject) // a duplicate is not about the next request
		}
		fails(h.t, h.after(0, cm.EventRejected, int(mad.RejectInvalidMTU)).Err, nil, "down to 256")
		p.quietFor(time.Hour)
	})
}

func TestRequestForPortZeroTellsWhetherItsMTUFits(t *testing.T) {
	withPeer(t, func(h *host, p *peer) {
		for mtu, want := range map[roce.MTU]mad.RejectReason{1024: mad.RejectInvalidServiceID, 2048: mad.RejectInvalidMTU} {
			req := p.req()
			req.ServiceID, req.PathMTU = mad.NewServiceID(mad.PortSpaceTCP, 0), mtu
			p.send(req)
			equal(h.t, "the reason", expect[*mad.REJ](p).Reason, want)
		}
	})
}

func TestVendorOptions(t *testing.T) {
	offer, answer := mad.ECE{VendorID: 0x0002c9, Options: 0x30000005}, mad.ECE{VendorID: 0x0002c9, Options: 0x30000001}
	inWorld(t, func(w *world, a, b *host) {
		for _, c := range [][2]mad.ECE{{offer, answer}, {{}, {}}, {{VendorID: 7, Options: 1}, {}}} {
			client, server := pair(a, b, "192.0.2.2:7174", cm.ConnConfig{ECE: c[0]}, cm.ConnConfig{ECE: answer})
			equal(w.t, "what the two sides heard", [2]mad.ECE{server.RemoteECE(), client.RemoteECE()}, c)
		}

		l := must(b.Listen(":7174", cm.ListenConfig{}))
		defer l.Close()
		go func() {
			r := must(l.Next(w.t.Context()))
			equal(w.t, "the offer", r.RemoteECE(), offer)
			check(r.RejectWithReason(mad.RejectVendorOption, nil))
		}()
		_, err := a.Dial(w.t.Context(), "192.0.2.2:7174", cm.ConnConfig{ECE: offer})
		fails(w.t, err, nil, "unsupported vendor option (reason 35)")
	})
	withPeer(t, func(h *host, p *peer) {
		id := h.withQP(h.route(h.id(), p.at()))
		check(id.Connect(&cm.ConnParam{ECE: offer}))
		req := expect[*mad.REQ](p)
		equal(h.t, "the REQ's fields", [2]uint32{req.VendorID, p.last.Modifier}, [2]uint32{offer.VendorID, offer.Options})
		rep := p.rep(req)
		rep.VendorID = answer.VendorID
		p.inject(mad.MAD{Modifier: answer.Options, Message: rep}.Append(nil))
		equal(h.t, "the answer", h.next(cm.EventEstablished).Param.ECE, answer)
		expect[*mad.RTU](p)
		equal(h.t, "the RTU's modifier", p.last.Modifier, 0)
	})
}

func TestListenerOnOneDevice(t *testing.T) {
	inWorld(t, func(w *world, a, b *host) {
		wire, second := w.plug()
		dev := must(rxe.New(wire, rxe.Config{Name: "second"}))
		w.t.Cleanup(func() { dev.Close() })
		check(b.AddDevice(dev))
		named := func(name, device string, fallback bool) cm.ListenConfig {
			return cm.ListenConfig{Conn: cm.ConnConfig{PrivateData: []byte(name)}, Device: device, Fallback: fallback}
		}
		who := func(addr netip.Addr) string {
			ctx, cancel := context.WithTimeout(w.t.Context(), time.Second)
			defer cancel()
			conn, err := a.Dial(ctx, netip.AddrPortFrom(addr, port).String(), cm.ConnConfig{})
			if rejected, ok := errors.AsType[*cm.RejectError](err); ok {
				return rejected.Reason.Name()
			}
			check(err)
			defer conn.Close()
			return text(conn.PrivateData())
		}
		b.serve(":7174", named("two", "second", false))
		equal(w.t, "the answers", who(b.addr)+" "+who(second), "REJ_INVALID_SERVICE_ID two")
		b.serve(":7174", named("fallback", "", true))
		equal(w.t, "the answers", who(b.addr)+" "+who(second), "fallback two")
		check(must(b.Listen("192.0.2.2:7174", cm.ListenConfig{})).Close())
		b.serve(":7174", named("one", b.dev.Name(), false))
		equal(w.t, "the answers", who(b.addr)+" "+who(second), "one two")

		for _, device := range []string{"", "second"} {
			_, err := b.Listen(":7174", cm.ListenConfig{Device: device})
			fails(w.t, err, cm.ErrAddrInUse, "")
		}
		_, err := b.Listen("192.0.2.2:1", cm.ListenConfig{Device: "second"})
		fails(w.t, err, cm.ErrAddrNotAvailable, "not on second")
	})
}
