package rxetest_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
	"github.com/gorxe/gorxe/rxetest"
)

func wantStatus(t rxetest.T, err error, want rxe.Status) {
	t.Helper()
	if e, is := errors.AsType[*rxe.CompletionError](err); !is || e.Status != want {
		t.Fatalf("got %v, want %v", err, want)
	}
}

func TestTransfer(t *testing.T) {
	everywhere(t, func(t rxetest.T, net *rxetest.Network) {
		a, b := net.AddHost("a"), net.AddHost("b")
		for _, peer := range []*rxetest.Host{b, a} {
			client, server := net.Connect(a, peer)
			copy(client.Buf, bytes.Repeat([]byte("gorxe"), len(client.Buf)))
			ok(t, server.QP.PostRecv(rxe.RecvWR{ID: 7, SGL: []rxe.SGE{server.MR.SGE(0, len(server.Buf))}}))
			_, err := client.Do(t.Context(), rxe.SendWR{Op: rxe.OpSend, Flags: rxe.SendUnsignaled, SGL: []rxe.SGE{client.MR.SGE(0, len(client.Buf))}})
			ok(t, err)
			if wc, err := server.Received(t.Context()); err != nil || wc.ID != 7 || !bytes.Equal(server.Buf, client.Buf) {
				t.Fatalf("%v received %+v, %v", peer, wc, err)
			}
		}
		serve(t, b)
		ok(t, dial(t, a, b.HostPort(port)))
		ok(t, dial(t, a, netip.AddrPortFrom(b.Addr6(), port).String()))
		if net.Disrupted() {
			t.Error("a sound network is disrupted")
		}
	})
}

func TestOutages(t *testing.T) {
	type host = *rxetest.Host
	type network = *rxetest.Network
	for name, c := range map[string]struct {
		start, end func(network, host)
		// down says what the device must have seen when start returns.
		down bool
	}{
		"link":      {func(_ network, h host) { h.LinkDown() }, func(_ network, h host) { h.LinkUp() }, true},
		"ifdown":    {func(_ network, h host) { h.IfDown() }, func(_ network, h host) { h.LinkUp() }, true},
		"carrier":   {func(_ network, h host) { h.SetCarrier(false) }, func(_ network, h host) { h.SetCarrier(true) }, true},
		"partition": {func(n network, h host) { n.Partition(h) }, func(n network, _ host) { n.Heal() }, false},
		"crash":     {func(_ network, h host) { h.Crash() }, func(_ network, h host) { h.Restart() }, false},
		"removal":   {func(_ network, h host) { h.RemoveDevice() }, func(_ network, h host) { h.Restart() }, true},
		"address": {
			func(_ network, h host) { h.RemoveAddr(h.Addr()) },
			func(_ network, h host) { h.AddAddr(netip.PrefixFrom(h.Addr(), 16)) }, false,
		},
	} {
		t.Run(name, func(t *testing.T) {
			everywhere(t, func(t rxetest.T, net *rxetest.Network) {
				a, b, other := net.AddHost("a"), net.AddHost("b"), net.AddHost("c")
				client, server := net.Connect(a, b)
				ok(t, write(t, client, server, 100))
				guid := b.Device().GUID()

				c.start(net, b)
				if iface := b.Device().Port().Interface; c.down && iface.Up && iface.Carrier || !net.Disrupted() {
					t.Errorf("the interface is %+v, and Disrupted is %v", iface, net.Disrupted())
				}
				wantStatus(t, write(t, client, server, 100), rxe.StatusRetryExceeded)
				client, server = net.Connect(a, other)
				ok(t, write(t, client, server, 100))

				c.end(net, b)
				serve(t, b)
				ok(t, dial(t, a, b.HostPort(port)))
				ok(t, dial(t, a, netip.AddrPortFrom(b.Addr6(), port).String()))
				if got := b.Device().GUID(); got != guid {
					t.Errorf("the GUID went from %#x to %#x", guid, got)
				}
			})
		})
	}
}

func TestLinkDownFailsSendsAndIfDownTakesAddresses(t *testing.T) {
	everywhere(t, func(t rxetest.T, net *rxetest.Network) {
		a := net.AddHost("a")
		client, server := net.Connect(a, net.AddHost("b"))
		a.LinkDown()
		if err := write(t, client, server, 1); !errors.Is(err, link.ErrDown) {
			t.Errorf("a send on a link that is down: %v", err)
		}
		_, err := a.Device().FindGID(a.Addr())
		ok(t, err)
		a.IfDown()
		if _, err := a.Device().FindGID(a.Addr()); err == nil {
			t.Error("ifdown has left the address")
		}
		a.RemoveAddr(a.Addr6())
		a.LinkUp()
		if _, err := a.Device().FindGID(a.Addr6()); err == nil {
			t.Error("a removed address has come back")
		}
	})
}

