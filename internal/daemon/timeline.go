package daemon

import (
	"time"

	"github.com/gorxe/gorxe/internal/host"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/timeline"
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
func (r Recording) addFault(faults *fault.Link, rule fault.Rule) (fault.ID, error) {
	if r.Timeline == nil {
		return faults.Add(rule)
	}
	added := time.Now()
	id, err := faults.AddFunc(rule, r.Timeline.OnHit(r.Host, rule))
	if err == nil {
		r.Timeline.Add(timeline.Entry{Time: added, Host: r.Host, Kind: timeline.KindFault, Note: "add fault " + rule.String()})
	}
	return id, err
}
