package verdict

import (
	"sync"
	"sync/atomic"

	"github.com/gorxe/gorxe/rxe/fault"
)

// maxRules bounds the different rules that a ledger lists.
const maxRules = 4096

// Rule is a fault rule of a run.
type Rule struct {
	Host string `json:"host,omitzero"`
	Rule string `json:"rule"`
	// Hits counts the packets or calls that it acted on, or the outages that it started.
	Hits int `json:"hits"`
}

// Rules is the ledger of a run's fault rules. It keeps their hits after they are removed.
// The zero value is ready, and its methods may be called concurrently.
type Rules struct {
	mu    sync.Mutex
	rules []Rule
	hits  map[Rule]*atomic.Int64
}

// Add calls install with the hook for a rule's hits, and enters the rule if that succeeds.
// The same rule on several devices of a host, or added again, is one entry. A nil
// ledger gives a nil hook.
func (r *Rules) Add(host string, rule fault.Rule, install func(onHit func()) error) error {
	if r == nil {
		return install(nil)
	}
	key := Rule{Host: host, Rule: rule.String()}
	r.mu.Lock()
	defer r.mu.Unlock()
	hits, known := r.hits[key]
	if !known {
		hits = new(atomic.Int64)
	}
	if err := install(func() { hits.Add(1) }); err != nil || known || len(r.rules) == maxRules {
		return err
	}
	if r.hits == nil {
		r.hits = map[Rule]*atomic.Int64{}
	}
	r.rules, r.hits[key] = append(r.rules, key), hits
	return nil
}

// List returns the rules, oldest first.
func (r *Rules) List() (list []Rule) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, rule := range r.rules {
		rule.Hits = int(r.hits[rule].Load())
		list = append(list, rule)
	}
	return list
}
