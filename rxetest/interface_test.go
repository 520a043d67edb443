package rxetest_test

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxetest"
)

func TestSeveralInterfaces(t *testing.T) {
	everywhere(t, func(t rxetest.T, net *rxetest.Network) {
		server, client := net.AddHost("a-very-long-one", rxetest.Interfaces(2)), net.AddHost("client")
		first, second := server.Interface(0), server.Interface(1)
		if first.Device() != server.Device() || second.Device() == first.Device() || second.Addr().String() != "10.0.16.1" {
			t.Fatalf("%v and %v are at %v and %v", first, second, first.Addr(), second.Addr())
		}
		serve(t, server)
		reaches := func(i *rxetest.Interface) {
			t.Helper()
			before := i.Device().Counters().PacketsReceived
			ok(t, dial(t, client, i.HostPort(port)))
			ok(t, dial(t, client, netip.AddrPortFrom(i.Addr6(), port).String()))
			if i.Device().Counters().PacketsReceived == before {
				t.Errorf("%v has received nothing", i)
			}
		}
		reaches(first)
		reaches(second)

		first.LinkDown()
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		if conn, err := client.CM().Dial(ctx, first.HostPort(port), cm.ConnConfig{}); err == nil {
			conn.Close()
			t.Error("an interface that is down has answered")
		}
		reaches(second)
		serve(t, client)
		ok(t, dial(t, server, client.HostPort(port)))

		first.LinkUp()
		watch := second.AddFault("watch")
		if reaches(first); watch.Hits() != 0 {
			t.Error("the second interface's rule saw the first's packets")
		}
		second.RemoveDevice()
		server.Restart()
		serve(t, server)
		if reaches(second); watch.Hits() == 0 {
			t.Error("the second interface's rule saw nothing")
		}
	})
}

func TestInterfacesOutOfRange(t *testing.T) {
	for want, body := range map[string]func(rxetest.T, *rxetest.Network){
		"from 1 to 8 interfaces": func(_ rxetest.T, net *rxetest.Network) { net.AddHost("a", rxetest.Interfaces(0)) },
		"a host has from 1 to 8": func(_ rxetest.T, net *rxetest.Network) { net.AddHost("a", rxetest.Interfaces(1<<30)) },
		"has no interface 1":     func(_ rxetest.T, net *rxetest.Network) { net.AddHost("a").Interface(1) },
	} {
		contains(t, verdict(t, body).Log, want)
	}
}
