package repro

import (
	"fmt"

	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/timeline"
)

// Case returns the run as a case of a report. It has passed if it went as expected.
func (r *Result) Case() report.Case {
	s := r.scenario
	c := report.Case{
		Name: fmt.Sprintf("%s (%s)", s.Name, r.Variant), Outcome: report.Failed, Summary: r.Verdict() + ". " + r.Account(),
		Findings: r.Findings, Duration: r.duration, Record: r.stage.timeline.Record(timeline.Findings(s.affected, r.Findings)...),
		Command: report.Command("gorxe", "repro", s.Name, "--lab", string(r.Lab)),
		Notes: []report.Note{
			{Label: "Incident", Text: s.Summary}, {Label: "From", Text: s.Origin}, {Label: "Cause", Text: s.Cause},
			{Label: "Fix", Text: s.Fix}, {Label: "Inferred", Text: s.Inferred},
		},
	}
	if r.AsExpected {
		c.Outcome = report.Passed
	}
	if r.Variant == Fixed {
		c.Command += " --fixed"
	}
	return c
}
