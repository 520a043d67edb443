package rxetest_test

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxetest"
)

func TestHostsHaveNames(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := rxetest.NewNetwork(t)
		client, server := network.AddHost("client"), network.AddHost("Server", rxetest.Interfaces(2))
		serve(t, server)
		reaches := func(address string, want netip.Addr) {
			t.Helper()
			conn := must(client.CM().Dial(t.Context(), address, cm.ConnConfig{}))
			defer conn.Close()
			if got := conn.RemoteAddr().Addr(); got != want {
				t.Errorf("%s led to %v, want %v", address, got, want)
			}
		}
		reaches("server:7174", server.Addr())
		reaches("SERVER.:7174", server.Addr())
		reaches("server-1:7174", server.Interface(1).Addr())
		client.Restart()
		server.Interface(0).IfDown()
		reaches("server:7174", server.Interface(1).Addr())

		listener := must(client.CM().Listen("client:7", cm.ListenConfig{}))
		defer listener.Close()
		if got := listener.Addr().Addr(); got != client.Addr() {
			t.Errorf("listening at %v", got)
		}
		_, err := client.CM().Dial(t.Context(), "no..name:7", cm.ConnConfig{})
		if e, ok := errors.AsType[*net.DNSError](err); !ok || !e.IsNotFound || !strings.Contains(err.Error(), "AddHost") {
			t.Errorf("an unknown name gave %v", err)
		}
	})
}
