package explore

import (
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func send(p *Plan, sender, op string, times int) {
	for range times {
		if _, hit := p.take(stream{sender, op}); !hit {
			p.sent(stream{sender, op})
		}
	}
}

// planned returns the names of the cases with one fault that a search of body has.
func planned(sample Sample, faults []Fault, body func(*Plan)) (names []string) {
	s := Search{Faults: faults, Sample: &sample, Run: func(p *Plan) (passed, stop bool) {
		body(p)
		return true, len(p.Case) > 0
	}}
	s.Planned = func(cases []Case) {
		for _, c := range cases {
			names = append(names, c.String())
		}
	}
	s.All()
	return names
}

func TestSample(t *testing.T) {
	session := func(writes int) func(*Plan) {
		return func(p *Plan) {
			p.call(stream{"a", "rdma_connect"})
			send(p, "a", "req", 4)
			send(p, "a", "rc_write_only", writes)
			send(p, "b", "ack", 1)
			send(p, "a", "dreq", 1)
		}
	}
	const messages = "drop:a:req:1 drop:a:req:2 drop:a:req:3 drop:a:req:4 drop:a:dreq:1 drop:a:rc_write_only:1 "
	for _, c := range []struct {
		between, writes int
		want            string
	}{
		{0, 50, "drop:a:rc_write_only:50 drop:b:ack:1"},
		{9, 3, "drop:a:rc_write_only:2 drop:a:rc_write_only:3 drop:b:ack:1"},
		{0, 2 * maxPoints, "drop:a:rc_write_only:200000 drop:b:ack:1"},
	} {
		got := strings.Join(planned(Sample{Between: c.between}, []Fault{"drop", Fail}, session(c.writes)), " ")
		if want := messages + c.want + " fail:a:rdma_connect:1"; got != want {
			t.Errorf("of %d writes:\n got %s\nwant %s", c.writes, got, want)
		}
	}
	seeded := func(seed uint64) []string { return planned(Sample{3, seed}, []Fault{"drop"}, session(1000)) }
	if one := seeded(1); len(one) != 11 || !slices.Equal(one, seeded(1)) || slices.Equal(one, seeded(2)) {
		t.Errorf("seed 1 gives %q and then %q, and seed 2 %q", one, seeded(1), seeded(2))
	}
}

// The order in which cases end must not decide which pairs run.
func TestJobsChangeOnlyTheTime(t *testing.T) {
	search := func(jobs int) (ran []string, took time.Duration) {
		synctest.Test(t, func(*testing.T) {
			var mu sync.Mutex
			s := Search{Faults: []Fault{"drop", Crash}, MaxPairs: 5, Jobs: jobs, Run: func(p *Plan) (passed, stop bool) {
				send(p, "a", "req", 4)
				time.Sleep(time.Duration(1+p.Packets()) * time.Second)
				mu.Lock()
				defer mu.Unlock()
				ran = append(ran, p.Case.String())
				return true, false
			}}
			start := time.Now()
			s.All()
			took = time.Since(start)
		})
		slices.Sort(ran)
		return ran, took
	}
	one, slow := search(1)
	many, fast := search(8)
	if len(one) != 14 || !slices.Equal(one, many) || fast*2 > slow {
		t.Errorf("one job ran %q in %v, and eight %q in %v", one, slow, many, fast)
	}
}

func TestADelayedPacketIsHeldUntilItsSendersNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := ParseCase("delay:a:req:1,delay:a:req:3")
		p := NewPlan(c)
		for i, step := range []struct {
			do   func()
			want bool
		}{
			{func() { send(p, "a", "req", 1) }, true},
			{func() { send(p, "b", "rep", 1) }, true},
			{func() { send(p, "a", "req", 1) }, false},
			{func() { send(p, "a", "req", 1) }, true},
			{func() { time.Sleep(longestDelay) }, false},
		} {
			step.do()
			if _, holding := p.Activity(); holding != step.want {
				t.Errorf("after step %d, holding is %v", i, holding)
			}
		}
	})
}
