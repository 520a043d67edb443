package lab

import (
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/timeline"
)

// Case judges the run of a command in a lab with that configuration. It ends the lab's timeline.
func (r *Result) Case(cfg Config, args []string) report.Case {
	c := report.Case{Name: report.Command(args...), Outcome: report.Passed, Duration: r.Duration}
	var problems, remarks []string
	switch fate := "the command " + timeline.Fate(r.Status); {
	case r.CutShort != nil:
		problems = append(problems, r.CutShort.Error())
	case r.Status.ExitStatus() != 0:
		problems = append(problems, fate)
	default:
		remarks = append(remarks, fate)
	}
	if cfg.Check.On {
		if problems = append(problems, r.Tally.Problems()...); r.Tally.Errors == 0 {
			remarks = append(remarks, "the checker found no error")
		}
	}
	if len(problems) > 0 {
		c.Outcome = report.Failed
	}
	c.Summary = strings.Join(slices.Concat(problems, remarks), "; ") + "."
	if cfg.tallies() {
		c.Describe(&r.Tally)
	}
	if cfg.Timeline != nil {
		c.Record = cfg.Timeline.Record(r.Tally.Entries("", len(problems) > 0)...)
	}
	return c
}
