package rxetest

import "testing"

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
		if steps := caseIn(c.pattern, c.test); (steps != nil) != c.found || c.found && steps.String() != name {
			t.Errorf("%q in %s gives %v", c.pattern, c.test, steps)
		}
	}
}
