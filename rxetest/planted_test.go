package rxetest_test

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxetest"
)

// Each of these programs works while nothing goes wrong, and has one bug unless it is
// fixed. None of them asserts anything: Explore must notice by itself.
var planted = []struct {
	name    string
	program func(t rxetest.T, net *rxetest.Network, fixed bool)
	want    rxetest.Outcome
	says    string
}{
	{"no drain", noDrain, rxetest.Failed, "completion-after-destroy"},
	{"DISCONNECTED", waitsForDisconnected, rxetest.Hung, "waitsForDisconnected"},
	{"TIMEWAIT_EXIT", waitsForTimewaitExit, rxetest.Hung, "awaitEvent"},
	{"SRQ leak", leaksFromSRQ, rxetest.Leaked, "srq-buffers-lost"},
}

func TestExploreFindsPlantedBugs(t *testing.T) {
	for _, p := range planted {
		t.Run(p.name, func(t *testing.T) {
			t.Parallel()
			buggy := func(t rxetest.T, net *rxetest.Network) { p.program(t, net, false) }
			r := rxetest.Survey(t, buggy)
			if len(r.Failures) == 0 || slices.Contains(names(r), "no-faults") {
				t.Fatalf("%v: %v", r, r.Failures)
			}
			t.Logf("%v: %v", r, names(r))
			for _, f := range r.Failures {
				alone := rxetest.Survey(t, buggy, rxetest.Only(f.Name))
				if f.Outcome != p.want || !strings.Contains(f.Log, p.says) || len(alone.Failures) != 1 || alone.Failures[0].Outcome != p.want {
					t.Errorf("%s %s, and alone %v:\n%s", f.Name, f.Outcome, alone, f.Log)
				}
			}
			rxetest.Explore(t, func(t rxetest.T, net *rxetest.Network) { p.program(t, net, true) }, rxetest.Pairs(100))
		})
	}
}

// awaitEvent takes events until one of a type comes, and reports whether none before it was an error.
func awaitEvent(ctx context.Context, q *cm.Queue, want cm.EventType, tolerant bool) bool {
	for {
		e, err := q.Get(ctx)
		if err != nil || e.Type == want || e.Err != nil && !tolerant {
			return err == nil && e.Type == want
		}
	}
}

// client is the verbs and the events of a program that uses IDs.
type client struct {
	host   *rxetest.Host
	pd     *rxe.PD
	cq     *rxe.CQ
	events *cm.Queue
}

func newClient(t rxetest.T, h *rxetest.Host) *client {
	c := &client{h, must(h.Device().AllocPD()), must(h.Device().CreateCQ(16)), h.CM().NewQueue()}
	t.Cleanup(func() { c.events.Close(); c.cq.Close(); c.pd.Close() })
	return c
}

// connect returns an ID and its QP, or nil, and whether that is connected.
func (c *client) connect(ctx context.Context, to *rxetest.Host) (*cm.ID, *rxe.QP, bool) {
	id, err := c.host.CM().NewID(c.events)
	if err != nil {
		return nil, nil, false
	}
	if id.ResolveAddr(netip.AddrPort{}, netip.AddrPortFrom(to.Addr(), port), 0) == nil &&
		awaitEvent(ctx, c.events, cm.EventAddrResolved, false) && id.ResolveRoute() == nil {
		if qp, err := id.CreateQP(c.pd, rxe.QPConfig{SendCQ: c.cq, RecvCQ: c.cq}); err == nil {
			return id, qp, id.Connect(nil) == nil && awaitEvent(ctx, c.events, cm.EventEstablished, false)
		}
	}
	id.Close()
	return nil, nil, false
}

// drain stops a QP and consumes its completions.
func drain(qp *rxe.QP, cq *rxe.CQ) {
	qp.Drain(context.Background())
	for n := 1; n > 0; {
		n, _ = cq.Poll(make([]rxe.WC, 8))
	}
}

