package rxetest

import (
	"testing"
	"testing/synctest"
	"time"
)

func FuzzCaseName(f *testing.F) {
	for _, name := range []string{baseline, "drop:a:req:1", "delay:a:ack:2,crash:b-1:rc_send_only:30", "drop:a:req", ":::,"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if steps, err := parseCase(name); err == nil && caseName(steps) != name {
			t.Errorf("%q is read as %q", name, caseName(steps))
		}
	})
}

func TestCaseInPattern(t *testing.T) {
	const name = "link-down:a:req:1,drop:b:rep:2"
	for _, c := range []struct {
		pattern, test string
		found         bool
	}{
		{"TestX/" + name, "TestX", true},
		{"^TestX$/^" + name + "$", "TestX", true},
		{`^\QTestX\E$/^\Q` + name + `\E$`, "TestX", true},
		{"TestX/sub/" + name, "TestX/sub", true},
		{"TestX/" + name, "TestX/sub", false},
		{"TestX/drop", "TestX", false},
		{"TestX/drop:a:req:0", "TestX", false},
		{"TestX/melt:a:req:1", "TestX", false},
		{"", "TestX", false},
	} {
		if steps := caseIn(c.pattern, c.test); (steps != nil) != c.found || c.found && caseName(steps) != name {
			t.Errorf("%q in %s gives %v", c.pattern, c.test, steps)
		}
	}
}

// Under the race detector, a storm takes longer than the patience.
func TestACaseThatSendsHasNotStalled(t *testing.T) {
	for stormSize, want := range map[int]bool{100: false, 3: true} {
		synctest.Test(t, func(t *testing.T) {
			p, done := newPlan(nil, stormSize), make(chan struct{})
			p.storm = func() {}
			go func() {
				defer close(done)
				for range 10 {
					p.sent(stream{"a", "ack"})
					time.Sleep(50 * time.Second)
				}
			}()
			if got := p.stalls(done, time.Minute); got != want {
				t.Errorf("with a storm at %d packets, stalled is %v", stormSize, got)
			}
			<-done
		})
	}
}
