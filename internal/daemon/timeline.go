package daemon

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/host"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/verdict"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

// Recording puts a daemon's packets and fault rules on a timeline, if it has one.
type Recording struct {
	Timeline *timeline.Timeline
	Host     string
	// Private says that no other engine shares the links, so that a looped packet which
	// does not come back is lost.
	Private bool
	// Addrs are those of a private device.
	Addrs []netip.Prefix
	// Rules, if set, counts the hits of fault rules.
	Rules *verdict.Rules
}

func (r Recording) tap(dev *host.Device) {
	switch mac := dev.Port().Interface.MAC; {
	case r.Timeline == nil:
	case r.Private:
		attachLooped := private.Of[func(link.Tap) func()](dev.Capture)
		attachLooped(r.Timeline.LoopTap(r.Host, mac))
	default:
		dev.Capture.Attach(r.Timeline.Tap(r.Host, mac))
	}
}

// addFault adds a rule to a link, and notes that and each of its hits.
func (r Recording) addFault(faults *fault.Link, rule fault.Rule) (id fault.ID, err error) {
	if why := r.cannotActOnLoop(rule); r.Private && why != "" {
		return 0, fmt.Errorf("%w: '%v' cannot act on a private device: %s", fault.ErrRule, rule, why)
	}
	added := time.Now()
	err = r.Rules.Add(r.Host, rule, func(count func()) error {
		id, err = faults.AddFunc(rule, r.onHit(rule, count))
		return err
	})
	if err == nil && r.Timeline != nil {
		r.Timeline.Add(timeline.Entry{Time: added, Host: r.Host, Kind: timeline.KindFault, Note: "add fault " + rule.String()})
	}
	return id, err
}

// onHit joins the timeline's hook with count, either of which may be missing.
func (r Recording) onHit(rule fault.Rule, count func()) func() {
	if r.Timeline == nil {
		return count
	}
	note := r.Timeline.OnHit(r.Host, rule)
	return func() {
		if note(); count != nil {
			count()
		}
	}
}

// cannotActOnLoop returns why a rule can do nothing to packets that never leave their device, or "".
func (r Recording) cannotActOnLoop(rule fault.Rule) string {
	peer := rule.Peer.Unmap().WithZone("")
	own := peer.IsLoopback() || peer.IsMulticast() || peer.IsLinkLocalUnicast() ||
		slices.ContainsFunc(r.Addrs, func(p netip.Prefix) bool { return p.Addr() == peer })
	switch {
	case rule.Action == fault.CarrierLoss:
		return "its packets use no cable; use link-down or drop, or give the programs hosts of their own with gorxe lab"
	case rule.Direction == link.Received:
		return "rules see its packets once, as they are sent; leave out dir=in"
	case peer.IsValid() && !own && rule.Action != fault.Fail && rule.Action != fault.Watch: // a call can name any address
		return "it reaches only this host; leave out peer, or put the device on an interface with -i"
	}
	return ""
}