// noDrain writes to two servers in turn through one CQ. When a write fails it
// destroys the QP at once, and leaves the other write's completion for the next round.
func noDrain(t rxetest.T, net *rxetest.Network, fixed bool) {
	c := newClient(t, net.AddHost("client"))
	servers := []*rxetest.Host{net.AddHost("primary"), net.AddHost("backup")}
	serve(t, servers[0])
	serve(t, servers[1])
	for _, server := range servers {
		id, qp, connected := c.connect(t.Context(), server)
		if id == nil {
			continue
		}
		failed := !connected || qp.PostSend(rxe.SendWR{Op: rxe.OpWrite}, rxe.SendWR{Op: rxe.OpWrite}) != nil
		for i := 0; i < 2 && !failed; i++ {
			var wc [1]rxe.WC
			_, err := c.cq.Wait(t.Context(), wc[:])
			failed = err != nil || wc[0].Err != nil
		}
		if fixed || !failed {
			drain(qp, c.cq)
		}
		id.DestroyQP()
		id.Close()
	}
}

// waitsForDisconnected has a server that trusts its client to say goodbye.
func waitsForDisconnected(t rxetest.T, net *rxetest.Network, fixed bool) {
	a, b := net.AddHost("client"), net.AddHost("server")
	var cfg cm.ListenConfig
	if !fixed {
		cfg.Conn.KeepAlive = -1
	}
	listener := must(b.CM().Listen(fmt.Sprint(":", port), cfg))
	served := b.Go(func(ctx context.Context) {
		defer listener.Close()
		ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
		defer cancel()
		conn, err := listener.Accept(ctx)
		if err != nil {
			return
		}
		defer conn.Close()
		<-conn.Done()
	})
	dial(t, a, b.HostPort(port))
	<-served
}

// waitsForTimewaitExit keeps its QP until the end of timewait, even that of a
// connection which was never established.
func waitsForTimewaitExit(t rxetest.T, net *rxetest.Network, fixed bool) {
	c, server := newClient(t, net.AddHost("client")), net.AddHost("server")
	serve(t, server)
	id, _, connected := c.connect(t.Context(), server)
	if id == nil {
		return
	}
	id.Disconnect()
	if connected || !fixed {
		awaitEvent(t.Context(), c.events, cm.EventTimewaitExit, true)
	}
	id.DestroyQP()
	id.Close()
}

// leaksFromSRQ has a server that takes one long message from each client into an SRQ.
// It gives up on a slow one by destroying its QP, and with it a half-filled buffer.
func leaksFromSRQ(t rxetest.T, net *rxetest.Network, fixed bool) {
	server := net.AddHost("server")
	c := newClient(t, server)
	mr, srq := must(c.pd.RegisterMR(make([]byte, 8192), rxe.AccessLocalWrite)), must(c.pd.CreateSRQ(rxe.SRQConfig{}))
	defer mr.Close()
	defer srq.Close()
	ok(t, srq.PostRecv(rxe.RecvWR{SGL: []rxe.SGE{mr.SGE(0, 4096)}}, rxe.RecvWR{SGL: []rxe.SGE{mr.SGE(4096, 4096)}}))
	listener := must(server.CM().NewID(c.events))
	defer listener.Close()
	ok(t, listener.Bind(netip.AddrPortFrom(server.Addr(), port)))
	ok(t, listener.Listen(0))

	for _, name := range []string{"first", "second"} {
		h := net.AddHost(name)
		h.Go(func(ctx context.Context) { sendOne(ctx, h, server.HostPort(port)) })
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		if e, err := c.events.Get(ctx); err == nil && e.Type == cm.EventConnectRequest {
			if qp, err := e.ID.CreateQP(c.pd, rxe.QPConfig{SendCQ: c.cq, RecvCQ: c.cq, SRQ: srq}); err == nil && e.ID.Accept(nil) == nil {
				if c.cq.Wait(ctx, make([]rxe.WC, 1)); fixed {
					drain(qp, c.cq)
				}
			}
			e.ID.DestroyQP()
			e.ID.Close()
		}
		cancel()
	}
}

func sendOne(ctx context.Context, h *rxetest.Host, address string) {
	conn, err := h.CM().Dial(ctx, address, cm.ConnConfig{})
	if err != nil {
		return
	}
	defer conn.Close()
	mr, err := conn.RegisterMR(make([]byte, 3000), 0)
	if err == nil && conn.QP().PostSend(rxe.SendWR{Op: rxe.OpSend, SGL: []rxe.SGE{mr.SGE(0, mr.Len())}}) == nil {
		conn.CQ().Wait(ctx, make([]rxe.WC, 1))
	}
}
