package doctor

import (
	"context"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/rxe"
)

const (
	// A link holds a packet for up to 200 ms before it takes it for filtered.
	filterTime = 300 * time.Millisecond
	// receiveLimit is how long a device may take to receive anything at all.
	receiveLimit = 5 * time.Second
	counterPoll  = 10 * time.Millisecond
)

// describeFirewall tells whether the answers that the prober got from peer, ahead of this
// host's firewall, have reached the device too. before is from before the first question.
func describeFirewall(ctx context.Context, counters func() rxe.Counters, before rxe.Counters, peer netip.Addr) Finding {
	for start := time.Now(); ctx.Err() == nil && time.Since(start) < receiveLimit; time.Sleep(counterPoll) {
		waited := time.Since(start)
		now := counters()
		for _, d := range now.Drops {
			if (d.Reason == "firewall" || d.Reason == "no_route_back") && d.LastSrc == peer && d.Count > before.Dropped(d.Reason) {
				return checkFirewall.is(Fail, "the answers from %v are dropped here as %s: %s", peer, d.Reason, d.Meaning).
					remedy("%s", dropRemedy(d.Reason))
			}
		}
		if waited >= filterTime && now.PacketsReceived > before.PacketsReceived {
			return checkFirewall.is(OK, "this host lets the answers from %v in", peer)
		}
	}
	return checkFirewall.is(Unknown, "the answers from %v reached the interface but not the device", peer).
		remedy("look at `gorxe stats` and `gorxe fault list`")
}
