package decode

import (
	"cmp"
	"context"
	"fmt"
	"hash/maphash"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

const (
	// maxSamples is how many packets of a capture are compared with those of the others.
	maxSamples = 1 << 15
	// maxPaths is how many pairs of addresses a capture is surveyed for.
	maxPaths = 1 << 14
)

// path is one direction between two addresses.
type path struct{ src, dst netip.Addr }

func (p path) reversed() path { return path{p.dst, p.src} }

// period runs from a first packet to a last.
type period struct{ first, last time.Time }

func (p period) with(t time.Time) period { return period{cmp.Or(p.first, t), t} }

// traffic is a capture's packets on one path.
type traffic struct {
	period
	latest identity
}

// sketch is what a first reading learns of a capture. Its times are by its own clock.
type sketch struct {
	period
	paths map[path]traffic
	// samples has the packets whose hash is a multiple of stride, so that all captures
	// choose the same. Equal packets have the times of the first and the last.
	samples map[identity]period
	stride  uint64
	// hides says that the snap length has cut packets out of super-frames.
	hides bool
}

// layout says how the captures' clocks differ, and where on each path they were taken.
type layout struct {
	sketches []*sketch
	ahead    []time.Duration // of the first capture's clock
	// lag is how much later than the first in a pair the second sees packets, by their own clocks.
	lag map[[2]int]map[path]time.Duration
	// nearest remembers the results of receiverOf.
	nearest map[path]int
}

func survey(ctx context.Context, captures []Capture) (*layout, error) {
	l := &layout{ahead: make([]time.Duration, len(captures)), lag: map[[2]int]map[path]time.Duration{}, nearest: map[path]int{}}
	seed := maphash.MakeSeed()
	for _, c := range captures {
		s, err := openSource(c, newTotals())
		if err != nil {
			return nil, err
		}
		k := &sketch{paths: map[path]traffic{}, samples: map[identity]period{}, stride: 1}
		for p := s.peek(ctx); p != nil; p = s.peek(ctx) { // the second reading reports a damaged end
			if p.pause == nil {
				k.add(&p.Packet, seed)
			}
			s.advance()
		}
		l.sketches = append(l.sketches, k)
	}
	for a := range captures {
		for b := range a {
			l.lag[[2]int{a, b}], l.lag[[2]int{b, a}] = lags(l.sketches[a], l.sketches[b]), lags(l.sketches[b], l.sketches[a])
		}
	}
	l.setClocks()
	return l, ctx.Err()
}

func (k *sketch) add(p *dissect.Packet, seed maphash.Seed) {
	k.period, k.hides = k.with(p.Time), k.hides || p.Rest > 0 || p.Cut && p.Size > roce.MaxPayload
	way := path{p.Header.Src, p.Header.Dst}
	if seen, known := k.paths[way]; known || len(k.paths) < maxPaths {
		k.paths[way] = traffic{seen.with(p.Time), identityOf(p)}
	}
	if id := identityOf(p); p.HasBTH && maphash.Comparable(seed, id)%k.stride == 0 {
		k.samples[id] = k.samples[id].with(p.Time)
	}
	if len(k.samples) > maxSamples {
		k.stride *= 2
		maps.DeleteFunc(k.samples, func(id identity, _ period) bool { return maphash.Comparable(seed, id)%k.stride != 0 })
	}
}

// lags returns, for each path, the difference of times that is closest to no queueing at all.
// It takes that from the packets that both captures have once.
func lags(a, b *sketch) map[path]time.Duration {
	all := map[path][]time.Duration{}
	for id, inA := range a.samples {
		if inB, ok := b.samples[id]; ok && inA.first.Equal(inA.last) && inB.first.Equal(inB.last) {
			way := path{id.src, id.dst}
			all[way] = append(all[way], inB.first.Sub(inA.first))
		}
	}
	for _, list := range all {
		slices.Sort(list)
	}
	lag := map[path]time.Duration{}
	for way, list := range all {
		middle, other := list[len(list)/2], time.Duration(0)
		if back := all[way.reversed()]; back != nil {
			other = back[len(back)/2]
		}
		// Queues make a packet later at its receiver. A twentieth may be chance matches.
		if lag[way] = list[len(list)/20]; middle < other {
			lag[way] = list[len(list)-1-len(list)/20]
		}
	}
	return lag
}

// setClocks assumes, as NTP does, that both directions take equally long. Captures that
// share no exchange keep their clocks.
func (l *layout) setClocks() {
	done := make([]bool, len(l.sketches))
	var follow func(a int)
	follow = func(a int) {
		done[a] = true
		for b := range l.sketches {
			var offsets []time.Duration
			lag := l.lag[[2]int{a, b}]
			for way, there := range lag {
				if back, ok := lag[way.reversed()]; ok {
					offsets = append(offsets, there/2+back/2)
				}
			}
			if slices.Sort(offsets); !done[b] && offsets != nil {
				l.ahead[b] = l.ahead[a] + offsets[len(offsets)/2]
				follow(b)
			}
		}
	}
	for a := range l.sketches {
		if !done[a] {
			follow(a)
		}
	}
}

func (l *layout) correct(capture int, t time.Time) time.Time { return t.Add(-l.ahead[capture]) }

func (l *layout) describeClocks(captures []Capture) (lines []string) {
	for i, d := range l.ahead {
		if d.Abs() >= time.Millisecond {
			lines = append(lines, fmt.Sprintf("the times of %s were moved by %v, to agree with the others", captures[i].Name, -d.Round(100*time.Microsecond)))
		}
	}
	return lines
}

// receiverOf returns the capture that is the last to see the packets on a path, or -1
// if that cannot be told.
func (l *layout) receiverOf(way path) int {
	nearest, known := l.nearest[way]
	if known {
		return nearest
	}
	nearest = -1
	most := 0
	for b := range l.sketches {
		before := 0
		for a := range l.sketches {
			if l.isLater(a, b, way) {
				before++
			}
		}
		if before > most {
			nearest, most = b, before
		}
	}
	if nearest < 0 && !way.dst.IsMulticast() {
		nearest = l.cutOff(way)
	}
	if len(l.nearest) < maxPaths {
		l.nearest[way] = nearest
	}
	return nearest
}

// cutOff is receiverOf where nothing gets through at all: no capture has both directions,
// and one has only the other direction, or is empty.
func (l *layout) cutOff(way path) int {
	has := func(k *sketch, way path) bool {
		_, ok := k.paths[way]
		return ok
	}
	if slices.ContainsFunc(l.sketches, func(k *sketch) bool { return has(k, way) && has(k, way.reversed()) }) {
		return -1
	}
	return slices.IndexFunc(l.sketches, func(k *sketch) bool { return has(k, way.reversed()) || len(k.paths) == 0 })
}

// isLater reports whether capture b lies after a on a path.
func (l *layout) isLater(a, b int, way path) bool {
	lag := l.lag[[2]int{a, b}]
	there, hasThere := lag[way]
	back, hasBack := lag[way.reversed()]
	// With one direction only, all depends on the clocks.
	if clocks := l.ahead[b] - l.ahead[a]; !hasThere {
		there = clocks
	} else if !hasBack {
		back = clocks
	}
	return (hasThere || hasBack) && there > back
}

// isLost reports whether the capture at a packet's receiver should have it, and does not.
func (l *layout) isLost(m *merged) bool {
	if !m.HasBTH {
		return false
	}
	way := path{m.Header.Src, m.Header.Dst}
	at := l.receiverOf(way)
	if at < 0 || m.seenBy&(1<<at) != 0 || l.sketches[at].hides {
		return false
	}
	// A capture does not say when it began and ended. It was not running yet, or any more,
	// if its host has sent a packet that only the other capture has.
	own, answers, ownAnswers := l.sketches[at].period, l.sketches[m.first].paths[way.reversed()], l.sketches[at].paths[way.reversed()]
	switch {
	case answers.first.IsZero():
		return true
	case m.Time.Before(l.correct(at, own.first)):
		return !l.correct(m.first, answers.first).Before(l.correct(at, own.first))
	case m.Time.After(l.correct(at, own.last)):
		return answers.latest == ownAnswers.latest || !l.correct(m.first, answers.last).After(l.correct(at, ownAnswers.last))
	}
	return true
}
