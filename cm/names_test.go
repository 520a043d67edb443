package cm_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
)

type hostsFile map[string][]string

func (f hostsFile) LookupNetIP(_ context.Context, _, host string) (addrs []netip.Addr, _ error) {
	for _, text := range f[host] {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	return addrs, nil
}

var _ cm.Resolver = net.DefaultResolver

func TestDialTriesTheAddressesOfAName(t *testing.T) {
	inEmptyWorld(t, func(w *world) {
		names := func(h *host) {
			h.cm.Resolver = hostsFile{"b": {"2001:db8::2", "192.0.2.2"}, "far": {"192.0.2.9", "2001:db8::2", "192.0.2.2"}}
		}
		a, b := w.host(names), w.host(names)
		equal(w.t, "the listener's address", b.serve("b:7174", cm.ListenConfig{}).Addr(), b.at(port))
		c := must(a.Dial(w.t.Context(), "far:7174", cm.ConnConfig{}))
		equal(w.t, "the peer", c.RemoteAddr(), b.at(port))
		check(c.Close())

		_, err := a.Dial(w.t.Context(), "far:7", cm.ConnConfig{})
		fails(w.t, err, syscall.ECONNREFUSED, "2001:db8::2")

		b.fault("drop peer=2001:db8::1")
		ctx, cancel := context.WithTimeout(w.t.Context(), 30*time.Second)
		defer cancel()
		start := time.Now()
		check(must(a.Dial(ctx, "b:7174", cm.ConnConfig{})).Close())
		equal(w.t, "the wait for the silent address", time.Since(start), 15*time.Second)
		b.faults.Clear()

		l := must(b.Listen(":8", cm.ListenConfig{}))
		defer l.Close()
		go func() { check(must(l.Next(ctx)).Reject([]byte("busy"))) }()
		_, err = a.Dial(ctx, "b:8", cm.ConnConfig{})
		fails(w.t, err, syscall.ECONNREFUSED, "2001:db8::2")
		equal(w.t, "the time since", time.Since(start), 15*time.Second)

		_, err = a.Listen("none:7", cm.ListenConfig{})
		fails(w.t, err, nil, "no such host")
	})
}

func TestASimulatedNetworkNeverAsksTheMachinesResolver(t *testing.T) {
	t.Setenv("GORXE_ADDR_B", "192.0.2.2")
	for lab, remedy := range map[string]string{"": "cm.Config.Resolver", "a lab's socket": "gorxe hosts"} {
		t.Setenv("GORXE_LAB", lab)
		inWorld(t, func(w *world, a, b *host) {
			a.serve("localhost:7174", cm.ListenConfig{})
			b.serve(":7174", cm.ListenConfig{})
			check(must(a.Dial(w.t.Context(), "localhost:7174", cm.ConnConfig{})).Close())
			if lab != "" {
				check(must(a.Dial(w.t.Context(), "b:7174", cm.ConnConfig{})).Close())
			}
			// The machine's resolver refuses this name without sending a query, and in other words.
			_, err := a.Dial(w.t.Context(), "no..name:7174", cm.ConnConfig{})
			if e, ok := errors.AsType[*net.DNSError](err); !ok || !e.IsNotFound {
				w.t.Errorf("got %v, want a name that is not found", err)
			}
			fails(w.t, err, nil, remedy)
		})
	}
}

func TestDialWithoutAHostReachesEitherFamily(t *testing.T) {
	for _, address := range []string{":7", "0.0.0.0:7", "127.0.0.1:7", "[::1]:7"} {
		inWorld(t, func(w *world, a, _ *host) {
			l := must(a.Listen(address, cm.ListenConfig{}))
			defer l.Close()
			accepted := make(chan *cm.Conn, 1)
			go func() {
				c, _ := l.Accept(w.t.Context())
				accepted <- c
			}()
			c, err := a.Dial(w.t.Context(), ":7", cm.ConnConfig{})
			if err != nil {
				w.t.Fatalf("with a listener at %s: %v", address, err)
			}
			check(c.Close())
			check((<-accepted).Close())
		})
	}
}
