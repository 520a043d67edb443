package daemon

import (
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestStatusCountsTheConnectionsOfItsDevice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, err := Start(Config{Links: []link.Link{
			link.NewNetwork().AddHost("eth0", netip.MustParsePrefix("192.0.2.1/24")),
			link.NewNetwork().AddHost("eth1", netip.MustParsePrefix("198.51.100.1/24")),
		}})
		if err != nil {
			t.Fatal(err)
		}
		defer d.Close()
		listener, err := d.Manager().Listen("192.0.2.1:9000", cm.ListenConfig{})
		if err != nil {
			t.Fatal(err)
		}
		go listener.Accept(t.Context())
		if _, err := d.Manager().Dial(t.Context(), "192.0.2.1:9000", cm.ConnConfig{}); err != nil {
			t.Fatal(err)
		}
		synctest.Wait()
		for device, want := range map[string]int{"": 2, "eth0": 2, "eth1": 0} { // both ends are here
			if got, err := StatusCall().On(t.Context(), d, device, None{}, nil); got.Connections != want || err != nil {
				t.Errorf("%q has %d connections, want %d: %v", device, got.Connections, want, err)
			}
		}
	})
}
