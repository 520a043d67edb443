package daemon

import (
	"net/netip"
	"strings"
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

func TestChangedNetmaskIsExplained(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old, changed := netip.MustParsePrefix("192.0.2.1/24"), netip.MustParsePrefix("192.0.2.1/25")
		wire := link.NewNetwork().AddHost("eth0", old)
		d, err := Start(Config{Links: []link.Link{wire}})
		if err != nil {
			t.Fatal(err)
		}
		defer d.Close()
		device := func() DeviceStatus {
			synctest.Wait()
			return d.slots[0].status()
		}
		wire.AddAddr(changed)
		wire.RemoveAddr(old)
		const remedy = "`ip addr del 192.0.2.1/25 dev eth0; ip addr add 192.0.2.1/25 dev eth0`"
		if got := device(); !strings.Contains(got.Problem, "netmask") || !strings.Contains(got.Problem, remedy) || len(got.NoGID) != 1 {
			t.Errorf("the problem is %q, and without a GID are %v", got.Problem, got.NoGID)
		}
		if _, err := d.Manager().Listen("192.0.2.1:9000", cm.ListenConfig{}); err == nil || !strings.Contains(err.Error(), remedy) {
			t.Errorf("Listen gives %v", err)
		}
		wire.RemoveAddr(changed)
		wire.AddAddr(changed)
		if got := device(); got.Problem != "" || got.NoGID != nil {
			t.Errorf("after the remedy the problem is %q, and without a GID are %v", got.Problem, got.NoGID)
		}
	})
}
