package uverbs

import (
	"sync"
	"syscall"
)

// Limits bound what programs may hold at once. A zero field sets no bound.
type Limits struct {
	// Files counts supervisors, open device files, and address spaces with registered memory.
	Files int64
	// Objects counts verbs objects, IDs and multicast memberships.
	Objects int64
	// Rings counts the queues of CQs, QPs and SRQs, and RingBytes is their size.
	Rings, RingBytes int64
	// Attachments counts QPs in multicast groups, of which a device has few.
	Attachments int64
}

// serverLimits keep a process below Linux's default of 65,530 mappings.
var serverLimits = Limits{Rings: 60000}

var (
	fileCost   = Limits{Files: 1}
	objectCost = Limits{Objects: 1}
	attachCost = Limits{Attachments: 1}
)

// account is what some programs hold. It also charges its parent, if it has one.
type account struct {
	name   string
	limits Limits
	parent *account

	mu   sync.Mutex
	used Limits
}

func (a *account) take(cost Limits) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, r := range [...]struct {
		what       string
		limit, sum int64
	}{
		{"open files", a.limits.Files, a.used.Files + cost.Files},
		{"objects", a.limits.Objects, a.used.Objects + cost.Objects},
		{"queues", a.limits.Rings, a.used.Rings + cost.Rings},
		{"bytes of queues", a.limits.RingBytes, a.used.RingBytes + cost.RingBytes},
		{"attachments to multicast groups", a.limits.Attachments, a.used.Attachments + cost.Attachments},
	} {
		if r.limit > 0 && r.sum > r.limit {
			return failf(syscall.ENOMEM, "%s may have at most %d %s", a.name, r.limit, r.what)
		}
	}
	if a.parent != nil {
		if err := a.parent.take(cost); err != nil {
			return err
		}
	}
	a.used.add(cost, 1)
	return nil
}

func (a *account) give(cost Limits) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.used.add(cost, -1)
	if a.parent != nil {
		a.parent.give(cost)
	}
}

func (l *Limits) add(cost Limits, times int64) {
	l.Files += cost.Files * times
	l.Objects += cost.Objects * times
	l.Rings += cost.Rings * times
	l.RingBytes += cost.RingBytes * times
	l.Attachments += cost.Attachments * times
}
