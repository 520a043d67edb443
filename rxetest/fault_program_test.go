package rxetest_test

import (
	"context"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxetest"
)

func failedQPs(qps ...*rxe.QP) (marks string) {
	for _, qp := range qps {
		if must(qp.Query()).State == rxe.StateError {
			marks += "x"
		} else {
			marks += "."
		}
	}
	return marks
}

func TestQPErrorAtItsStart(t *testing.T) {
	// Host a has QPs to b, to c and, twice, to itself.
	for rule, want := range map[string]string{
		"qp-error": "xxxx", "qp-error count=1": "x...", "qp-error peer=C": ".x..", "qp-error peer=127.0.0.1": "..xx",
		"qp-error after=2s": "....", "qp-error after=500ms": "xxxx", "qp-error op=write": "....", "qp-error port=1": "....",
	} {
		t.Run(rule, func(t *testing.T) {
			virtual(t, func(t rxetest.T, n *rxetest.Network) {
				a, b, c := n.AddHost("a"), n.AddHost("b"), n.AddHost("c")
				toB, atB := n.Connect(a, b)
				toC, _ := n.Connect(a, c)
				here, there := n.Connect(a, a)
				r := a.AddFault(strings.Replace(rule, "C", c.Addr().String(), 1))
				if strings.Contains(rule, "after") {
					time.Sleep(time.Second)
				}
				got := failedQPs(toB.QP, toC.QP, here.QP, there.QP, atB.QP)
				if got != want+"." || r.Hits() != strings.Count(want, "x") {
					t.Errorf("the QPs are %s after %d hits, want %s.", got, r.Hits(), want)
				}
			})
		})
	}
}

func TestQPErrorAtAPacket(t *testing.T) {
	for _, c := range []struct {
		rule     string
		onServer bool
		writes   int
		want     rxe.Status
	}{
		{"qp-error", false, 0, rxe.StatusFlushed}, // it found no QP at its start
		{"qp-error op=write nth=3", false, 2, rxe.StatusFlushed},
		{"qp-error dir=in op=ack nth=2", false, 1, rxe.StatusFlushed},
		{"qp-error dir=in nth=2", true, 1, rxe.StatusRetryExceeded},
	} {
		t.Run(c.rule, func(t *testing.T) {
			virtual(t, func(t rxetest.T, n *rxetest.Network) {
				a, b := n.AddHost("a"), n.AddHost("b")
				host, want := a, "x.."
				if c.onServer {
					host, want = b, "xx."
				}
				rule, events := host.AddFault(c.rule), host.Device().NewEventQueue()
				defer events.Close()
				idle, _ := n.Connect(a, b)
				client, server := n.Connect(a, b)
				for range c.writes {
					ok(t, write(t, client, server, 1))
				}
				wc, _ := client.Do(t.Context(), rxe.SendWR{Op: rxe.OpWrite, Remote: server.MR.Remote(0)})
				time.Sleep(time.Second)
				if got := failedQPs(client.QP, server.QP, idle.QP); wc.Status != c.want || got != want || rule.Hits() != 1 {
					t.Errorf("the request ended with %v, and the QPs are %s after %d hits", wc.Status, got, rule.Hits())
				}
				if e := must(events.Get(t.Context())); e.Type != rxe.EventQPFatal || !strings.Contains(e.Err.Error(), c.rule) {
					t.Errorf("the event is %v: %v", e.Type, e.Err)
				}
			})
		})
	}
}

// serveOn accepts connections, and holds them until their peer or the test ends.
func serveOn(h *rxetest.Host, address string) {
	l := must(h.CM().Listen(address, cm.ListenConfig{}))
	h.Go(func(ctx context.Context) {
		defer l.Close()
		for {
			conn, err := l.Accept(ctx)
			if err != nil {
				return
			}
			defer conn.Close()
		}
	})
}

func TestRulesSelectByPort(t *testing.T) {
	for _, where := range []string{"client", "server", "loopback"} {
		for _, early := range []bool{true, false} {
			virtual(t, func(t rxetest.T, n *rxetest.Network) {
				a, b := n.AddHost("a"), n.AddHost("b")
				host, server, addr := a, b, b.Addr()
				switch where {
				case "server":
					host = b
				case "loopback":
					server, addr = a, netip.MustParseAddr("127.0.0.1")
				}
				serveOn(server, ":1000")
				serveOn(server, ":2000")
				var handshake, data, teardown *rxetest.Rule
				watch := func() {
					handshake, data = host.AddFault("watch port=1000 op=req,rep,rtu"), host.AddFault("watch port=1000 op=write,ack")
					teardown = host.AddFault("watch port=1000 op=dreq,drep")
				}
				if early {
					watch()
				}
				var conns []*cm.Conn
				for _, port := range []uint16{2000, 1000} {
					conns = append(conns, must(a.CM().Dial(t.Context(), netip.AddrPortFrom(addr, port).String(), cm.ConnConfig{})))
				}
				if time.Sleep(time.Second); !early {
					watch()
				}
				for _, conn := range conns {
					ok(t, conn.QP().PostSend(rxe.SendWR{Op: rxe.OpWrite, Flags: rxe.SendUnsignaled}))
				}
				time.Sleep(time.Second)
				if early {
					a.AddFault("qp-error port=2000 count=1")
					if got := failedQPs(conns[1].QP()); got != "." || where != "loopback" && failedQPs(conns[0].QP()) != "x" {
						t.Errorf("%s: qp-error port=2000 failed the wrong QP", where)
					}
				}
				for _, conn := range conns {
					conn.Close()
				}
				time.Sleep(time.Second)
				if (handshake.Hits() == 3) != early || data.Hits() != 2 || teardown.Hits() != 2 {
					t.Errorf("%s, early %v: %d, %d and %d hits", where, early, handshake.Hits(), data.Hits(), teardown.Hits())
				}
			})
		}
	}
}

func TestPeerSelectsALoopbackConnection(t *testing.T) {
	virtual(t, func(t rxetest.T, n *rxetest.Network) {
		a := n.AddHost("a")
		rule := a.AddFault("watch op=write peer=127.0.0.1")
		for _, peer := range []*rxetest.Host{a, n.AddHost("b")} {
			client, server := n.Connect(a, peer)
			ok(t, write(t, client, server, 1))
		}
		if rule.Hits() != 1 {
			t.Errorf("the rule has %d hits", rule.Hits())
		}
	})
}
