package lab

import (
	"strings"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/timeline"
)

// Case judges the run of a command in a lab with that configuration.
func (r *Result) Case(cfg Config, args []string) report.Case {
	c := report.Case{Name: report.Command(args...), Outcome: report.Passed, Duration: r.Duration}
	parts := []string{"the command " + timeline.Fate(r.Status)}
	if r.CutShort != nil {
		parts[0] = r.CutShort.Error()
	}
	var closing []timeline.Entry
	errs := 0
	for _, p := range r.Programs {
		c.Findings, closing = append(c.Findings, p.Findings...), append(closing, timeline.Findings(p.Host, p.Findings)...)
		for _, f := range p.Findings {
			if f.Severity == check.Error {
				errs += f.Count
			}
		}
	}
	if cfg.Check.On {
		parts = append(parts, "the checker found "+plural.Count(errs, "error"))
	}
	if errs > 0 || r.CutShort != nil || r.Status.ExitStatus() != 0 {
		c.Outcome = report.Failed
	}
	if c.Summary = strings.Join(parts, "; ") + "."; cfg.Timeline != nil {
		c.Record = cfg.Timeline.Record(closing...)
	}
	return c
}
