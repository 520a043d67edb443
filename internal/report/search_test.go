package report_test

import (
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/report"
)

func TestASearchShowsEachCauseOnce(t *testing.T) {
	cell := func(fault, packet string, outcome report.Outcome, cause string, repeated bool) report.Case {
		name := fault + ":" + packet
		return report.Case{
			Name: name, Row: packet, Column: fault, Outcome: outcome, Summary: "why " + name + ".", Cause: cause, Repeated: &repeated,
			Command: "again " + name, Output: "first\n\x1b[2Jlast\n",
		}
	}
	r := report.Report{Omitted: 3, Cases: []report.Case{
		{Name: "no-faults", Outcome: report.Passed, Summary: "fine.", Control: true},
		cell("drop", "a:req:1", "hung", "a wait", false),
		cell("crash", "a:req:1", "hung", "a wait", true),
		cell("drop", "b:rep:1", "leaked", "an ID", false),
		cell("crash", "b:<ack>:1", report.Unreached, "", true),
	}}
	var text, page strings.Builder
	if err := r.WriteText(&text); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		"hung: crash:a:req:1: why crash:a:req:1.\n", "the same cause: drop:a:req:1 (did not repeat)\n    to repeat it: again crash:a:req:1\n",
		"why drop:b:rep:1. It did not repeat", "unreached: crash:b:<ack>:1\n", "5 cases: 1 passed, 2 hung, 1 leaked, 1 unreached; 2 causes; 3 not run\n",
	} {
		if !strings.Contains(text.String(), want) || strings.Contains(text.String(), "\x1b") {
			t.Errorf("the text lacks %q, or has a control character:\n%s", want, &text)
		}
	}
	if err := r.WriteHTML(&page); err != nil {
		t.Fatal(err)
	}
	for part, want := range map[string]int{
		`<section id=`: 2, `<th scope="row">`: 3, `<th scope="col">`: 2, `<a href="#case2" class="badge`: 2, "<td></td>": 2, "<ack>": 0, "Not run: 3 cases": 1,
	} {
		if got := strings.Count(page.String(), part); got != want {
			t.Errorf("the page has %q %d times, want %d", part, got, want)
		}
	}
}

func TestARunWithoutFaultsIsNoSearch(t *testing.T) {
	control := report.Case{Outcome: report.Passed, Control: true}
	for _, cases := range [][]report.Case{{control}, {control, {Outcome: report.Unreached}}} {
		if got := (&report.Report{Cases: cases}).Summary().Outcome; got != report.Unreached {
			t.Errorf("%d cases have %s", len(cases), got)
		}
	}
}
