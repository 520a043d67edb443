package doctor

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/rxe"
)

func TestFirewallFinding(t *testing.T) {
	dropped := func(received, count uint64, src netip.Addr) rxe.Counters {
		return rxe.Counters{PacketsReceived: received, Drops: []rxe.DropCount{{Reason: "firewall", Count: count, LastSrc: src}}}
	}
	before := dropped(10, 5, there)
	for _, c := range []struct {
		early, late rxe.Counters
		verdict     Verdict
		text        string
	}{
		{dropped(11, 5, there), dropped(11, 5, there), OK, "lets the answers"},
		{dropped(11, 5, there), dropped(12, 6, there), Fail, "nft list ruleset"},
		{before, dropped(12, 6, there6), OK, "lets the answers"},
		{before, before, Unknown, "not the device"},
	} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			counters := func() rxe.Counters {
				if time.Since(start) < 200*time.Millisecond {
					return c.early
				}
				return c.late
			}
			want(t, describeFirewall(t.Context(), counters, before, there), c.verdict, c.text)
		})
	}
}