func TestCrashIsSilentAndLeaksNothing(t *testing.T) {
	everywhere(t, func(t rxetest.T, net *rxetest.Network) {
		a, b := net.AddHost("a"), net.AddHost("b")
		listener := must(b.CM().Listen(":7174", cm.ListenConfig{}))
		accepted := make(chan struct{})
		done := b.Go(func(ctx context.Context) {
			must(listener.Accept(ctx)) // and never closed
			close(accepted)
			<-ctx.Done()
		})
		conn := must(a.CM().Dial(t.Context(), b.HostPort(port), cm.ConnConfig{ACKTimeout: 10}))
		defer conn.Close()
		<-accepted
		old := b.Device()
		b.Crash()
		<-done
		if _, err := old.AllocPD(); !errors.Is(err, rxe.ErrClosed) {
			t.Errorf("a call on a crashed host: %v", err)
		}
		ok(t, conn.QP().PostSend(rxe.SendWR{Op: rxe.OpWrite}))
		var wc [1]rxe.WC
		must(conn.CQ().Wait(t.Context(), wc[:]))
		wantStatus(t, wc[0].Err, rxe.StatusRetryExceeded)
		wantStatus(t, conn.Err(), rxe.StatusRetryExceeded) // and not a disconnection
	})
}

func TestPartitionKeepsASideTogetherAcrossARemoval(t *testing.T) {
	everywhere(t, func(t rxetest.T, net *rxetest.Network) {
		a, b, c := net.AddHost("a"), net.AddHost("b"), net.AddHost("c")
		net.Partition(a)
		net.Heal()
		fromA, atC := net.Connect(a, c)
		net.Partition(b, c)
		b.RemoveDevice()
		b.Restart()
		client, server := net.Connect(b, c)
		ok(t, write(t, client, server, 1))
		wantStatus(t, write(t, fromA, atC, 1), rxe.StatusRetryExceeded)
		client, server = net.Connect(a, net.AddHost("late"))
		ok(t, write(t, client, server, 1))
	})
}

func TestMTU(t *testing.T) {
	everywhere(t, func(t rxetest.T, net *rxetest.Network) {
		a := net.AddHost("a")
		net.SetMTU(9000)
		b := net.AddHost("b")
		client, server := net.Connect(a, b)
		if got := must(client.QP.Query()).PathMTU; got != roce.LargestMTU(4096) {
			t.Fatalf("the path MTU is %v", got)
		}
		ok(t, write(t, client, server, 20000))
		net.SetSwitchMTU(1500)
		ok(t, write(t, client, server, 1000))
		wantStatus(t, write(t, client, server, 20000), rxe.StatusRetryExceeded)
		b.SetMTU(1500)
		client, server = net.Connect(a, b)
		ok(t, write(t, client, server, 20000))
	})
}

// A slow machine can only make these take longer. Virtual time gives the upper bounds.
func TestLatencyAndBandwidth(t *testing.T) {
	everywhere(t, func(t rxetest.T, net *rxetest.Network) {
		client, server := net.Connect(net.AddHost("a"), net.AddHost("b"), func(attr *rxe.QPAttr) { attr.Timeout = 20 })
		takes := func(size int, least, most time.Duration) {
			t.Helper()
			start := time.Now()
			ok(t, write(t, client, server, size))
			if took := time.Since(start); took < least || start.UTC().Year() == 2000 && took > most {
				t.Errorf("%d bytes took %v, not %v to %v", size, took, least, most)
			}
		}
		net.SetLatency(15 * time.Millisecond)
		takes(1, 30*time.Millisecond, 30*time.Millisecond)
		net.SetLatency(0)
		net.SetBandwidth(8e6)
		takes(50000, 50*time.Millisecond, 56*time.Millisecond)
		net.SetBandwidth(0)
		takes(50000, 0, 0)
	})
}

func TestFaultRules(t *testing.T) {
	everywhere(t, func(t rxetest.T, net *rxetest.Network) {
		a := net.AddHost("a")
		once, all := net.AddFault("drop op=write count=1"), net.AddFault("watch op=write")
		b := net.AddHost("b")
		client, server := net.Connect(a, b, func(attr *rxe.QPAttr) { attr.Timeout = 16 })
		ok(t, write(t, client, server, 1))
		ok(t, write(t, server, client, 1))
		if once.Hits() != 2 || all.Hits() < 4 {
			t.Errorf("%d of %d packets were dropped, not one from each host", once.Hits(), all.Hits())
		}

		outage := b.AddFault("link-down")
		b.Restart()
		if b.Device().Port().Interface.Up || !net.Disrupted() {
			t.Error("a rule has not outlasted a restart")
		}
		outage.Remove()
		client, server = net.Connect(b, a)
		ok(t, write(t, client, server, 1))
		if once.Hits() != 2 {
			t.Error("a restart has revived a rule that was used up")
		}
	})
}

