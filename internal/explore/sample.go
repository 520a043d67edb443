package explore

import (
	"cmp"
	"hash/fnv"
	"maps"
	"math/rand/v2"
	"slices"
)

// Sample chooses the packets of a run that get faults: every CM message, and of each
// other kind from each sender the first, the last and some between them.
type Sample struct {
	Between int
	Seed    uint64
}

// choose returns points of a finished plan: the CM messages, the other packets and then every
// call, each in the order of the run.
func (s *Sample) choose(p *Plan) []point {
	p.mu.Lock()
	defer p.mu.Unlock()
	var messages, data []point
	chosen := map[point]bool{}
	for _, sp := range p.spans {
		if !sp.isCM() {
			for _, nth := range s.numbers(sp) {
				chosen[point{sp.stream, nth}] = true
			}
		}
	}
	for _, at := range p.after {
		if at.isCM() {
			messages = append(messages, at)
		} else if chosen[at] {
			data = append(data, at)
			delete(chosen, at)
		}
	}
	// The order of a long run's later packets is not known.
	late := slices.SortedFunc(maps.Keys(chosen), func(a, b point) int {
		return cmp.Or(cmp.Compare(a.sender, b.sender), cmp.Compare(a.op, b.op), cmp.Compare(a.nth, b.nth))
	})
	return slices.Concat(messages, p.lateMessages, data, late, p.calls)
}

// numbers depends on no other stream, so a kind of packet that comes in one run only changes nothing else.
func (s *Sample) numbers(sp *span) []int {
	name := fnv.New64a()
	name.Write([]byte(sp.sender + ":" + sp.op))
	random, inner := rand.New(rand.NewPCG(s.Seed, name.Sum64())), sp.last-sp.first-1
	numbers, taken := []int{sp.first, sp.last}, map[int]bool{}
	for n := max(inner-s.Between, 0) + 1; n <= inner; n++ { // Floyd's algorithm
		pick := 1 + random.IntN(n)
		if taken[pick] {
			pick = n
		}
		taken[pick], numbers = true, append(numbers, sp.first+pick)
	}
	return numbers
}
