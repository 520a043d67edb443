package rxetest

import (
	"cmp"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

// Rule is a fault rule that is in effect. On a host that restarts it starts afresh,
// unless it was used up there. Only AddFault makes one; the zero value is not usable.
// Its methods may be called concurrently.
type Rule struct {
	net   *Network
	host  *Host      // nil for all
	iface *Interface // nil for all of the host
	rule  fault.Rule
	hits  atomic.Int64

	placed map[*Interface]placement // guarded by net.mu
}

type placement struct {
	link *fault.Link
	id   fault.ID
}

// AddFault puts a rule in effect on every host, and on later ones. The text is that
// of [fault.Parse], such as "drop rate=1% seed=7" or "drop op=dreq count=1". Each
// host counts for itself, and has a seed of its own that follows from the rule's.
// A rule for packets that has no dir applies as they are sent, so that each packet
// meets it once.
func (n *Network) AddFault(rule string) *Rule {
	n.t.Helper()
	return n.addFault(nil, nil, rule)
}

// AddFault puts a rule in effect on this host alone. Unless it has a dir, it applies
// both to what the host sends and to what it receives. See [Network.AddFault].
func (h *Host) AddFault(rule string) *Rule {
	h.net.t.Helper()
	return h.net.addFault(h, nil, rule)
}

func (n *Network) addFault(only *Host, iface *Interface, text string) *Rule {
	n.t.Helper()
	r := &Rule{net: n, host: only, iface: iface, placed: map[*Interface]placement{}}
	n.must("AddFault", func() (err error) {
		if r.rule, err = fault.Parse(text); err != nil {
			return err
		}
		n.note(only, timeline.KindFault, "add fault "+r.rule.String())
		n.rules = append(n.rules, r)
		for _, h := range n.hosts {
			err = errors.Join(err, r.installLocked(h))
		}
		return err
	})
	return r
}

func (r *Rule) isOutage() bool { return r.rule.Action >= fault.LinkDown }

// installLocked adds the rule to the host's present incarnation, if it belongs there.
func (r *Rule) installLocked(h *Host) (err error) {
	for _, i := range h.interfaces {
		err = errors.Join(err, r.placeLocked(i))
	}
	return err
}

func (r *Rule) placeLocked(i *Interface) error {
	h := i.host
	in, rule := h.life.Latest(), r.rule
	if r.host != nil && r.host != h || r.iface != nil && r.iface != i || in.Crashed() || r.placed[i].usedUp() {
		return nil
	}
	if r.host == nil && !r.isOutage() && rule.Action != fault.Fail && rule.Action != fault.QPError {
		rule.Direction = cmp.Or(rule.Direction, link.Sent)
	}
	if r.host == nil && (rule.Rate != 0 || rule.Action == fault.Corrupt) {
		rule.Seed += uint64(h.machine.Number)<<32 + uint64(i.index)<<48
	}
	noteHit := r.net.timeline.OnHit(h.name, r.rule)
	id, err := in.devices[i.index].Faults.AddFunc(rule, func() {
		noteHit()
		r.hits.Add(1)
		if r.isOutage() {
			r.net.disrupted.Store(true)
		}
	})
	if err != nil {
		return err
	}
	r.placed[i] = placement{in.devices[i.index].Faults, id}
	return h.syncLocked()
}

func (p placement) usedUp() bool {
	return p.link != nil && slices.ContainsFunc(p.link.List(), func(s fault.Status) bool { return s.ID == p.id && s.Done })
}

// Hits returns how many packets, calls or QPs the rule has acted on, or how many outages it has
// started, on all its hosts.
func (r *Rule) Hits() int { return int(r.hits.Load()) }

// Remove ends the rule, and its outage if one is under way.
func (r *Rule) Remove() {
	n := r.net
	n.t.Helper()
	n.change(r.host, "remove fault "+r.rule.String(), func() (err error) {
		n.rules = slices.DeleteFunc(n.rules, func(other *Rule) bool { return other == r })
		for i, p := range r.placed {
			p.link.Remove(p.id)
			err = errors.Join(err, i.host.syncLocked())
		}
		return err
	})
}
