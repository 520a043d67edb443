package daemon

import (
	"context"
	"fmt"
	"slices"

	"github.com/gorxe/gorxe/rxe/fault"
)

// maxRules limits the fault rules of a device, each of which sees every packet.
const maxRules = 256

// Fault is a rule on a device.
type Fault struct {
	Device string `json:"device"`
	fault.Status
}

// FaultAddCall returns the call that adds a rule to each device of its target,
// and lists what it added.
func FaultAddCall() Call[fault.Rule, None, []Fault] {
	return Call[fault.Rule, None, []Fault]{Name: "fault add", OwnerOnly: true, Serve: addFault}
}

func addFault(ctx context.Context, env Env, rule fault.Rule, _ func(None)) ([]Fault, error) {
	var added []Fault
	for _, s := range env.slots {
		faults := s.current().Faults
		if len(faults.List()) >= maxRules {
			return added, fmt.Errorf("%s has %d fault rules, which is the limit; remove them with `gorxe fault clear`", s.name, maxRules)
		}
		id, err := env.daemon.cfg.Recording.addFault(faults, rule)
		if err != nil {
			return added, fmt.Errorf("%s: %w", s.name, err)
		}
		_ = s.current().Sync(ctx) // The rule has taken effect when the call returns, unless the device is gone.
		env.daemon.log.Warn("fault added", "device", s.name, "id", id, "rule", rule, "uid", env.Client.UID)
		added = append(added, slices.DeleteFunc(s.faults(), func(f Fault) bool { return f.ID != id })...)
	}
	return added, nil
}

// FaultListCall returns the call that lists the rules.
func FaultListCall() Call[None, None, []Fault] {
	return query("fault list", func(_ context.Context, env Env) []Fault {
		all := []Fault{}
		for _, s := range env.slots {
			all = append(all, s.faults()...)
		}
		return all
	})
}

// FaultClearCall returns the call that removes the rule with an ID, or with 0
// every rule, and lists what it removed.
func FaultClearCall() Call[fault.ID, None, []Fault] {
	return Call[fault.ID, None, []Fault]{Name: "fault clear", OwnerOnly: true, Serve: clearFaults}
}

func clearFaults(ctx context.Context, env Env, id fault.ID, _ func(None)) ([]Fault, error) {
	defer env.sync(ctx)
	removed := []Fault{}
	if err := checkOneRule(env.slots, id); err != nil {
		return removed, err
	}
	for _, s := range env.slots {
		for _, f := range s.faults() {
			if (id == 0 || f.ID == id) && s.current().Faults.Remove(f.ID) {
				env.daemon.log.Info("fault removed", "device", s.name, "id", f.ID, "hits", f.Hits)
				removed = append(removed, f)
			}
		}
	}
	if id != 0 && len(removed) == 0 {
		return removed, fmt.Errorf("there is no rule %d; see `gorxe fault list`", id)
	}
	return removed, nil
}

// checkOneRule refuses an ID that stands for different rules, since each device numbers its own.
func checkOneRule(slots []*slot, id fault.ID) error {
	var first *Fault
	for _, s := range slots {
		for _, f := range s.faults() {
			switch {
			case f.ID != id:
			case first == nil:
				first = &f
			case f.Rule.String() != first.Rule.String():
				return fmt.Errorf("rule %d is %q on %s and %q on %s; name the device with -i", id, first.Rule, first.Device, f.Rule, f.Device)
			}
		}
	}
	return nil
}

func (s *slot) faults() []Fault {
	var all []Fault
	for _, status := range s.current().Faults.List() {
		all = append(all, Fault{s.name, status})
	}
	return all
}
