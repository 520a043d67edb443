package tickets_test

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/examples/tickets"
	"github.com/gorxe/gorxe/rxetest"
)

func startServer(t rxetest.T, net *rxetest.Network) *rxetest.Host {
	server := net.AddHost("server")
	dev := server.Device()
	l, err := server.CM().Listen(":7471", cm.ListenConfig{})
	if err != nil {
		t.Fatal(err)
	}
	server.Go(func(ctx context.Context) {
		defer l.Close()
		tickets.Serve(ctx, dev, l)
	})
	return server
}

func dial(t *testing.T, from *rxetest.Host) *tickets.Client {
	c, err := tickets.Dial(t.Context(), from.CM(), "server:7471")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	return c
}

func TestClientsShareOneCounter(t *testing.T) {
	net := rxetest.NewNetwork(t)
	startServer(t, net)
	clients := []*tickets.Client{dial(t, net.AddHost("a")), dial(t, net.AddHost("b"))}
	for want := range uint64(10) {
		if got, err := clients[want%2].Next(t.Context()); got != want || err != nil {
			t.Fatalf("got ticket %d and %v, want %d", got, err, want)
		}
	}
}

// Under synctest the retries take no real time.
func TestNextFailsWhenTheServerCrashes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		net := rxetest.NewNetwork(t)
		server := startServer(t, net)
		c := dial(t, net.AddHost("client"))
		server.Crash()
		if _, err := c.Next(t.Context()); !errors.Is(err, syscall.ETIMEDOUT) {
			t.Errorf("got %v, want a timeout", err)
		}
	})
}

// Explore runs the body for each fault at each packet, and fails the test for a hang or a leak too.
func TestNoFaultRepeatsOrSkipsATicket(t *testing.T) {
	rxetest.Explore(t, func(t rxetest.T, net *rxetest.Network) {
		startServer(t, net)
		c, err := tickets.Dial(t.Context(), net.AddHost("client").CM(), "server:7471")
		if err == nil {
			defer c.Close()
		}
		for want := uint64(0); want < 3 && err == nil; want++ {
			var got uint64
			if got, err = c.Next(t.Context()); err == nil && got != want {
				t.Errorf("got ticket %d, want %d", got, want)
			}
		}
		if err != nil && !net.Disrupted() {
			t.Error(err)
		}
	})
}
