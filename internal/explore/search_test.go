package explore

import (
	"fmt"
	"slices"
	"testing"
)

// A program needs no testing.T and no network to be searched.
func TestSearch(t *testing.T) {
	for _, c := range []struct {
		failing string
		stop    bool
		want    string
	}{
		{"", false, "2 packets, 7 cases, 2 pairs, 0 unreached, 2 omitted"},
		{"drop:a:req:1", false, "2 packets, 7 cases, 2 pairs, 0 unreached, 0 omitted"},
		{"drop:a:req:1", true, "2 packets, 2 cases, 0 pairs, 0 unreached, 3 omitted"},
		{baseline, false, "2 packets, 1 cases, 0 pairs, 0 unreached, 0 omitted"},
	} {
		var ran []string
		s := Search{Faults: []Fault{"drop", Crash}, MaxPairs: 2, Run: func(p *Plan) (passed, stop bool) {
			for _, packet := range []stream{{"a", "req"}, {"b", "rep"}} {
				if _, hit := p.take(packet); !hit {
					p.sent(packet)
				}
			}
			ran = append(ran, p.Case.String())
			passed = p.Case.String() != c.failing
			return passed, !passed && c.stop
		}}
		s.All()
		got := fmt.Sprintf("%d packets, %d cases, %d pairs, %d unreached, %d omitted", s.Packets, s.Cases, s.Pairs, s.Unreached, s.Omitted)
		if slices.Sort(ran); got != c.want || len(slices.Compact(ran)) != s.Cases {
			t.Errorf("with %q failing: %s, want %s; it ran %q", c.failing, got, c.want, ran)
		}
	}
}
