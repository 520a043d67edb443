package explorer

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// saying returns a monitor whose peer gives these answers, and then keeps to the last.
func saying(answers ...string) *monitor {
	m := new(monitor)
	m.says(answers...)
	return m
}

func (m *monitor) says(answers ...string) {
	m.ask = func(context.Context) health {
		h := health{output: answers[0]}
		answers = answers[min(1, len(answers)-1):]
		return h
	}
}

func TestTheFirstStateIsASteadyOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quiet := func(text string) { t.Error(text) }
		m := saying("blocked", "blocked", "well", "blocked", "well")
		if err := m.learn(t.Context(), quiet); err != nil || m.states[0].output != "well" {
			t.Errorf("learnt %v: %v", m.states, err)
		}

		runs := 0
		m = &monitor{ask: func(context.Context) health { runs++; return health{output: fmt.Sprint("qp 1\nuptime ", runs)} }}
		if err := m.learn(t.Context(), quiet); err == nil || !strings.HasSuffix(err.Error(), ":\n- uptime 19\n+ uptime 20\n") {
			t.Errorf("a counter gives %v", err)
		}

		var notice string
		m = &monitor{ask: func(context.Context) health { return health{255, "no route to host"} }}
		if err := m.learn(t.Context(), func(text string) { notice = text }); err != nil || !strings.Contains(notice, "no route") {
			t.Errorf("a command that fails gives %v and the notice %q", err, notice)
		}
	})
}

func TestAnEarlierStateIsARecovery(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := saying("qp 1")
		if err := m.learn(t.Context(), nil); err != nil {
			t.Fatal(err)
		}
		for i, c := range []struct {
			answers   []string
			unhealthy bool
		}{
			{[]string{"qp 3", "qp 2", "qp 1"}, false},
			{[]string{"qp 2"}, true},
			{[]string{"qp 2"}, false}, // the leak is the earlier case's
			{[]string{"qp 3"}, true},
			{[]string{"qp 1"}, false}, // a login has ended the old sessions
			{[]string{"qp 2"}, true},
			{[]string{"qp 1"}, false},
			{[]string{"qp 0"}, true}, // the start was no state of rest
			{[]string{"qp 1", "qp 0"}, false},
			{[]string{"qp 0"}, false},
		} {
			m.says(c.answers...)
			if p := m.await(t.Context(), time.Minute); (p != nil) != c.unhealthy {
				t.Errorf("case %d: %+v", i, p)
			}
		}
	})
}

func TestAnUnhealthyPeerIsAskedLessOftenAndNotJudgedByOneAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		started, runs := time.Now(), 0
		m := &monitor{states: []health{{output: "qp 1"}}, ask: func(context.Context) health {
			if runs++; time.Since(started) == DefaultTimeout {
				return health{output: "qp 2\nblocked"}
			}
			return health{output: "qp 2"}
		}}
		if p := m.await(t.Context(), DefaultTimeout); p == nil || p.details != "- qp 1\n+ qp 2\n" || runs > 45 {
			t.Errorf("after %d runs: %+v", runs, p)
		}
	})
}

func TestLeaksOfTheSameThingsHaveOneCause(t *testing.T) {
	kind := func(before, after string) string { return compare(health{output: before}, health{output: after}).kind }
	first := kind("rxe0: qp 1 mr 0\nlqpn 1", "rxe0: qp 2 mr 0\nlqpn 1\nlqpn 17")
	if second := kind("rxe0: qp 2 mr 0\nlqpn 1\nlqpn 17", "rxe0: qp 3 mr 0\nlqpn 1\nlqpn 17\nlqpn 30"); second != first {
		t.Errorf("%q and %q", first, second)
	}
	for _, after := range []string{"rxe0: qp 2 mr 512\nlqpn 1\nlqpn 17", "rxe0: qp 2 mr 0\nlqpn 1\nlqpn 17\nblocked", "rxe0: qp 2 mr 0"} {
		if kind("rxe0: qp 1 mr 0\nlqpn 1", after) == first {
			t.Errorf("%q has the cause %q too", after, first)
		}
	}
	if got := compare(health{0, "a\na\n"}, health{1, "a\n"}).lines; got != "- status 0\n- a\n+ status 1\n" {
		t.Errorf("the lines are %q", got)
	}
}
