package uverbs

import (
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestCountersAreReportedOnlyWhileTheyChange(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev, err := rxe.New(link.NewLoopback(gidtable.Interface{}, netip.MustParsePrefix("192.0.2.1/24")), rxe.Config{})
		if err != nil {
			t.Fatal(err)
		}
		defer dev.Close()
		manager, err := cm.New(cm.Config{}, dev)
		if err != nil {
			t.Fatal(err)
		}
		defer manager.Close()
		var reports atomic.Int32
		var last atomic.Pointer[[]Counter]
		p := newPort(&session{server: NewServer(manager), notify: func(n Notice) {
			reports.Add(1)
			last.Store(&n.Counters)
		}}, dev)
		stop := make(chan struct{})
		defer close(stop)
		go p.followCounters(stop)

		for round := range uint64(2) {
			time.Sleep(time.Second)
			reports.Store(0)
			if time.Sleep(time.Hour); reports.Load() != 0 {
				t.Fatalf("an idle device was looked at %d times", reports.Load())
			}
			manager.Dial(t.Context(), "192.0.2.1:9", cm.ConnConfig{}) // nobody listens
			time.Sleep(CounterLifespan)
			synctest.Wait()
			for _, want := range []Counter{{"cm_rx_msgs", "rej", round + 1}, {DriverCounters, "sent_pkts", 2 * (round + 1)}} {
				if !slices.Contains(*last.Load(), want) {
					t.Errorf("%v is not among %v", want, *last.Load())
				}
			}
		}
	})
}