func TestLossDiffersBetweenHosts(t *testing.T) {
	virtual(t, func(t rxetest.T, net *rxetest.Network) {
		rule := net.AddFault("drop op=write rate=10% seed=1")
		x, y := net.Connect(net.AddHost("a"), net.AddHost("b"))
		var hits [2][]int
		for i, ends := range [][2]*rxetest.End{{x, y}, {y, x}} {
			before := rule.Hits()
			for range 100 {
				ok(t, write(t, ends[0], ends[1], 1))
				hits[i] = append(hits[i], rule.Hits()-before)
			}
		}
		if slices.Equal(hits[0], hits[1]) {
			t.Errorf("both hosts lose the same packets: %v", hits[0])
		}
	})
}

func TestHostOptions(t *testing.T) {
	var tracer trace.Tracer
	var events trace.Buffer
	tracer.Attach(&events)
	adjusted := 0
	h := rxetest.NewNetwork(t, rxetest.Option{}).AddHost("a", rxetest.HostOption{},
		rxetest.DeviceConfig(func(c *rxe.Config) { c.Name, c.Tracer = "mlx5_0", &tracer }),
		rxetest.CMConfig(func(*cm.Config) { adjusted++ }))
	h.Restart()
	if got := h.Device().Name(); got != "mlx5_0" || adjusted != 2 || len(events.Events()) == 0 {
		t.Errorf("the device is %s with %d events, and the manager was configured %d times", got, len(events.Events()), adjusted)
	}
	if got := fmt.Sprint(h, " ", h.Name(), " ", h.HostPort(1), " ", h.Addr6()); got != "a a 10.0.0.1:1 fd00::1" {
		t.Error(got)
	}
}

func TestWrongCallsAreExplained(t *testing.T) {
	type network = *rxetest.Network
	for want, call := range map[string]func(rxetest.T, network){
		`"a b" is no host name`:        func(_ rxetest.T, n network) { n.AddHost("a b") },
		`"lo" is no host name`:         func(_ rxetest.T, n network) { n.AddHost("lo") },
		`"all" is no host name`:        func(_ rxetest.T, n network) { n.AddHost("all") },
		`"default" is no host name`:    func(_ rxetest.T, n network) { n.AddHost("default") },
		`already a host "a"`:           func(_ rxetest.T, n network) { n.AddHost("a"); n.AddHost("a") },
		"MTU 100: an MTU is from":      func(_ rxetest.T, n network) { n.SetMTU(100) },
		"a: MTU 99999":                 func(_ rxetest.T, n network) { n.AddHost("a").SetMTU(99999) },
		"must not be negative":         func(_ rxetest.T, n network) { n.SetLatency(-1) },
		"must be a unicast address":    func(_ rxetest.T, n network) { n.AddHost("a").AddAddr(netip.Prefix{}) },
		"has that address already":     func(_ rxetest.T, n network) { n.AddHost("a").AddAddr(netip.MustParsePrefix("10.0.0.1/8")) },
		"has only [10.0.0.1/16":        func(_ rxetest.T, n network) { n.AddHost("a").RemoveAddr(netip.MustParseAddr("10.9.9.9")) },
		"AddFault: bad fault rule":     func(_ rxetest.T, n network) { n.AddFault("explode") },
		"not of this network":          func(t rxetest.T, n network) { n.Connect(n.AddHost("a"), rxetest.NewNetwork(t).AddHost("b")) },
		"a host is not of":             func(_ rxetest.T, n network) { n.Partition(nil) },
		"connecting a and b":           func(_ rxetest.T, n network) { a, b := n.AddHost("a"), n.AddHost("b"); b.LinkDown(); n.Connect(a, b) },
		"Pairs is for Explore":         func(t rxetest.T, _ network) { rxetest.NewNetwork(t, rxetest.Pairs(1)) },
		"Veth needs real time":         func(t rxetest.T, _ network) { rxetest.NewNetwork(t, rxetest.Veth()) },
		"CloseTimeout and MaxHalfOpen": func(_ rxetest.T, n network) { n.AddHost("a", badCM); n.AddHost("b") },
	} {
		f := verdict(t, call)
		if contains(t, f.Log, want, "network_test.go:"); f.Outcome != rxetest.Failed {
			t.Errorf("%s: the outcome is %q", want, f.Outcome)
		}
	}
}

func TestAHostThatDidNotStartIsNotOnTheNetwork(t *testing.T) {
	f := verdict(t, func(t rxetest.T, net *rxetest.Network) {
		t.Cleanup(func() { net.SetMTU(9000); net.AddFault("drop"); t.Log("cleaned up") })
		net.AddHost("a", badCM)
	})
	contains(t, f.Log, "AddHost: ", "cleaned up")
}

var badCM = rxetest.CMConfig(func(c *cm.Config) { c.MaxHalfOpen = -1 })

func TestCallsAfterTheEndDoNothing(t *testing.T) {
	var net *rxetest.Network
	var h *rxetest.Host
	t.Run("over", func(t *testing.T) { net = rxetest.NewNetwork(t); h = net.AddHost("a") })
	h.Restart()
	net.SetMTU(1)
	<-h.Go(func(context.Context) { t.Error("a goroutine was started") })
	if _, err := h.Device().AllocPD(); !errors.Is(err, rxe.ErrClosed) {
		t.Errorf("the device is open: %v", err)
	}
}
